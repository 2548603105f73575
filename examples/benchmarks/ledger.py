"""One CSV file of measurements, which several processes may add to, and the tables that it gives."""

import csv
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from filelock import FileLock

from sfda_lightning.spreadsheets import from_cell, write_csv
from sfda_lightning.tables import markdown_table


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


def _typed(kind, line):
    return kind(**{name: cast(from_cell(line[name])) for name, cast in kind.__annotations__.items()})


def read(path):
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        return {_typed(Job, line): _typed(Result, line) for line in csv.DictReader(file)}


def add(path, job, result):
    with FileLock(path.with_suffix(".lock")):
        results = read(path) | {job: result}
        write_csv(path, [Job._fields + Result._fields, *sorted(job + result for job, result in results.items())])


def table(results, rows):
    """A line for each task and case, as a mean over draws and seeds. Then the mean of all, and how many cases lost."""
    lines = defaultdict(dict)
    for job, result in results.items():
        lines[f"{job.tree} {job.task.replace(':', ' → ')}", job.case][job] = result
    cells = [["Task", "Case", "Images", "Source", *rows]]
    for line, found in (lines | {("Mean", ""): results} if results else {}).items():
        images, before = fmean(it.images for it in found.values()), fmean(it.before for it in found.values())
        cells.append([*line, round(images), f"{before:.1f}", *(_mean(of_row(found, row)) for row in rows)])
    cells.append(["Over 2 points lost", "", "", "", *(_lost(of_row(results, row)) for row in rows)])
    return markdown_table(cells, labels=2)


def of_row(results, row):
    return [result for job, result in results.items() if job.row == row]


def _mean(results):
    """= marks runs that took the shares to be equal."""
    if not results:
        return "–"
    return f"{fmean(it.after for it in results):.1f}" + " =" * (not any(it.uneven for it in results))


def _lost(results):
    return f"{sum(it.after < it.before - 2 for it in results)} of {len(results)}"
