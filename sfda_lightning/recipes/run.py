"""One cell of a table, described as plain data, and the method that it names."""

import hashlib
import inspect
import json
import pkgutil
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from typing import Any, NamedTuple, Self

from lightning import LightningDataModule

from sfda_lightning import data, methods
from sfda_lightning.data.benchmarks.base import BenchmarkDataModule
from sfda_lightning.methods import Method, released
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.recipes.checks import check_name, check_value, imported
from sfda_lightning.recipes.names_alone import NamesAlone
from sfda_lightning.recipes.trees import DomainFolders
from sfda_lightning.views import Views

BUILT_IN = {name: getattr(methods, name) for name in methods.__all__ if name not in ("Method", "ClassifierModule")}
BUILT_IN["NamesAlone"] = NamesAlone
BENCHMARKS = {name: it for name, it in vars(data).items() if BenchmarkDataModule in getattr(it, "__bases__", ())}
DATAMODULES = BENCHMARKS | {"DomainFolders": DomainFolders}


class Cell(NamedTuple):
    """Where a run stands in a table."""

    task: str
    row: str
    seed: int

    def __str__(self) -> str:
        return f"{self.row} {self.task} seed {self.seed}"


@dataclass(frozen=True)
class Stage:
    """One fit: a module and its arguments, its DataModule's arguments, and a length. Without one it only tests."""

    method: str
    data: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    steps: int | None = None

    @classmethod
    def of(cls, settings: dict[str, Any], data: dict[str, Any]) -> Self:
        """Sort a recipe's flat table of settings into the fields, and refuse any that the method does not take."""
        options = dict(settings)
        method, epochs, steps = (options.pop(name, None) for name in ("method", "epochs", "steps"))
        if not isinstance(method, str):
            raise ValueError(f"A row needs `method` or `like`, but has only {', '.join(settings) or 'a name'}.")
        data = data | {name: options.pop(name) for name in ("batch_size", "holdout") if name in options}
        for length in (epochs, steps):
            if length is not None and (type(length) is not int or length < 1):
                raise ValueError(f"A length is a whole number of epochs or steps, 1 or more, not {length!r}.")
        if type(size := data.get("batch_size", 2)) is not int or size == 1:
            raise ValueError(f"batch_size is a whole number of images, 2 or more, not {size!r}.")
        arguments = _parameters(method)
        for name, value in options.items():
            if name not in arguments:
                check_name(f"An argument of {method}", name, [*arguments, "epochs", "steps", "batch_size", "like"])
            check_value(name, value, arguments[name].annotation)
        if not isinstance(views := options.get("views", {}), dict):
            raise ValueError(f"views is a table, as in `views.flip = true`, not {views!r}.")
        for name in views:
            check_name("A key of `views`", name, [it.name for it in fields(Views)])
        return cls(method, data, options, epochs, steps)


@dataclass(frozen=True)
class Run:
    """Train a source model, adapt it and test the last step. `model` holds `Classifier.from_timm`'s arguments."""

    datamodule: str
    model: dict[str, Any]
    source: Stage
    target: Stage
    seed: int
    precision: str

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        """The run that a record's `settings` describe."""
        stages: dict[str, Any] = {side: Stage(**settings[side]) for side in ("source", "target")}
        return cls(**settings | stages)

    @property
    def tree(self) -> str | None:
        """The name of its tree of folders, if it has one."""
        return self.source.data["tree"] if self.datamodule == "DomainFolders" else None

    @property
    def key(self) -> str:
        """Names the run's record. It changes with any setting, and with the code of a user's method or DataModule."""
        code = own_code(self.target.method)
        options = released.as_recorded(method_class(self.target.method), self.target.options)
        target = asdict(self.target) | {"options": options}
        return digest(self._described() | {"target": target} | ({"code": code} if code else {}))

    @property
    def source_key(self) -> str:
        """Names the source model, which runs that differ only in their target share."""
        return digest(self._described() | {"target": None})

    def _described(self) -> dict[str, Any]:
        return asdict(self) | ({} if self.datamodule in DATAMODULES else {"data_code": _class_code(self.datamodule)})


def digest(settings: Any) -> str:
    """A short name for plain data."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def method_class(name: str) -> type[ClassifierModule]:
    """A built-in module by its name, or a user's method as "module:Class"."""
    if ":" in name:
        return imported(name, Method, "sfda_lightning.Method")  # any other module could train on target labels
    check_name("method", name, [*BUILT_IN, "your_module:YourMethod"])
    return BUILT_IN[name]


def datamodule_class(name: str) -> Any:
    """A benchmark's DataModule or `DomainFolders` by its name, or a user's as "module:Class"."""
    if ":" in name:
        return imported(name, LightningDataModule, "LightningDataModule")
    check_name("datamodule", name, [*DATAMODULES, "your_module:YourDataModule"])
    return DATAMODULES[name]


def defaults(name: str) -> dict[str, Any]:
    """The arguments that a recipe may set, with their defaults. They include those of the method's bases."""
    return {argument: it.default for argument, it in _parameters(name).items()}


@cache  # an edit during a run must not change the run's key
def own_code(name: str) -> list[str]:
    """The text of the user's files that define the method and its bases."""
    modules = {cls.__module__ for cls in _lineage(name) if cls.__module__.split(".")[0] != "sfda_lightning"}
    return [inspect.getsource(pkgutil.resolve_name(f"{module}:")) for module in sorted(modules)]


@cache
def _class_code(name: str) -> str:
    """Only the class: an edit to a method in the same file must not cost the source models."""
    return inspect.getsource(datamodule_class(name))


@cache
def _parameters(name: str) -> dict[str, inspect.Parameter]:
    arguments = [it for cls in reversed(_lineage(name)) for it in inspect.signature(cls).parameters.values()]
    return {it.name: it for it in arguments if it.kind != it.VAR_KEYWORD and it.name not in ("model", "seed")}


def _lineage(name: str) -> list[type]:
    return [cls for cls in method_class(name).__mro__ if issubclass(cls, ClassifierModule)]
