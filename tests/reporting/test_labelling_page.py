"""The report's labelling section, in a real browser."""

import csv
import os
import shutil

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from sfda_lightning import adapt
from sfda_lightning.spreadsheets import to_cell
from tests.reporting import tiny

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium or Chrome on the PATH")

HOSTILE = [
    "</script><script>window.hacked = 1</script>",
    '<img src=x onerror="window.hacked = 1"><!--',
    'a "quoted", name',
    "two\nlines",
    "=cmd|' /C calc'!A0",
    "\u202eשלום",
    "猫" * 300,
    "caf\udce9",
]
CLASSES = [*HOSTILE, "Crème_brûlée", "computer mouse", "mouse", "mousetrap", "A", "a"]
CLASSES += [f"kind {number}" for number in range(1000 - len(CLASSES))]
FILE_NAMES = ["<img src=x onerror=hacked=1>", '"a", b', "two\nlines", "=1+1", "\u202eשלום", "x" * 200, "caf\udce9"]


def rows_of(file):
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.reader(lines))


def run(photos, out, **options):
    return adapt(tiny.classifier(CLASSES), photos, out=out, guide=None, epochs=1, **options)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    pixels = torch.randint(256, (130, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for number, image in enumerate(pixels):
        Image.fromarray(image.numpy()).save(folder / f"{FILE_NAMES[number % len(FILE_NAMES)]}{number}.png")
    return folder


@pytest.fixture(scope="module")
def first(photos, tmp_path_factory):
    run(photos, out := tmp_path_factory.mktemp("first"))
    return out


@pytest.fixture(scope="module")
def browser():
    assert BROWSER, "CI must provide Chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a run's report. Afterwards, no page may have had an error, run a name or asked for anything."""
    contexts, faults = [], []

    def visit(out, context=None, script="", **device):
        contexts.append(context or browser.new_context(offline=True, **device))
        page = contexts[-1].new_page()
        page.add_init_script(f"Object.defineProperty(window, 'hacked', {{set: () => console.error('ran')}}); {script}")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url.endswith("/report.html") or faults.append(request.url))
        page.goto((out / "report.html").as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults


def press(page, *keys):
    """Named keys are pressed, and any other text is typed."""
    for key in keys:
        named = key in ("Enter", "Escape", "Delete", "Tab") or key.startswith("Arrow")
        (page.keyboard.press if named else page.keyboard.insert_text)(key)


def saved(page, file):
    with page.expect_download() as download:
        page.locator("#save").press("Enter")
    assert download.value.suggested_filename == "to_label.csv"
    download.value.save_as(file)
    return rows_of(file)


def answers(page):
    return page.locator(".tile.done bdi").all_text_contents()


def test_labels_picked_in_the_page_reach_adapt(visit, photos, first, tmp_path):
    page, empty = visit(first), rows_of(first / "to_label.csv")
    assert saved(page, tmp_path / "empty.csv") == empty
    assert (tmp_path / "empty.csv").read_bytes() == (first / "to_label.csv").read_bytes()

    page.locator(".verdict a").press("Enter")
    expect(page.locator("#search")).to_be_focused()
    press(page, "Enter", "no such class", "Enter", "Escape")  # neither accepts our guess
    press(page, "creme bru", "Enter", "mouse", "Enter", "mouse", "ArrowDown", "ArrowDown", "Enter")
    press(page, "ArrowRight", "A", "Enter", "a", "Enter", "kind 985", "Enter", "ArrowLeft", "Delete", "ArrowRight")
    picks = {0: "Crème_brûlée", 1: "mouse", 2: "computer mouse", 4: "A", 5: "a"}
    for number in range(len(HOSTILE)):
        page.locator(f"#class-{number}").click()
    picks |= dict(enumerate(HOSTILE, 7))
    page.locator(".tile").nth(59).click()
    press(page, "985", "Enter")
    picks[59] = "kind 985"
    expect(page.locator("#save")).to_be_focused()
    assert page.locator("progress + span").all_text_contents() == ["13 of 30", "1 of 30"]
    assert answers(page)[5:12] == HOSTILE[:7]

    filled = [[path, to_cell(picks.get(at, "")), use] for at, (path, _, use) in enumerate(empty[1:])]
    assert saved(page, tmp_path / "filled.csv") == [empty[0], *filled]

    second = run(photos, tmp_path / "second", labels=tmp_path / "filled.csv")
    assert "1 labelled image " in second.verdict.headline  # the one that checks
    # The second page hands the labels on, as adapt read them.
    rows = saved(visit(tmp_path / "second", page.context), tmp_path / "again.csv")
    assert sorted(rows[61:]) == sorted(row for row in filled if row[1])
    assert not any(name for _, name, _ in rows[1:61])


def test_only_the_images_that_teach_come_with_a_guess(visit, first):
    page = visit(first)
    guess = page.locator("#choices li").first.text_content()
    assert page.locator("#choices .guess").first.text_content() == guess
    assert not answers(page)
    page.locator("#search").focus()
    press(page, "ArrowDown", "Enter")
    assert answers(page) == [guess]

    lists = set()
    for at in (30, 31, 59):
        page.locator(".tile").nth(at).click()
        assert not page.locator("#choices :is(.guess, [aria-selected])").count()
        lists.add(page.locator("#choices").text_content())
    assert len(lists) == 1


def test_labels_outlive_the_tab_and_two_tabs_add_up(visit, first):
    one = visit(first)
    other = visit(first, one.context)
    one.locator("#search").focus()
    press(one, "mouse", "Enter")
    other.locator(".tile").nth(1).click()
    press(other, "mouset", "Enter")
    expect(one.locator(".tile.done")).to_have_count(2)
    one.close()
    other.close()
    again = visit(first, one.context)
    assert answers(again) == ["mouse", "mousetrap"]
    expect(again.locator("#place")).to_have_text("Teach 3 of 30")
    expect(again.locator("#not-kept")).to_be_hidden()


def test_a_phone_that_denies_storage(visit, first, tmp_path):
    denial = "Object.defineProperty(window, 'localStorage', {get() { throw new Error('denied') }})"
    page = visit(first, script=denial, viewport={"width": 360, "height": 700}, has_touch=True, is_mobile=True)
    expect(page.locator("#not-kept")).to_be_visible()
    page.locator("#skip").tap()
    page.locator("#class-6").tap()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    with page.expect_event("dialog") as dialog:
        page.close(run_before_unload=True)
    assert dialog.value.type == "beforeunload"
    dialog.value.dismiss()
    assert [name for _, name, _ in saved(page, tmp_path / "filled.csv")[1:4]] == ["", HOSTILE[6], ""]
    page.locator(".saving summary").tap()
    expect(page.locator("#csv")).to_be_visible()
    assert page.locator("#csv").input_value() == (tmp_path / "filled.csv").read_text("utf-8")
