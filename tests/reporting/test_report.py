import base64
import hashlib
import io
import json
import re
from html.parser import HTMLParser

import matplotlib
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from sfda_lightning import EBPR, SHOT, CRCo
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.reporting import Report, class_galleries
from tests.reporting import tiny
from tests.reporting.tiny import block
from tests.toy_guide import Reads

BEFORE, AFTER, LABELS = [0, 0, 0, 0, 1, 2], [0, 1, 1, 0, 2, 2], [0, 1, 1, 1, 1, None]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]


def task(html):
    return json.loads(re.search('<script id="task".*?>(.*?)</script>', html)[1])


def positions(gallery):
    return [[card.position for card in cards] for cards in (gallery.typical, gallery.least_certain)]


@pytest.fixture(scope="module")
def report():
    return tiny.report(BEFORE, AFTER, LABELS)


def test_the_summary_counts_labelled_images_only(report):
    summary = {measure.key: (measure.before, measure.after) for measure in report.summary}
    assert summary["accuracy"] == pytest.approx((2 / 5, 3 / 5))
    assert summary["mean_class_accuracy"] == pytest.approx((5 / 8, 3 / 4))
    assert summary["changed"] == (None, 0.5)
    assert "2 predictions became right and 1 became wrong" in report.html()


def test_the_verdict_leads_with_its_intervals():
    report = tiny.report([0] * 10, [1] * 9 + [0], [1] * 10)
    html = report.html()
    top = Page(html[html.index("<body>") : html.index('class="summary"')])
    assert {"Better", report.verdict.headline, *report.verdict.reasons} <= set(top.texts)
    assert {"0.0% to 27.8%", "59.6% to 98.2%"} <= set(top.texts)  # Wilson's, for 0 and 9 of 10
    assert {"left:59.6%;right:1.8%", "left:90.0%"} <= set(top.values("style"))
    assert html.index('id="labelling"') > html.index('id="section-1"')


def test_without_labels_the_labelling_comes_first():
    html = tiny.report([0, 1], [1, 1]).html()
    assert "Cannot tell yet" in html and 'class="intervals"' not in html and "with no guide" in html
    assert html.index('id="labelling"') < html.index('id="section-1"')


def test_the_guide_is_named_at_the_top():
    method = SHOT(tiny.classifier(), guide=Reads())
    tiny.trainer(max_epochs=1).fit(method, data := tiny.noise(8))
    same = tiny.outputs([0] * 8, 3)
    assert 'guided by <bdi id="guide">Reads</bdi>' in Report(method, data, same, same).html()


def test_a_class_shows_typical_images_and_its_least_certain():
    after = [0] * 2 + [2] * 20 + [1]  # each more certain than the one before
    galleries = block(tiny.report(after, after), "class_galleries").galleries
    assert [(gallery.name, gallery.size) for gallery in galleries] == [("owl", 20), ("cat", 2), ("dog", 1)]
    assert [positions(gallery) for gallery in galleries] == [[[19, 15, 11, 7], [5, 4, 3, 2]], [[1], [0]], [[22], []]]


@pytest.mark.parametrize(("budget", "lengths"), [(7, [2, 2, 2]), (2, [1, 1])])
def test_the_galleries_keep_to_their_budget(budget, lengths, monkeypatch):
    monkeypatch.setattr(class_galleries, "THUMBNAILS", budget)
    report = tiny.report([0, 1, 2] * 4, [0, 1, 2] * 4)
    assert [sum(map(len, positions(it))) for it in block(report, "class_galleries").galleries] == lengths
    assert ("the largest 2 of 3" in report.html()) == (budget == 2)


def test_our_guess_for_an_image_that_checks_is_nowhere():
    report = tiny.report([0] * 36, [1, 2] * 18, method=SHOT(tiny.classifier([str(at) for at in range(5)])))
    checks = [question.path for question in report.questions if question.use == "check"]
    html = report.html()
    assert checks and all(Page(html).values("alt").count(path) == 1 for path in checks)  # its tile
    assert not any(question["guesses"] for question in task(html)["questions"] if question["use"] == "check")


def test_the_tables(report):
    assert block(report, "predicted_classes").rows == [(0, "cat", 4, 2), (1, "dog", 1, 2), (2, "owl", 1, 2)]
    assert block(report, "moves").rows == [("cat", "dog", 2), ("dog", "owl", 1)]
    assert block(report, "class_accuracy").rows == [(1, "dog", 4, 0.25, 0.5), (0, "cat", 1, 1, 1)]
    assert block(report, "confusions").rows == [("dog", "cat", 3, 1), ("dog", "owl", 0, 1)]


def test_each_card_shows_its_own_image(report):
    cards = sorted(block(report, "changed").cards)
    assert [(card.position, card.before, card.after) for card in cards] == [
        (1, "cat", "dog"),
        (2, "cat", "dog"),
        (4, "dog", "owl"),
    ]
    assert [Image.open(io.BytesIO(card.jpeg)).getpixel((4, 4))[0] for card in cards] == pytest.approx(
        [10, 20, 40], abs=2
    )
    assert [card.position for card in block(report, "least_certain").cards] == [0, 1, 2, 3, 4, 5]


def test_the_page_needs_nothing_else(report, tmp_path):
    report.write(tmp_path / "report.html")
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    page = Page(html := (tmp_path / "report.html").read_text("utf-8"))
    assert {address.partition("-")[0].partition("/")[0] for address in page.values("src", "href")} == {
        "data:image",
        "#section",
        "#labelling",
    }
    assert "url(" not in html
    (script,) = re.findall("<script>(.*?)</script>", html, re.DOTALL)
    policy = dict(rule.split(maxsplit=1) for rule in page.values("content")[1].split(";"))
    assert policy["default-src"] == "'none'"
    assert policy["script-src"] == f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
    assert {"tsne_before", "tsne_after", "confusion_matrix"} <= set(page.values("id"))
    assert "cannot tell whether the predictions are right" in html


def test_outputs_in_any_order_give_the_same_page(report):
    method, order = SHOT(tiny.classifier()), torch.tensor([3, 1, 5, 0, 4, 2])
    before, after = tiny.outputs(BEFORE, 3).rows(order), tiny.outputs(AFTER, 3).rows(order.flip(0))
    assert Report(method, tiny.greys(LABELS, method), before, after).html() == report.html()


def test_names_and_notes_stay_text(tmp_path):
    names = ["$\\bad{ $", '"><script>alert(1)</script>', "猫" * 200, "caf\udce9", "{{ 7 * 7 }}"]
    files = [f'<b onclick="x">{at}\udcff.png' for at in range(5)]
    for file in files:
        Image.new("RGB", (8, 8)).save(tmp_path / file)
    method, data = CRCo(tiny.classifier(names)), ImageFolderDataModule(tmp_path)
    data.bind(method.model)
    outputs = tiny.outputs([0, 1, 2, 3, 4], 5), tiny.outputs([1, 2, 3, 4, 0], 5)
    Report(method, data, *outputs, ["<script>A note."]).write(tmp_path / "report.html")
    page = Page(html := (tmp_path / "report.html").read_text("utf-8"))
    assert {*names[:3], r"caf\udce9", names[4], "<script>A note.", r'<b onclick="x">0\udcff.png'} <= set(page.texts)
    assert html.count("<script") == html.count("</script") == 2 and not page.values("onclick")
    assert [it["name"] for it in task(html)["classes"]] == [*names[:3], r"caf\udce9", names[4]]


@pytest.mark.parametrize("count", [1, 4])
def test_an_unchanged_collapsed_model_without_labels(count):
    method = EBPR(tiny.classifier(["a", "b"]))
    same = tiny.outputs([0] * count, 2)._replace(features=torch.zeros(count, 6))
    report = Report(method, tiny.greys([None] * count, method), same, same, "The source model was kept.")
    assert [section.title for section in report.sections] == ["Images", "Predicted classes", "Features"][
        : 2 + (count > 1)
    ]
    assert {"No prediction changed.", "The source model was kept."} <= set(Page(report.html()).texts)


def test_an_open_set_has_an_unknown_class():
    method = SHOT(tiny.classifier(), setting="open")
    report = tiny.report([0, 0, 0, 0], [0, 0, 1, 2], ["fox", "fox", "dog", "cat"], method)
    assert block(report, "class_accuracy").rows == [(0, "cat", 1, 1, 0), (1, "dog", 1, 0, 1), (3, "(unknown)", 2, 1, 1)]
    assert next(measure.after for measure in report.summary if measure.key == "hos") == pytest.approx(2 / 3)


def test_assumed_shares_show_unless_uniform():
    method = SHOT(tiny.classifier())
    method.census.prior = torch.full((3,), 1 / 3)
    assert block(tiny.report([0], [0], method=method), "assumed_shares") is None
    method.census.prior = torch.tensor([0.25, 0, 0.75])
    rows = block(tiny.report([0], [0], method=method), "assumed_shares").rows
    assert rows == [(2, "owl", 0.75), (0, "cat", 0.25), (1, "dog", 0)]


def test_many_classes_give_a_small_page():
    method = CRCo(tiny.classifier([f"class {at}" for at in range(345)]))
    labels = list(range(0, 345, 5))
    report = tiny.report(labels, [label + 1 for label in labels], labels, method)
    assert len(block(report, "predicted_classes").rows) == 345
    assert len(report.html()) < 2e6

    unit = F.normalize(method.model.head.weight.detach(), dim=1)
    one, other, similarity = block(report, "closest_classes").rows[0]
    assert similarity == pytest.approx(float((unit @ unit.T).fill_diagonal_(0).max()))
    assert similarity == pytest.approx(float(unit[int(one.split()[1])] @ unit[int(other.split()[1])]))


def test_it_leaves_global_state_alone():
    method = SHOT(tiny.classifier())
    settings, random_state = dict(dict.items(matplotlib.rcParams)), torch.get_rng_state()
    tiny.report(BEFORE, AFTER, LABELS, method)
    assert dict(dict.items(matplotlib.rcParams)) == settings  # a plain look-up would choose a backend
    assert torch.equal(torch.get_rng_state(), random_state)


def test_outputs_of_other_images_are_refused():
    method, good = SHOT(tiny.classifier()), tiny.outputs(BEFORE, 3)
    data = tiny.greys(LABELS, method)
    with pytest.raises(ValueError, match=r"`before` must have 3 logits for each of the 6 images"):
        Report(method, data, good.rows(slice(5)), good)
    with pytest.raises(ValueError, match="`after` holds outputs that are not finite"):
        Report(method, data, good, good._replace(logits=good.logits / 0))
