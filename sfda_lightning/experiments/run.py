"""One cell of a table, described as plain data, and the defaults that complete it."""

import hashlib
import inspect
import json
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, NamedTuple

import sfda_lightning
from sfda_lightning.methods.module import ClassifierModule


class Cell(NamedTuple):
    """Where a run stands in a table."""

    task: str
    row: str
    seed: int

    def __str__(self) -> str:
        return f"{self.row} {self.task} seed {self.seed}"


@dataclass(frozen=True)
class Stage:
    """One fit: a module's class name and arguments, its DataModule's arguments, and a length. No length is no fit."""

    method: str
    data: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    steps: int | None = None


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
        """Names the run's record, so that a run with any other setting is never mistaken for it."""
        return digest(asdict(self))

    @property
    def source_key(self) -> str:
        """Names the source model, which every run with the same one shares."""
        return digest(asdict(self) | {"target": None})


@cache
def defaults(method: str) -> dict[str, Any]:
    """The arguments that a stage may set, up the chain of `**options`, with their defaults."""
    classes = [cls for cls in getattr(sfda_lightning, method).__mro__ if issubclass(cls, ClassifierModule)]
    found = {name: it.default for cls in reversed(classes) for name, it in inspect.signature(cls).parameters.items()}
    return {name: default for name, default in found.items() if name not in ("model", "options", "seed")}


def digest(settings: Any) -> str:
    """A short name for plain data."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
