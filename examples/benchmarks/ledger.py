"""One CSV file of measurements, which several processes may add to, and the tables that it gives."""

import csv
import operator
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from filelock import FileLock

from sfda_lightning.spreadsheets import from_cell, write_csv
from sfda_lightning.tables import markdown_table

OUTCOMES = ("better", "cannot tell yet", "worse")


class Job(NamedTuple):
    tree: str
    task: str
    case: str
    draw: int
    seed: int
    row: str
    names: str
    most: int
    epochs: int
    models: str


class Result(NamedTuple):
    """How many images there were, and the scores in percent."""

    images: int
    before: float
    after: float
    later: str  # on the tree's domain "later", if it has one
    uneven: int
    noted: int
    needs_labels: str = ""  # by adapt's verdict without labels
    verdict: str = ""  # with the rows of to_label.csv that check


def _typed(kind, line):
    return kind(**{name: cast(from_cell(line[name])) for name, cast in kind.__annotations__.items() if name in line})


def read(path):
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        return {_typed(Job, line): _typed(Result, line) for line in csv.DictReader(file)}


def add(path, job, result):
    with FileLock(path.with_suffix(".lock")):
        results = read(path) | {job: result}
        write_csv(path, [Job._fields + Result._fields, *sorted(job + result for job, result in results.items())])


def table(results, rows, by_case=False):
    """A line for each task and case, or each case, as a mean over the rest. Then the mean of all, and two counts."""
    lines = defaultdict(dict)
    for job, result in results.items():
        task = job.tree if job.task == "source:target" else job.task.replace(":", " → ")
        case = job.case if job.names == "real" else f"{job.case}, {job.names} names"
        lines["all" if by_case else task, case][job] = result
    later = [row for row in rows if any(it.later for it in of_row(results, row))]
    cells = [["Task", "Case", "Images", "Source", *rows, *(f"{row}, later" for row in later)]]
    for line, found in (lines | {("Mean", ""): results} if len(lines) > 1 else lines).items():
        images, before = fmean(it.images for it in found.values()), fmean(it.before for it in found.values())
        laters = ([float(it.later) for it in of_row(found, row) if it.later] for row in later)
        scores = [*(_mean(of_row(found, row)) for row in rows), *(f"{fmean(it):.1f}" if it else "–" for it in laters)]
        cells.append([*line, round(images), f"{before:.1f}", *scores])
    counted = {"Over 2 points lost": lambda it: it.after < it.before - 2, "Names noted": lambda it: it.noted}
    for title, holds in counted.items():
        if any(map(holds, results.values())) or by_case:
            counts = (f"{sum(map(holds, of_row(results, row)))} of {len(of_row(results, row))}" for row in rows)
            cells.append([title, "", "", "", *counts, *[""] * len(later)])
    return markdown_table(cells, labels=2)


def verdict_table(results):
    """What the verdicts said of the runs that were truly better, no different and worse."""
    runs = [it for it in results.values() if it.verdict]
    truths = {"Better": operator.gt, "The same": operator.eq, "Worse": operator.lt}
    cells = [["The run was", "Runs", *(f"“{it}”" for it in OUTCOMES), "No labels: “labels are needed”"]]
    for title, holds in truths.items():
        found = [it for it in runs if holds(it.after, it.before)]
        said = [sum(it.verdict == outcome for it in found) for outcome in OUTCOMES]
        cells.append([title, len(found), *said, sum(it.needs_labels == "1" for it in found)])
    return markdown_table(cells, labels=1)


def of_row(results, row):
    return [result for job, result in results.items() if job.row == row]


def _mean(results):
    return f"{fmean(it.after for it in results):.1f}" if results else "–"
