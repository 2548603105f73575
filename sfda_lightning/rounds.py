"""Rounds of labelling: the labels of several files add up, and a new result never costs an old label."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from sfda_lightning.data import DomainDataModule, Label, given, read_labels
from sfda_lightning.spreadsheets import write_csv
from sfda_lightning.workshop import LABELS_USED, TO_LABEL

Labels = given.Labels | Sequence[given.Labels]
Read = Callable[[given.Labels], dict[str, Label]]
HEADER = ("path", "class", "use")
log = logging.getLogger(__name__)


def reader(data: DomainDataModule, classes: Sequence[str], open_set: bool) -> Read:
    return lambda labels: read_labels(labels, data, classes, open_set)


def all_rounds(labels: Labels, read: Read) -> dict[str, Label]:
    """A later label replaces an earlier one. The answers to a result bring the labels that made that result."""
    found: dict[str, Label] = {}
    rounds: Any = labels if isinstance(labels, list | tuple) else [labels]
    for each in rounds:
        new = read(each)
        if isinstance(each, str | os.PathLike):
            found = _earlier(Path(each).expanduser(), new, read) | found
        found |= new
    return found


def _earlier(file: Path, new: Mapping[str, Label], read: Read) -> dict[str, Label]:
    """The labels of the result that `file` is in, if it is the to_label.csv or a copy that is saved beside it."""
    if not (used := file.with_name(LABELS_USED)).is_file():
        return {}
    if file.name.startswith(Path(TO_LABEL).stem):
        return read(used)
    with suppress(ValueError):  # that result may be of other images
        # A file that labels the same images again is the earlier one, mended.
        return earlier if new.keys().isdisjoint(earlier := read(used)) else {}
    return {}


def that_teach(labels: Mapping[str, Label]) -> dict[str, str]:
    """The class of each image whose label teaches."""
    return {path: label.name for path, label in labels.items() if label.use == "teach"}


def rows_of(labels: Mapping[str, Label]) -> list[tuple[str, str, str]]:
    return [(path, *label) for path, label in labels.items()]


def write_labels(file: Path, rows: Sequence[tuple[str, str, str]]) -> None:
    write_csv(file, [HEADER, *rows])


def spare_labels(out: Path, used: Mapping[str, Label], read: Read) -> None:
    """Copy any file in `out` that a new result replaces, if it has labels that the new result does not."""
    for file in filter(Path.is_file, (out / TO_LABEL, out / LABELS_USED)):
        with suppress(ValueError, OSError):  # its labels may be of other images
            if read(file).items() <= used.items():
                continue
        copies = (file.with_stem(f"{file.stem}.earlier-{number}") for number in count(1))
        copy = next(it for it in copies if not it.exists() or it.read_bytes() == file.read_bytes())
        log.warning("%s has labels that this run did not use. They are kept in %s.", file, shutil.copyfile(file, copy))
