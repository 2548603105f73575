"""A benchmark's protocol: its tasks, its rows' settings, and the figures that were published under it."""

import copy
import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, get_args

from sfda_lightning.fit.trainers import PRECISIONS
from sfda_lightning.hardware import fast_precision
from sfda_lightning.models import Classifier
from sfda_lightning.models.libraries import TIMM_OPTIONS
from sfda_lightning.options import check_spelling
from sfda_lightning.recipes import layers, trees
from sfda_lightning.recipes.checks import check_name, nearest, within
from sfda_lightning.recipes.layers import Layer, Setting, merge, values
from sfda_lightning.recipes.run import BENCHMARKS, Cell, Run, Stage, datamodule_class, defaults, digest
from sfda_lightning.recipes.tasks import Task, all_tasks, named
from sfda_lightning.target.description import Setting as ClassSetting

OPEN_SET_METRICS = ("os", "os_star", "unknown", "hos")
METRICS = ("accuracy", "mean_class_accuracy", *OPEN_SET_METRICS)
MODEL_KEYS = sorted({*inspect.signature(Classifier.from_timm).parameters, *TIMM_OPTIONS} - {"classes", "options"})
UNADAPTED = ("SourceModel", "NamesAlone")  # a row with one of these methods only tests
ANY_TASK = Task(("source",), "target")  # stands in until a recipe has its trees


class Published(NamedTuple):
    """One row of a paper's table, in percent. `figures` is keyed by task or class, and by "average"."""

    row: str
    origin: str
    figures: dict[str, float]
    note: str | None = None


@dataclass(frozen=True)
class Recipe:
    """Get one with `Recipe.load`, and its runs with `runs`. `on`, `study` and `changed` give new recipes."""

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

    def on(self, *roots: str | Path) -> Self:
        """`folders`, or a recipe that extends it, with the tasks of these trees of `<domain>/<class>/`."""
        return self.on_domains({name: trees.checked_domains(root) for name, root in trees.by_name(roots).items()})

    def on_domains(self, domains: Mapping[str, Sequence[str]]) -> Self:
        """Like `on`, from each tree's name and domains, as `Runner.recorded_trees` gives them."""
        if not (self.takes_trees and domains):
            raise ValueError("Give one or more trees, to the recipe `folders` or one that extends it.")
        layer = {"title": f"{self.title}: {', '.join(domains)}", "trees": dict(domains)}
        label = next(iter(domains)) if len(domains) == 1 else f"{len(domains)}-trees-{digest(sorted(domains))[:6]}"
        recipe = replace(self, name=f"{self.name}-{label}", layers=(*self.layers, layer))
        recipe._check()
        return recipe

    def study(self, name: str) -> Self:
        """This protocol with the rows of an ablation or a sweep."""
        check_name("The study", name, self.studies)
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
        flip: bool | None = None,
    ) -> Self:
        """This recipe with another network or length for every row. A row that changes loses its published figures."""
        model = _given(name=backbone, image_size=image_size, pretrained=pretrained)
        source = _given(epochs=source_epochs, batch_size=batch_size)
        row = _given(epochs=epochs, steps=steps, batch_size=batch_size)
        adapting = [name for name in self.rows + self.variants if self._row(name)["method"].value not in UNADAPTED]
        layer = _given(model=model, source=source, variants=dict.fromkeys(adapting, row), flip=flip)
        changes = _given(backbone=backbone, image_size=image_size, pretrained=pretrained, source_epochs=source_epochs)
        return replace(self._extended(layer), changes=self.changes | changes | row | _given(flip=flip))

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
        check_name("precision", precision, PRECISIONS)
        known = self.tasks
        if self.takes_trees and not self._last("trees"):
            raise ValueError(f"{self.name} takes its domains from a tree. Call `on(root)` first.")
        chosen = list(known) if tasks is None else [task for name in tasks for task in self._named(name, known)]
        cells = itertools.product(seeds, chosen, self.rows if rows is None else rows)
        runs = {Cell(task, row, seed): self._run(known[task], row, seed, precision) for seed, task, row in cells}
        if not runs or min(seeds) < 0:
            raise ValueError("Give at least one task, row and seed, and no seed below 0.")
        for cell, run in runs.items():  # only now, since `changed` may have given these
            if not (run.source.epochs or run.source.steps):
                raise ValueError("The recipe's [source] needs `epochs` or `steps`, unless the command gives them.")
            if not (run.target.epochs or run.target.steps or run.target.method in UNADAPTED):
                raise ValueError(f"The row {cell.row!r} needs `epochs` or `steps`, unless the command gives them.")
            if "name" not in run.model:
                raise ValueError("The recipe's [model] needs a `name`, unless the command gives a backbone.")
        open_set = any(run.target.options.get("setting") == "open" for run in runs.values())
        if not open_set and (unscored := [metric for metric in self.metrics if metric in OPEN_SET_METRICS]):
            raise ValueError(f'The metrics {unscored} are those of an open set. Write `setting = "open"`, or others.')
        return runs

    def ours(self, rows: Iterable[str], tasks: Iterable[str] | None = None) -> dict[str, dict[str, Any]]:
        """The settings that no paper gives, for the model, the source models of these tasks or all, and these rows."""
        plain, known = self._source(), self.tasks
        used = {domain for task in (known if tasks is None else tasks) for domain in known[task].sources}
        parts = {"the model": self._table("model"), "the source model": plain}
        for domain in filter(used.__contains__, self._names("sources")):
            parts[f"a source with {domain}"] = {k: v for k, v in self._source([domain]).items() if plain.get(k) != v}
        parts |= {row: self._row(row) for row in rows}
        ours = {part: {name: it.value for name, it in settings.items() if it.ours} for part, settings in parts.items()}
        return {part: settings for part, settings in ours.items() if settings}

    def notes_on(self, rows: Sequence[str]) -> list[str]:
        """The notes of a table of these rows. One that names rows also concerns the rows that are `like` those."""
        kin = {name for row in rows for name in self._likes(row)}
        notes = [note for layer in self.layers for note in layer.get("notes", [])]
        notes = [
            it if isinstance(it, str) else it["text"] for it in notes if isinstance(it, str) or kin & {*it["rows"]}
        ]
        settings = {row: values(self._row(row)) for row in rows}
        if guided := [row for row, it in settings.items() if (defaults(it["method"]) | it).get("guide")]:
            notes.append(f"{', '.join(guided)}: a guide, which no paper's method has, may have seen these images.")
        return notes

    # What the files say

    @property
    def title(self) -> str:
        return self._last("title", self.name)

    @property
    def notes(self) -> list[str]:
        return self.notes_on(self.rows)

    @property
    def takes_trees(self) -> bool:
        """Whether its domains are the folders of the trees that it is run `on`."""
        return self._last("datamodule") == "DomainFolders"

    @property
    def metrics(self) -> list[str]:
        """The headline first."""
        metrics = self._last("metrics", ["accuracy"])
        for metric in metrics or [None]:
            check_name("A metric", metric, METRICS)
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
        """By their names in the table, such as "A→W", or "digits/source→target" among several trees."""
        tasks = self._all_tasks()
        # A file that changes the domains does not inherit its base's list of tasks.
        latest = next((it for it in reversed(self.layers) if it.keys() & {"tasks", "domains", "multi_source"}), {})
        if not (tasks and "tasks" in latest):
            return tasks
        return {task: tasks[task] for name in latest["tasks"] for task in self._named(name, tasks)}

    @property
    def classes(self) -> list[str]:
        """A benchmark's classes in their published order. For other data, those under `data.classes`, if any."""
        name, options = self._last("datamodule"), values(self._table("data"))
        if name not in BENCHMARKS:
            return options.get("classes") or []
        return BENCHMARKS[name](".", list(self._last("domains").values()), **options).benchmark.classes

    def _all_tasks(self) -> dict[str, Task]:
        declared, pooled = self._last("domains", {}), self._last("multi_source", False)
        if not self.takes_trees:
            return all_tasks(declared, pooled)
        found = self._last("trees", {})
        tasks: dict[str, Task] = {}
        for tree, folders in found.items():
            for domain in declared.values():
                check_name(f"A domain of {tree}", domain, folders)
            of_tree = all_tasks(declared or dict(zip(folders, folders, strict=True)), pooled, tree)
            tasks |= {f"{tree}/{name}" if len(found) > 1 else name: task for name, task in of_tree.items()}
        return tasks

    def _check(self) -> None:
        """Mistakes show now, not after a source model's hours of training. `Runner.check` finds the rest."""
        rows, datamodule = self._names("rows", "variants"), datamodule_class(self._last("datamodule", ""))
        for key in self._table("model"):
            check_name("A key of [model]", key, MODEL_KEYS)
        try:
            check_spelling(self._table("data"), datamodule)
        except TypeError as error:
            raise ValueError(f"In [data]: {error}") from error
        if not self.tasks and (self._last("trees") or not self.takes_trees):
            raise ValueError("Give at least one task.")
        self._check_domains(datamodule)
        self.metrics, self.classes  # noqa: B018
        for domain in ("", *self._names("sources")):
            with within(f"[sources.{domain}]" if domain else "[source]"):
                Stage.of({"method": "SourceModel"} | values(self._source([domain])), {})
        for row in rows:
            with within(f"the row {row!r}"):
                self._run(next(iter(self.tasks.values()), ANY_TASK), row, 0, "")
        noted = [it for table in (*self.layers, *self.studies.values()) for it in table.get("notes", [])]
        naming_rows = [*self.studies.values(), *(note for note in noted if isinstance(note, dict))]
        for row in (*(row for it in naming_rows for row in it.get("rows", [])), *(it.row for it in self.published)):
            check_name("A row of a study, a note or a published table", row, rows)

    def _check_domains(self, datamodule: Any) -> None:
        tasks = self._all_tasks()
        domains = dict.fromkeys(task.target for task in tasks.values())
        for domain in domains if self._last("datamodule") in BENCHMARKS else ():
            try:
                datamodule.benchmark.domain(domain)
            except ValueError as error:
                raise ValueError(f"{error}{nearest(domain, datamodule.benchmark.sizes)}") from None
        for domain in self._names("sources") if tasks else ():
            check_name("A domain under [sources]", domain, domains)
        for column in (column for it in self.published for column in it.figures if tasks and "→" in column):
            check_name("A published column", column, tasks)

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

    def _own(self, row: str) -> list[tuple[Layer, dict[str, Any]]]:
        return [(it, (it.get("rows", {}) | it.get("variants", {})).get(row, {})) for it in self.layers]

    def _likes(self, row: str) -> list[str]:
        """The row, the one that it is like, and so on."""
        like = merge(self._own(row)).get("like")
        return [row, *(self._likes(like.value) if like else [])]

    def _row(self, name: str, followers: tuple[str, ...] = ()) -> dict[str, Setting]:
        """A row's own settings override those of the row that it is `like`, or else each file's `adaptation`."""
        check_name("A method", name, self._names("rows", "variants"))
        if name in followers:
            raise ValueError(f"The row {name!r} is like itself. Remove one `like` from the circle.")
        settings = values(merge(own := self._own(name)))
        if "like" in settings:
            row = merge(own, self._row(settings["like"], (*followers, name)))
            return {key: setting for key, setting in row.items() if key != "like"}
        if settings.get("method") in UNADAPTED:
            return merge(own)
        return merge((layer, part) for layer, table in own for part in (layer.get("adaptation", {}), table))

    def _named(self, name: str, tasks: dict[str, Task]) -> list[str]:
        return named(name, tasks, self._last("domains", {}))

    def _run(self, task: Task, row: str, seed: int, precision: str) -> Run:
        shared, setting = values(self._table("data")) | _given(tree=task.tree), self._last("setting", "closed")
        check_name("setting", setting, get_args(ClassSetting))
        source_data = shared | {"domain": list(task.sources) if task.sources[1:] else task.sources[0]}
        target_data = shared | {"domain": task.target}
        options = values(self._row(row)) | ({} if setting == "closed" else {"setting": setting})
        # Other data may come with the classes of a partial or an open set.
        if setting != "closed" and (self._last("datamodule") in BENCHMARKS or self._last("shared_classes")):
            if len(classes := self.classes[: max(self._last("shared_classes", 0), 0)]) < 2:
                raise ValueError(
                    f"A {setting} set needs `shared_classes`: how many of the first classes both domains have, of a "
                    "benchmark's or of `data.classes`."
                )
            (source_data if setting == "open" else target_data)["classes"] = classes
        source = Stage.of({"method": "SourceModel"} | values(self._source(task.sources)), source_data)
        target = Stage.of(options, target_data)
        if (target.epochs or target.steps) and target.method in UNADAPTED:  # SourceModel would train on labels
            raise ValueError(f"The row {row!r} needs `epochs` or `steps` if it adapts, and neither if it does not.")
        for stage in (source, target) if self._last("flip") is not None else ():
            stage.options["views"] = {"flip": self._last("flip")} | stage.options.get("views", {})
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
        tasks = self.tasks.values() or [ANY_TASK]
        return all(self._run(task, row, 0, "") == other._run(task, row, 0, "") for task in tasks)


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
