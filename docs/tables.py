"""Writes the tables of accuracies into the docs, from what is in results/: `python docs/tables.py`.

A table stands under a line `<!-- table: NAME -->`, where NAME is a key of `TABLES`, or under a `$STRESS` command.
"""

import re
import shlex
import statistics
import sys
from functools import cache
from pathlib import Path
from string import Template

from sfda_lightning.experiments import Runner
from sfda_lightning.recipes import Recipe
from sfda_lightning.tables import markdown_table

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "examples/benchmarks"))
import ledger  # noqa: E402
import stress  # noqa: E402

PAGES = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in ("results", "tuning", "stress"))]
RECORDS = Runner(None, ROOT / "results")
SIX, TWO = ["A→D", "A→W", "D→A", "D→W", "W→A", "W→D"], ["A→D", "A→W"]
LABELS = {
    "source": "Source model",
    "adabn": "AdaBN",
    "tent": "Tent",
    "shot-im": "SHOT-IM",
    "shot": "SHOT",
    "shot-helped": "SHOT, helped",
    "nrc": "NRC",
    "aad": "AaD",
    "adacontrast": "AdaContrast",
    "crco": "CRCo on IM",
    "crco-aad": "CRCo on AaD",
    "ebpr": "EBPR",
    "names-alone": "Names alone (guided)",
    "consensus": "Consensus (guided)",
}
SMALL, SHORT = Recipe.load("office31-small"), Recipe.load("office31-short")
SHIFTS = Recipe.load("folders").on_domains(RECORDS.recorded_trees())
FIVE = [task for task in SHIFTS.tasks if task.endswith("/source→target")]


def score(recipe, row, task, seed=0, metric="accuracy"):
    """In percent, from the run in bf16. None if there is no record."""
    [run] = recipe.runs([task], [row], [seed], "bf16-mixed").values()
    return 100 * record["metrics"][metric] if (record := RECORDS.read(run)) else None


def cell(*scores):
    return "–" if None in scores else f"{statistics.fmean(scores) + 1e-9:.1f}"  # so that a half rounds up


def by_task(recipe, rows, tasks):
    scores = {row: [score(recipe, row, task) for task in tasks] for row in rows}
    header = ["", *(task.partition("/")[0] for task in tasks), "Mean"]
    return [header, *([LABELS[row], *map(cell, found), cell(*found)] for row, found in scores.items())]


def published(row):
    """On A→D and A→W, from the first paper that has the row."""
    return next(([it.figures[task] for task in TWO] for it in load("office31").published if it.row == row), [None] * 2)


def beside_the_papers():
    rows = ["source", "shot", "crco", "ebpr"]
    theirs = [["Published A→D", "A→W", "Mean"], *([*map(cell, published(row)), cell(*published(row))] for row in rows)]
    return [left + right for left, right in zip(by_task(SHORT, rows, TWO), theirs, strict=True)]


def other_settings():
    rows = ["source", "shot", "crco", "ebpr"]
    lines = [
        ("partial", "amazon → 12 of webcam's classes", "A→W", "accuracy"),
        *(("open", "12 of amazon's classes → webcam", "A→W", metric) for metric in ("os", "hos")),
        ("multi", "amazon and webcam → dslr", "→D", "accuracy"),
        ("vit", "amazon → dslr, ViT-B, 1 + 3 epochs", "A→D", "accuracy"),
    ]
    return [["Recipe", "Task", "Score", *map(LABELS.get, rows)]] + [
        [name, text, metric, *(cell(score(load(f"office31-small-{name}"), row, task, 0, metric)) for row in rows)]
        for name, text, task, metric in lines
    ]


def ebpr_components():
    lines = [["", "Seed 0", "Seed 1", "Seed 2", "Mean"]]
    for row, label in {"pgtc": "PGTC", "pgtc-aet": "PGTC and AET", "ebpr": "PGTC, AET and ECT"}.items():
        found = [score(SMALL, row, "A→D", seed) for seed in range(3)]
        lines.append([label, *map(cell, found), cell(*found)])
    return lines


def crco_components():
    rows = {"shot-im-high-rate": "IM", "idco": "CR-IDCo", "caco-idco": "CR-CACo and CR-IDCo"}
    rows |= {"im-caco": "IM and CR-CACo", "im-idco": "IM and CR-IDCo", "crco": "All three"}
    return [["", "A→W"], *([label, cell(score(SMALL, row, "A→W"))] for row, label in rows.items())]


def headline():
    rows = ["source", "shot", "crco", "crco-aad", "ebpr"]
    lines = {
        "ResNet-18 at 112 pixels, all six tasks": lambda row: [score(SMALL, row, task) for task in SIX],
        "ResNet-50 at 224, amazon → dslr and → webcam": lambda row: [score(SHORT, row, task) for task in TWO],
        "Those two as published, from longer runs": published,
    }
    return [["", *map(LABELS.get, rows)], *([text, *(cell(*of(row)) for row in rows)] for text, of in lines.items())]


def adapted():
    found = ledger.read(ROOT / "results/stress.csv")
    whole = {job: it for job, it in found.items() if (job.case, job.names, job.seed) == ("whole target", "real", 0)}
    lines = [["", "Source model", "The guide's reading of the names alone", "Adapted"]]
    texts = "Office-31, mean of all six tasks", "Sketches, aerial scenes, road signs, blood cells and digits, mean"
    for text, office in zip(texts, (True, False), strict=True):
        some = {job: it for job, it in whole.items() if (job.tree == "office31") == office}
        names, results = ledger.of_row(some, "names"), ledger.of_row(some, "adapt")
        columns = [it.before for it in results], [it.after for it in names], [it.after for it in results]
        lines.append([text, *(cell(*column) for column in columns)])
    return lines


load = cache(Recipe.load)
TABLES = {
    "adapt": adapted,
    "headline": headline,
    "papers": beside_the_papers,
    "small": lambda: by_task(SMALL, ["source", "shot", "shot-helped", "aad", "crco", "crco-aad", "ebpr"], SIX),
    "baselines": lambda: by_task(SMALL, ["source", "adabn", "tent", "shot-im", "nrc", "adacontrast"], TWO),
    "shifts": lambda: by_task(SHIFTS, ["source", "shot", "shot-helped", "ebpr"], FIVE),
    "all": lambda: by_task(SHIFTS.changed(image_size=64), LABELS, FIVE),
    "settings": other_settings,
    "ebpr-components": ebpr_components,
    "crco-components": crco_components,
}


def filled(text):
    def table(found):
        return f"{found[1]}{markdown_table(TABLES[found[2]](), labels=3 if found[2] == 'settings' else 1)}\n"

    def printed(found):
        command = Template(found[2]).substitute(dict(re.findall(r'(?m)^(\w+)="(.*)"$', text)))
        return found[1] + stress.main([*shlex.split(command), "--out", str(ROOT / "results"), "--table-only"]) + "\n"

    text = re.sub(r"(?m)(^\$STRESS (.*)\n```\n\n)(?:\|.*\n)*", printed, text)
    return re.sub(r"(<!-- table: (\S+) -->\n\n)(?:\|.*\n)*", table, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
