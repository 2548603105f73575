"""One cell of a table, described as plain data."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from sfda_lightning.options import check_choice
from sfda_lightning.recipes.methods import defaults, own_code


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
