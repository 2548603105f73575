"""A benchmark's protocol: its tasks, its rows' settings, and the figures that were published under it."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

from sfda_lightning import data
from sfda_lightning.data.benchmarks.base import BenchmarkDataModule
from sfda_lightning.fit.trainers import PRECISIONS
from sfda_lightning.hardware import fast_precision
from sfda_lightning.options import check_choice
from sfda_lightning.recipes import layers
from sfda_lightning.recipes.layers import Layer, Setting, merge, values
from sfda_lightning.recipes.run import Cell, Run, Stage
from sfda_lightning.target.description import Setting as ClassSetting

BENCHMARKS = {name: it for name, it in vars(data).items() if BenchmarkDataModule in getattr(it, "__bases__", ())}
METRICS = ("accuracy", "mean_class_accuracy", "os", "os_star", "unknown", "hos")
UNADAPTED = "SourceModel"  # a row with this method tests the source model as it is


class Published(NamedTuple):
    """One row of a paper's table, in percent. `figures` is keyed by task or class, and by "average"."""

    row: str
    origin: str
    figures: dict[str, float]
    note: str | None = None


class Task(NamedTuple):
    sources: tuple[str, ...]
    target: str


@dataclass(frozen=True)
class Recipe:
    """Get one with `Recipe.load`, and its runs with `runs`. `study` and `changed` give new recipes."""

    name: str
    layers: tuple[Layer, ...] = field(default=(), repr=False)
    published: tuple[Published, ...] = field(default=(), repr=False)
    changes: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def names() -> list[str]:
        """The recipes in the package."""
        return layers.packaged()

    @classmethod
    def load(cls, name: str | Path) -> Self:
        """A recipe in the package by its name, or your own by the path of its .toml file."""
        recipe = cls(Path(name).name.removesuffix(".toml"))
        *bases, own = layers.read(name)
        for layer in (*bases, {"title": recipe.name} | own):  # a base's title is not inherited
            recipe = recipe._extended(layer)
        recipe._check()
        return recipe

    def study(self, name: str) -> Self:
        """This protocol with the rows of an ablation or a sweep."""
        check_choice("The study", name, self.studies)
        study = self.studies[name]
        title = f"{self.title}. {study.get('title', name)}"
        layer = {"title": title, "shown": study.get("rows", []), "notes": study.get("notes", [])}
        return replace(self, name=f"{self.name}-{name}", layers=(*self.layers, layer))

    def changed(
        self,
        *,
        backbone: str | None = None,
        image_size: int | None = None,
        pretrained: bool | None = None,
        batch_size: int | None = None,
        source_epochs: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> Self:
        """This recipe with another network or length for every row. A row that changes loses its published figures."""
        model = _given(name=backbone, image_size=image_size, pretrained=pretrained)
        source = _given(epochs=source_epochs, batch_size=batch_size)
        row = _given(epochs=epochs, steps=steps, batch_size=batch_size)
        adapting = [name for name in self.rows + self.variants if self._row(name)["method"].value != UNADAPTED]
        recipe = self._extended({"model": model, "source": source, "variants": dict.fromkeys(adapting, row)})
        changes = _given(backbone=backbone, image_size=image_size, pretrained=pretrained, source_epochs=source_epochs)
        return replace(recipe, changes=self.changes | changes | row)

    def runs(
        self,
        tasks: Sequence[str] | None = None,
        rows: Sequence[str] | None = None,
        seeds: Sequence[int] = (0,),
        precision: str | None = None,
        accelerator: str = "auto",
    ) -> dict[Cell, Run]:
        """The run of each task, row and seed. By default: all tasks, the table's rows and the fast precision.

        A task is named like "amazon:webcam" or "A:W". A target alone, "webcam", names all tasks that end there.
        """
        precision = precision or fast_precision(values(self._table("model")).get("image_size", 224), accelerator)
        check_choice("precision", precision, PRECISIONS)
        known = self.tasks
        chosen = list(known) if tasks is None else [task for name in tasks for task in self._named(name, known)]
        cells = itertools.product(seeds, chosen, self.rows if rows is None else rows)
        runs = {Cell(task, row, seed): self._run(known[task], row, seed, precision) for seed, task, row in cells}
        if not runs or min(seeds) < 0:
            raise ValueError("Give at least one task, row and seed, and no seed below 0.")
        return runs

    def ours(self, rows: Iterable[str]) -> dict[str, dict[str, Any]]:
        """The settings that no paper gives, for the model, the source model and these rows."""
        plain = self._source()
        parts = {"the model": self._table("model"), "the source model": plain}
        for domain in self._names("sources"):
            parts[f"a source with {domain}"] = {k: v for k, v in self._source([domain]).items() if plain.get(k) != v}
        parts |= {row: self._row(row) for row in rows}
        ours = {part: {name: it.value for name, it in settings.items() if it.ours} for part, settings in parts.items()}
        return {part: settings for part, settings in ours.items() if settings}

    # What the files say

    @property
    def title(self) -> str:
        return self._last("title", self.name)

    @property
    def notes(self) -> list[str]:
        return [note for layer in self.layers for note in layer.get("notes", [])]

    @property
    def metrics(self) -> list[str]:
        """The headline first."""
        metrics = self._last("metrics", ["accuracy"])
        for metric in metrics or [None]:
            check_choice("A metric", metric, METRICS)
        return metrics

    @property
    def per_class(self) -> bool:
        """Whether the table of one task has a column for each class."""
        return self._last("per_class", False) and self.metrics[0] == "mean_class_accuracy"

    @property
    def rows(self) -> list[str]:
        """The rows of the table."""
        return self._last("shown", self._names("rows"))

    @property
    def variants(self) -> list[str]:
        """The other rows that can be asked for."""
        return [row for row in self._names("rows", "variants") if row not in self.rows]

    @property
    def studies(self) -> dict[str, dict[str, Any]]:
        return {name: study for layer in self.layers for name, study in layer.get("studies", {}).items()}

    @property
    def tasks(self) -> dict[str, Task]:
        """By their names in the table, such as "A→W"."""
        domains = self._last("domains", {})
        if len(domains) < 2:
            raise ValueError('A recipe needs two or more `domains`, or a base such as `extends = "office31"`.')
        if self._last("multi_source", False):
            tasks = {f"→{t}": Task(tuple(domains[s] for s in domains if s != t), domains[t]) for t in domains}
        else:
            tasks = {f"{s}→{t}": Task((domains[s],), domains[t]) for s, t in itertools.permutations(domains, 2)}
        # A file that changes the domains does not inherit its base's list of tasks.
        latest = next(it for it in reversed(self.layers) if it.keys() & {"tasks", "domains", "multi_source"})
        return {task: tasks[task] for name in latest.get("tasks", tasks) for task in self._named(name, tasks)}

    @property
    def classes(self) -> list[str]:
        """The benchmark's classes, in their published order."""
        name, domains = self._last("datamodule"), list(self._last("domains").values())
        check_choice("datamodule", name, BENCHMARKS)
        return BENCHMARKS[name](".", domains, **values(self._table("data"))).benchmark.classes

    def _check(self) -> None:
        """Mistakes show now, not after a source model's hours of training."""
        self.runs(list(self.tasks)[:1], self.rows + self.variants, precision="32-true")
        self.metrics, self.classes  # noqa: B018
        for domain in self._names("sources"):
            check_choice("A domain under [sources]", domain, self._last("domains").values())

    def _last(self, key: str, default: Any = None) -> Any:
        return next((layer[key] for layer in reversed(self.layers) if key in layer), default)

    def _names(self, *keys: str) -> list[str]:
        return list(dict.fromkeys(name for key in keys for layer in self.layers for name in layer.get(key, {})))

    def _table(self, key: str) -> dict[str, Setting]:
        return merge((layer, layer.get(key, {})) for layer in self.layers)

    def _source(self, domains: Sequence[str] = ()) -> dict[str, Setting]:
        return merge(
            (layer, table)
            for layer in self.layers
            for table in [layer.get("source", {}), *(layer.get("sources", {}).get(name, {}) for name in domains)]
        )

    def _row(self, name: str, followers: tuple[str, ...] = ()) -> dict[str, Setting]:
        """A row's own settings override those of the row that it is `like`, or else each file's `adaptation`."""
        check_choice("A method", name, self._names("rows", "variants"))
        if name in followers:
            raise ValueError(f"The row {name!r} is like itself. Remove one `like` from the circle.")
        own = [(it, (it.get("rows", {}) | it.get("variants", {})).get(name, {})) for it in self.layers]
        settings = values(merge(own))
        if "like" in settings:
            row = merge(own, self._row(settings["like"], (*followers, name)))
            return {key: setting for key, setting in row.items() if key != "like"}
        if settings.get("method") == UNADAPTED:
            return merge(own)
        return merge((layer, part) for layer, table in own for part in (layer.get("adaptation", {}), table))

    def _named(self, name: str, tasks: dict[str, Task]) -> list[str]:
        domains = {_plain(key): domain for short, domain in self._last("domains").items() for key in (short, domain)}
        before, _, target = name.replace("→", ":").replace("->", ":").rpartition(":")
        sources = {domains.get(_plain(source)) for source in before.split("+") if source}
        ending_there = {key: task for key, task in tasks.items() if task.target == domains.get(_plain(target))}
        found = [key for key, task in ending_there.items() if not sources or sources == set(task.sources)]
        if not found:
            raise ValueError(f"{self.name} has no task {name!r}. It has {', '.join(tasks).replace('→', ':')}.")
        return found

    def _run(self, task: Task, row: str, seed: int, precision: str) -> Run:
        shared, setting = values(self._table("data")), self._last("setting", "closed")
        check_choice("setting", setting, get_args(ClassSetting))
        source_data = shared | {"domain": list(task.sources) if task.sources[1:] else task.sources[0]}
        target_data = shared | {"domain": task.target}
        options = values(self._row(row))
        if setting != "closed":
            if self._last("shared_classes", 0) < 2:
                raise ValueError(f"A {setting} set needs `shared_classes`: how many classes both domains have.")
            smaller = source_data if setting == "open" else target_data
            smaller["classes"], options["setting"] = self.classes[: self._last("shared_classes")], setting
        source = Stage.of({"method": UNADAPTED} | values(self._source(task.sources)), source_data)
        target = Stage.of(options, target_data)
        if not (source.epochs or source.steps):
            raise ValueError("The recipe's [source] needs `epochs` or `steps`.")
        if bool(target.epochs or target.steps) == (target.method == UNADAPTED):  # SourceModel would train on labels
            raise ValueError(f"The row {row!r} needs `epochs` or `steps` if it adapts, and neither if it does not.")
        run = Run(self._last("datamodule"), values(self._table("model")), source, target, seed, precision)
        return copy.deepcopy(run)

    def _extended(self, layer: Layer) -> Self:
        """A published figure is inherited only where the new layer leaves its row's protocol as it is."""
        child = replace(self, layers=(*self.layers, layer))
        kept = [it for it in self.published if child._same_protocol(self, it.row)]
        return replace(child, published=(*kept, *_published(layer)))

    def _same_protocol(self, other: "Recipe", row: str) -> bool:
        if (self.metrics[0], self.tasks) != (other.metrics[0], other.tasks):
            return False
        return all(self._run(task, row, 0, "") == other._run(task, row, 0, "") for task in self.tasks.values())


def _published(layer: Layer) -> Iterable[Published]:
    for origin, table in layer.get("published", {}).items():
        columns = [column.replace(":", "→") for column in table.get("columns", ["average"])]
        for row, figures in table.items():
            if row not in ("columns", "note"):
                if not isinstance(figures, list) or len(figures) != len(columns):
                    raise ValueError(f"In {origin!r}, {row} must be a list with a figure for each of {columns}.")
                yield Published(row, origin, dict(zip(columns, figures, strict=True)), table.get("note"))


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
