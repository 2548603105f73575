"""Records as a table of means and deviations, beside the published figures."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sfda_lightning.experiments.records import Record, Results, other_files
from sfda_lightning.files import atomic
from sfda_lightning.recipes import Published, Recipe
from sfda_lightning.recipes.run import Cell, digest
from sfda_lightning.spreadsheets import csv_text
from sfda_lightning.tables import latex_table, latex_text, markdown_table, markdown_text

MEASURED, AVERAGE, ORACLE = "measured", "average", "oracle"
METRIC_NAMES = {"os": "OS", "os_star": "OS*", "hos": "HOS", "mean_class_accuracy": "mean class accuracy"}

BySeed = dict[int, float]


class Figure(NamedTuple):
    """A percentage over `n` seeds. A missing one has no mean, and a published one no `n`."""

    mean: float | None = None
    deviation: float | None = None
    n: int | None = None

    def __str__(self) -> str:
        if self.mean is None:
            return "missing" if self.n == 0 else ""
        deviation = "" if self.deviation is None else f" ± {self.deviation:.1f}"
        return f"{self.mean:.1f}{deviation}" + (f" ({self.n})" if self.n else "")


class Line(NamedTuple):
    """One row's figures by column. `origin` is "measured", or the table of a paper."""

    row: str
    metric: str
    origin: str
    figures: dict[str, Figure]


def summarise(columns: Sequence[BySeed]) -> Figure:
    """The mean of the columns' means: missing if a column is empty, with a deviation if all have the same seeds."""
    if not all(columns):
        return Figure(n=0)
    mean = statistics.fmean(statistics.fmean(column.values()) for column in columns)
    seeds, deviation = columns[0].keys(), None
    if len(seeds) > 1 and all(column.keys() == seeds for column in columns):
        deviation = statistics.stdev(statistics.fmean(column[seed] for column in columns) for seed in seeds)
    return Figure(mean, deviation, min(map(len, columns)))


class Table:
    """The results of `recipe.runs(...)`. `lines` holds the figures, and `notes` what is printed under them."""

    def __init__(self, recipe: Recipe, results: Results) -> None:
        self.recipe, self.results = recipe, results
        self.tasks, self.rows, self.seeds = (list(dict.fromkeys(part)) for part in zip(*results.records, strict=True))
        self._present = [record for record in results.records.values() if record]
        self._refuse_mixed_files()
        self._per_class = recipe.per_class and len(self.tasks) == 1 and bool(recipe.classes or self._present)
        scored = list(dict.fromkeys(name for record in self._present for name in record.get("per_class", [])))
        self._parts = (recipe.classes or scored) if self._per_class else self.tasks
        self.columns = [*self._parts, *[AVERAGE] * (len(self._parts) > 1), ORACLE]
        self.lines = [line for row in self.rows for line in self._lines(row)]

    @property
    def title(self) -> str:
        changes = [f"changed: {_listed(self.recipe.changes)}"] if self.recipe.changes else []
        precisions = sorted({record["settings"]["precision"] for record in self._present})
        return "; ".join([self.recipe.title, *changes, *precisions, f"seeds {', '.join(map(str, self.seeds))}"])

    @property
    def notes(self) -> list[str]:
        notes = [
            f"Measured: {_metric_name(self.recipe.metrics[0])} in percent at the last step, as mean ± sample deviation "
            "(number of seeds).",
            "The oracle picks each run's best epoch by the target's labels, which no user can. It is averaged over "
            "the tasks.",
        ]
        if not self._per_class and 1 < len(self.tasks) < len(self.recipe.tasks):
            notes.append(f"Every average is over these {len(self.tasks)} of the {len(self.recipe.tasks)} tasks.")
        if self.results.failures:
            notes.append(f"Failed, and so left out: {'; '.join(map(str, self.results.failures))}.")
        if not self.results.checked:
            notes.append("Not all images were at hand, so the records' file lists were not all checked.")
        choices: dict[str, list[str]] = {}
        for part, settings in self.recipe.ours(self.rows, self.tasks).items():
            choices.setdefault(_listed(settings), []).append(part)
        notes += [f"Our choice for {', '.join(parts)}: {settings}." for settings, parts in choices.items()]
        shown = [it for it in self.recipe.published if it.note and it.row in self.rows and self._published(it)]
        return notes + self.recipe.notes_on(self.rows) + list(dict.fromkeys(f"{it.origin}: {it.note}" for it in shown))

    def markdown(self) -> str:
        notes = "".join(f"- {markdown_text(note)}\n" for note in self.notes)
        return f"**{markdown_text(self.title)}**\n\n{markdown_table(*self._text())}\n\n{notes}"

    def latex(self) -> str:
        """It needs the graphicx package."""
        shrink = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
        parts = [rf"\caption{{{latex_text(self.title)}}}", f"{shrink}{{%\n{latex_table(*self._text())}}}"]
        parts += [rf"\par{{\footnotesize {latex_text(note)}}}" for note in self.notes]
        return "\n".join([r"\begin{table*}", *parts, "\\end{table*}\n"])

    def csv(self) -> str:
        return csv_text(self.values())

    def values(self) -> list[list[Any]]:
        """A header and the lines as plain values: each column's mean, deviation and number of seeds."""
        header = [f"{column}{part}" for column in self.columns for part in ("", " sd", " n")]
        grid: list[list[Any]] = [["method", "metric", "origin", *header, "protocol", "ours"]]
        for *labels, figures in self.lines:
            numbers = [number for column in self.columns for number in figures.get(column, Figure())]
            ours = self.recipe.ours(labels[:1], self.tasks) if labels[2] == MEASURED else {}
            choices = "; ".join(f"{part}: {_listed(settings)}" for part, settings in ours.items())
            grid.append([*labels, *(number and round(number, 3) for number in numbers), self.title, choices])
        return grid

    def save(self, folder: str | Path) -> list[Path]:
        """Write the three forms, named after the recipe and any changes to it, and return their paths."""
        name = self.recipe.name + (f"-changed-{digest(self.recipe.changes)[:6]}" if self.recipe.changes else "")
        texts = {"md": self.markdown(), "csv": self.csv(), "tex": self.latex()}
        paths = [Path(folder, f"{name}.{suffix}") for suffix in texts]
        for path, text in zip(paths, texts.values(), strict=True):
            with atomic(path) as temporary:
                temporary.write_bytes(text.encode())
        return paths

    def _text(self) -> tuple[list[list[Any]], int]:
        """The header and the lines, and how many of their columns are names."""
        labels = {"method": 0, "metric": 1, "origin": 2} if len(self.recipe.metrics) > 1 else {"method": 0, "origin": 2}
        lines = [
            [*(it[at] for at in labels.values()), *(it.figures.get(c, "") for c in self.columns)] for it in self.lines
        ]
        return [[*labels, *self.columns], *lines], len(labels)

    def _lines(self, row: str) -> Iterator[Line]:
        headline, *others = self.recipe.metrics
        figures = self._by_class(row) if self._per_class else self._by_task(row, headline)
        oracle = summarise([self._by_seed(task, row, ORACLE, headline) for task in self.tasks])
        yield Line(row, _metric_name(headline), MEASURED, figures | {ORACLE: oracle})
        for published in self.recipe.published:
            if published.row == row and (figures := self._published(published)):
                yield Line(row, _metric_name(headline), published.origin, figures)
        for metric in others:
            by_task = self._by_task(row, metric)
            yield Line(row, _metric_name(metric), MEASURED, {AVERAGE: by_task[AVERAGE]} if self._per_class else by_task)

    def _by_task(self, row: str, metric: str) -> dict[str, Figure]:
        return _with_average({task: self._by_seed(task, row, "metrics", metric) for task in self.tasks})

    def _by_class(self, row: str) -> dict[str, Figure]:
        return _with_average({name: self._by_seed(self.tasks[0], row, "per_class", name) for name in self._parts})

    def _by_seed(self, task: str, row: str, kind: str, name: str) -> BySeed:
        found = {seed: self.results.records.get(Cell(task, row, seed)) for seed in self.seeds}
        values = {seed: 100 * _figure(record, kind, name) for seed, record in found.items() if record}
        return {seed: value for seed, value in values.items() if not math.isnan(value)}

    def _published(self, published: Published) -> dict[str, Figure]:
        figures = {part: published.figures[part] for part in self._parts if part in published.figures}
        if len(self.tasks) == len(self.recipe.tasks) and AVERAGE in published.figures:
            figures[AVERAGE if AVERAGE in self.columns else self._parts[0]] = published.figures[AVERAGE]
        elif len(figures) == len(self._parts):  # the paper's average is over other tasks
            figures[AVERAGE] = statistics.fmean(figures.values())
        return {column: Figure(value) for column, value in figures.items()}

    def _refuse_mixed_files(self) -> None:
        """Where the images are absent, the records must at least agree with each other."""
        seen: dict[str, dict[str, str]] = {}
        for record in self._present:
            for side in ("source", "target"):
                selection = record["settings"][side]["data"]
                hashes = {name: value for name, value in record["files"].items() if name.startswith(side)}
                earlier = seen.setdefault(digest([side, selection]), {})
                if other_files(earlier, hashes):
                    raise ValueError(
                        f"These records were made from different copies of the {side} {selection['domain']!r}. "
                        "Give the benchmark's folder as the root, to see which of them match it."
                    )
                earlier |= hashes


def _with_average(columns: dict[str, BySeed]) -> dict[str, Figure]:
    return {name: summarise([column]) for name, column in columns.items()} | {AVERAGE: summarise([*columns.values()])}


def _figure(record: Record, kind: str, name: str) -> float:
    """One of the last step's "metrics" or "per_class" accuracies, or the ORACLE's best value of a metric."""
    if kind != ORACLE:
        return record[kind].get(name, math.nan)
    # The last step counts too: a run that stops within an epoch is not validated there.
    return max([_figure(record, "metrics", name), *(epoch.get(f"val/{name}", 0.0) for epoch in record["epochs"])])


def _metric_name(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric)


def _listed(settings: dict[str, Any]) -> str:
    shown = {name: it if isinstance(it, str) else json.dumps(it, ensure_ascii=False) for name, it in settings.items()}
    return ", ".join(f"{name} = {text}" for name, text in shown.items())
