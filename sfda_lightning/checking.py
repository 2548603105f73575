"""The verdict on a finished run by new labels, from its files alone."""

from contextlib import suppress
from pathlib import Path

import torch

from sfda_lightning.data import Label, given, read_labels
from sfda_lightning.data.batch import UNKNOWN, UNLABELLED
from sfda_lightning.data.table import Columns, read_rows
from sfda_lightning.models import model_file
from sfda_lightning.reporting.comparison import among
from sfda_lightning.reporting.predictions import read_columns
from sfda_lightning.reporting.verdict import Verdict, judged, lopsided
from sfda_lightning.rounds import Labels, all_rounds, that_teach
from sfda_lightning.workshop import LABELS_USED, MODEL, PREDICTIONS, TO_LABEL


def check(out: str | Path, labels: Labels) -> Verdict:
    """Whether the run in the folder `out` made the model better. It trains nothing, reads no image and writes nothing.

    Args:
        out: The folder that `adapt` wrote.
        labels: As for `adapt`, but a label that states no use checks. They should be of images drawn at random.
    """
    out = Path(out).expanduser()
    if not (out / PREDICTIONS).is_file():
        raise FileNotFoundError(f"{out} has no {PREDICTIONS}. Give the folder that `adapt` wrote.")
    answers = {path: pair for path, *pair in read_columns(out / PREDICTIONS, ["path", "before", "class"])}
    classes = model_file.Description.from_json(model_file.read(out / MODEL)[0]).classes
    rows = read_columns(out / LABELS_USED, ["path", "class", "use"]) if (out / LABELS_USED).exists() else []
    used = {path: Label(name, "teach" if use == "teach" else "check") for path, name, use in rows}
    paths, known = [*(answers | used)], [*dict.fromkeys([*classes, UNKNOWN])]

    def read(some: given.Labels) -> dict[str, Label]:
        if isinstance(some, str | Path) and Path(some).expanduser().resolve() == (out / PREDICTIONS).resolve():
            raise ValueError(f"{some} holds the model's own answers, which cannot check it. Fill in {TO_LABEL}.")
        return read_labels(some, paths, known, use="check")

    found = used | all_rounds(labels, read)
    taught = among(answers, that_teach(used))
    checks = among(answers, found) & ~taught
    if not (checks | taught).all():  # or else it does not matter how the images were chosen
        checks &= ~among(answers, that_teach(found))
        hard = among(answers, _asked_to_teach(out / TO_LABEL))
        if lopsided(hard[~taught].long(), checks[~taught]):
            checks &= ~hard  # these are the file's rows, without their column `use`
    if not checks.any():
        raise ValueError(
            "None of these labels can check the run. Fill in the rows whose use is 'check': those that teach were "
            "chosen for being hard, and are no fair sample."
        )
    numbers = {name: at for at, name in enumerate(known)}
    before, after = torch.tensor([[numbers[name] for name in pair] for pair in answers.values()]).T
    truth = torch.tensor([numbers[found[path].name] if path in found else UNLABELLED for path in answers])
    return judged(before, after, truth.where(checks, UNLABELLED), taught, checks)


def _asked_to_teach(file: Path) -> set[str]:
    with suppress(OSError, ValueError):  # it is the user's to move or change
        return {row.path for row in read_rows(file, Columns()) if row.use == "teach"}
    return set()
