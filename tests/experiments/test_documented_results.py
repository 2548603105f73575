"""The figures in the docs' tables are those of the records in results/."""

import re
import statistics
from functools import cache
from pathlib import Path

import pytest

from sfda_lightning.experiments import Runner
from sfda_lightning.recipes import Recipe

ROOT = Path(__file__).parents[2]
SMALL, SHORT = "office31-small", "office31-short"
SIX, TWO = ["A→D", "A→W", "D→A", "D→W", "W→A", "W→D"], ["A→D", "A→W"]
ROWS = {"Source model": "source", "CRCo on AaD": "crco-aad"}
COMPONENTS = {"None": "self-training", "PGTC": "pgtc", "PGTC and AET": "pgtc-aet", "PGTC, AET and ECT": "ebpr"}
CRCO_PARTS = {"yes,,": "shot-im-high-rate", ",,yes": "idco", ",yes,yes": "caco-idco", "yes,yes,": "im-caco"}
CRCO_PARTS |= {"yes,,yes": "im-idco", "yes,yes,yes": "crco"}
NO_RECORD = ["crco-slow-teacher", "crco-low-rate", "crco-low-confidence", "crco-code", "crco-authors-view"]
load = cache(Recipe.load)


def tables(page, heading):
    """Each table under a heading, as its lines of cells without the rule."""
    section = re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", (ROOT / page).read_text("utf-8"))[1]
    found = [table.splitlines() for table in re.findall(r"(?m)(?:^\|.*\n)+", section)]
    return [[[cell.strip() for cell in line.split("|")[1:-1]] for line in it[:1] + it[2:]] for it in found]


def row_of(label):
    return ROWS.get(label, label.strip("`").lower())


@cache
def record(recipe, row, task, seed):
    """The docs show the run in bf16 where there is one."""
    runs = (load(recipe).runs([task], [row], [seed], precision).popitem()[1] for precision in ("bf16-mixed", "32-true"))
    return next(filter(None, map(Runner(None, ROOT / "results").read, runs)), None)


def figure(recipe, label, tasks=("A→W",), seeds=(0,), metric="accuracy"):
    """A cell as the docs write it."""
    records = [record(recipe, row_of(label), task, seed) for task in tasks for seed in seeds]
    if not all(records):
        return "–"
    values = [100 * it["metrics"][metric] for it in records]
    deviation = f" ± {statistics.stdev(values):.1f}" if len(seeds) > 1 else ""
    fp32 = any(it["settings"]["precision"] == "32-true" for it in records)
    return f"{statistics.fmean(values):.1f}{deviation}{'†' * fp32}"


def by_task(recipe, label, tasks):
    return [*(figure(recipe, label, [task]) for task in tasks), figure(recipe, label, tasks)]


def published(label):
    """The figures on A→D and A→W, and their mean, from the first paper that has the row."""
    found = [[it.figures[task] for task in TWO] for it in load("office31").published if it.row == row_of(label)]
    return [*found[0], pytest.approx(sum(found[0]) / 2, abs=0.051)] if found else []


def numbers(cells):
    return [float(cell) for cell in cells if cell]


def test_beside_the_papers():
    [(_, *lines)] = tables("docs/results.md", "Beside the papers")
    for label, *cells in lines:
        assert (cells[:3], numbers(cells[3:])) == (by_task(SHORT, label, TWO), published(label)), label


def test_the_small_protocol():
    main, (header, *by_seed) = tables("docs/results.md", "The small protocol")
    assert main[0][1:] == [*SIX, "Mean"]
    for label, *cells in main[1:]:
        assert cells == by_task(SMALL, label, SIX), label
    for seed, *cells in by_seed:
        seeds = [0, 1, 2] if seed == "All three" else [int(seed)]
        assert cells == [figure(SMALL, label, seeds=seeds) for label in header[1:]], seed


def test_more_baselines():
    [(header, *lines)] = tables("docs/results.md", "More baselines")
    assert header[1:] == [*TWO, "Mean"]
    for label, *cells in lines:
        assert cells == by_task(SMALL, label, TWO), label


def test_other_settings():
    [(header, *lines)] = tables("docs/results.md", "Partial, open and multi-source sets, and a ViT")
    recipe = None
    for name, _, score, *cells in lines:
        recipe = name.strip("`") or recipe
        task = {f"{SMALL}-multi": "→D", f"{SMALL}-vit": "A→D"}.get(recipe, "A→W")
        metric = score.lower().replace("\\*", "_star")
        assert cells == [figure(recipe, it, [task], metric=metric).replace("–", "not run") for it in header[3:]], recipe


@pytest.mark.parametrize("heading", ["Which settings lift CRCo and EBPR above SHOT?", "CRCo", "EBPR"])
def test_tuning(heading):
    [(_, *lines)] = tables("docs/tuning.md", heading)
    for label, _, cell in lines:
        assert figure(SMALL, label) == ("–" if row_of(label) in NO_RECORD else cell), label


def test_components():
    [(header, cells)] = tables("docs/tuning.md", "EBPR's components")
    assert cells == [figure(SMALL, COMPONENTS[label]) for label in header]
    [(_, *lines)] = tables("docs/tuning.md", "CRCo's components")
    assert [line[-1] for line in lines] == [figure(SMALL, CRCO_PARTS[",".join(line[:-1])]) for line in lines]


def test_the_readme():
    _, ((_, *labels), small, short, papers) = tables("README.md", "Results")
    assert small[1:] == [figure(SMALL, label, SIX).strip("†") for label in labels]
    assert short[1:] == [figure(SHORT, label, TWO).strip("–") for label in labels]
    shown = [label for label, cell in zip(labels, papers[1:], strict=True) if cell]
    assert numbers(papers[1:]) == [published(label)[2] for label in shown]
