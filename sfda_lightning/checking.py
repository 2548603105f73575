"""The verdict on a finished run by new labels, from its files alone."""

from pathlib import Path

import torch

from sfda_lightning.data import Label, read_labels
from sfda_lightning.data.batch import UNKNOWN
from sfda_lightning.models import model_file
from sfda_lightning.reporting.predictions import read_columns
from sfda_lightning.reporting.verdict import Verdict, by_labels
from sfda_lightning.rounds import Labels, all_rounds
from sfda_lightning.workshop import LABELS_USED, MODEL, PREDICTIONS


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
    found = used | all_rounds(labels, lambda each: read_labels(each, paths, known, use="check"))

    fair = answers.keys() - {path for path, label in used.items() if label.use == "teach"}
    complete = fair <= found.keys()  # then it does not matter how the images were chosen
    checks = {path: it.name for path, it in found.items() if path in fair and (complete or it.use == "check")}
    if not checks:
        raise ValueError(
            "None of these labels can check the run. Fill in the rows whose use is 'check': those that teach were "
            "chosen for being hard, and are no fair sample."
        )
    right = torch.tensor([[answer == name for answer in answers[path]] for path, name in checks.items()])
    return by_labels(right[:, 0], right[:, 1], sum(before != after for before, after in answers.values()) / len(answers))
