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
    most: int
    epochs: int


class Result(NamedTuple):
    """How many images there were, and the accuracies in percent."""

    images: int
    before: float
    after: float
    uneven: int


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


def gains(results, rows):
    """A line for each task and case, with the points that each row gained, as a mean over draws and seeds."""
    lines = defaultdict(lambda: defaultdict(list))
    for job, result in results.items():
        lines[f"{job.tree} {job.task.replace(':', ' → ')}", job.case][job.row].append(result)
    table = [["Task", "Case", "Images", "Source", *rows]]
    for line, by_row in lines.items():
        first = next(iter(by_row.values()))
        images, before = fmean(it.images for it in first), fmean(it.before for it in first)
        table.append([*line, round(images), f"{before:.1f}", *(_gain(by_row[row]) for row in rows)])
    return markdown_table(table, labels=2)


def _gain(results):
    if not results:
        return "–"
    return f"{fmean(it.after - it.before for it in results):+.1f}" + " =" * (not any(it.uneven for it in results))
