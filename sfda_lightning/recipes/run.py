"""One cell of a table, described as plain data, and the method that it names."""

import hashlib
import inspect
import json
import pkgutil
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, NamedTuple, Self

from sfda_lightning import methods
from sfda_lightning.methods import Method
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.options import check_choice

BUILT_IN = [name for name in methods.__all__ if name not in ("Method", "ClassifierModule")]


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
        data = data | {name: options.pop(name) for name in ("batch_size", "holdout") if name in options}
        for length in (epochs, steps):
            if length is not None and (type(length) is not int or length < 1):
                raise ValueError(f"A length is a whole number of epochs or steps, 1 or more, not {length!r}.")
        arguments = defaults(method)
        for name in options:
            check_choice(f"An argument of {method}", name, arguments)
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

    @property
    def key(self) -> str:
        """Names the run's record. It changes with any setting, and with the code of a user's method."""
        code = own_code(self.target.method)
        return digest(asdict(self) | ({"code": code} if code else {}))

    @property
    def source_key(self) -> str:
        """Names the source model, which runs that differ only in their target share."""
        return digest(asdict(self) | {"target": None})


def digest(settings: Any) -> str:
    """A short name for plain data."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def method_class(name: str) -> type[ClassifierModule]:
    """A built-in module by its name, or a user's method as "module:Class"."""
    if ":" not in str(name):
        check_choice("method", name, [*BUILT_IN, "your_module:YourMethod"])
        return getattr(methods, name)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import {name!r}: {error}. Is its module installed, or on PYTHONPATH?") from error
    if not (isinstance(found, type) and issubclass(found, Method)):  # any other module could train on target labels
        raise ValueError(f"{name!r} is not a subclass of sfda_lightning.Method.")
    return found


@cache
def defaults(name: str) -> dict[str, Any]:
    """The arguments that a recipe may set, with their defaults. They include those of the method's bases."""
    arguments = [it for cls in reversed(_lineage(name)) for it in inspect.signature(cls).parameters.values()]
    return {it.name: it.default for it in arguments if it.kind != it.VAR_KEYWORD and it.name not in ("model", "seed")}


@cache  # an edit during a run must not change the run's key
def own_code(name: str) -> list[str]:
    """The text of the user's files that define the method and its bases."""
    modules = {cls.__module__ for cls in _lineage(name) if cls.__module__.split(".")[0] != "sfda_lightning"}
    return [inspect.getsource(pkgutil.resolve_name(f"{module}:")) for module in sorted(modules)]


def _lineage(name: str) -> list[type]:
    return [cls for cls in method_class(name).__mro__ if issubclass(cls, ClassifierModule)]
