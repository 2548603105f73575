"""`predictions.csv`, whose names are safe in a spreadsheet and exact when read back."""

import csv
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from sfda_lightning.data.batch import UNKNOWN
from sfda_lightning.functional.metrics import OpenSet, decide
from sfda_lightning.spreadsheets import from_cell, write_csv

COLUMNS = ("path", "class", "confidence")


class Prediction(NamedTuple):
    """One row of the file. `name` is the predicted class."""

    path: str
    name: str
    confidence: float


def write_predictions(
    path: str | os.PathLike[str],
    paths: Sequence[str | os.PathLike[str]],
    logits: Tensor,
    classes: Sequence[str],
    open_set: OpenSet = False,
    before: Tensor | None = None,
    taught: Mapping[str, str] | None = None,
) -> None:
    """Write `path,class,confidence` for every image, atomically. The confidence is the highest class probability.

    With `before`, the source model's logits, a fourth column has its class. An image in `taught` gets the class that
    it has there, and where the model says otherwise, the model's probability of that class.
    A name that a spreadsheet would run gets a leading apostrophe, and a byte that is not UTF-8 is written as `\\udcXX`.
    """
    header = [*COLUMNS, *["before"] * (before is not None)]
    write_csv(path, [header, *prediction_rows(paths, logits, classes, open_set, before, taught)])


def prediction_rows(
    paths: Sequence[str | os.PathLike[str]],
    logits: Tensor,
    classes: Sequence[str],
    open_set: OpenSet = False,
    before: Tensor | None = None,
    taught: Mapping[str, str] | None = None,
) -> list[tuple[str, ...]]:
    """The rows that `write_predictions` writes below its header."""
    if logits.shape != (len(paths), len(classes)):
        raise ValueError(
            f"{len(paths)} paths and {len(classes)} classes need logits of that shape, not {tuple(logits.shape)}."
        )
    logits = logits.detach().float().cpu()
    confidences = logits.softmax(1).amax(1)
    if broken := confidences.isnan().nonzero().flatten().tolist():
        raise ValueError(
            f"The logits of {len(broken)} image(s), such as {paths[broken[0]]!r}, are not finite. Check the weights."
        )
    names, decided = [*classes, UNKNOWN], decide(logits, open_set)
    for row, image in enumerate(paths):
        if taught and (name := taught.get(os.fspath(image))) is not None:
            decided[row] = at = names.index(name)
            confidences[row] = logits[row].softmax(0)[at] if at < len(classes) else confidences[row]
    columns: list[Iterable[str]] = [
        (os.fspath(it) for it in paths),
        (names[at] for at in decided.tolist()),
        (f"{confidence:.6f}" for confidence in confidences.tolist()),
    ]
    if before is not None:
        columns.append(names[at] for at in decide(before.float(), open_set).tolist())
    return list(zip(*columns, strict=True))


def read_predictions(path: str | os.PathLike[str]) -> list[Prediction]:
    """The rows of a file from `write_predictions`, with the exact names that it was given."""
    rows = read_columns(path, COLUMNS)
    return [Prediction(image, name, float(confidence)) for image, name, confidence in rows]


def read_columns(path: str | os.PathLike[str], names: Sequence[str]) -> list[list[str]]:
    """Each row's cells in the columns `names`, from a file that this library wrote."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        if not set(names) <= set(rows.fieldnames or ()):
            raise ValueError(f"{path} needs the comma-separated columns {', '.join(names[:-1])} and {names[-1]}.")
        return [[from_cell(row[name]) for name in names] for row in rows]
