"""One cell of a table, described as plain data."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from sfda_lightning.experiments.methods import own_code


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
        """Names the run's record, so that none with another setting, or other code of the user's, passes for it."""
        code = own_code(self.target.method)
        return digest(asdict(self) | ({"code": code} if code else {}))

    @property
    def source_key(self) -> str:
        """Names the source model, which every run with the same one shares."""
        return digest(asdict(self) | {"target": None})


def digest(settings: Any) -> str:
    """A short name for plain data."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
