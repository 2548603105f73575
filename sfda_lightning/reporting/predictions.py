"""`predictions.csv`, whose names are safe in a spreadsheet and exact when read back."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from sfda_lightning.fit.evaluation import UNKNOWN
from sfda_lightning.functional.metrics import OpenSet, decide
from sfda_lightning.spreadsheets import from_cell, write_csv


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
) -> None:
    """Write `path,class,confidence` for every image, atomically. The confidence is the highest class probability.

    A name that a spreadsheet would run gets a leading apostrophe, and a byte that is not UTF-8 is written as `\\udcXX`.
    """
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
    names = [*classes, UNKNOWN]
    answers = zip(paths, decide(logits, open_set).tolist(), confidences.tolist(), strict=True)
    rows = [(os.fspath(image), names[at], f"{confidence:.6f}") for image, at, confidence in answers]
    write_csv(path, [("path", "class", "confidence"), *rows])


def read_predictions(path: str | os.PathLike[str]) -> list[Prediction]:
    """The rows of a file from `write_predictions`, with the exact names that it was given."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        if not {"path", "class", "confidence"} <= set(rows.fieldnames or ()):
            raise ValueError(f"{path} needs the comma-separated columns path, class and confidence.")
        return [Prediction(from_cell(row["path"]), from_cell(row["class"]), float(row["confidence"])) for row in rows]
