"""The images that are worth a label: the rows of `to_label.csv`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from sfda_lightning.callbacks import Guide
from sfda_lightning.data.cache import LabelledImages
from sfda_lightning.data.given import Label, Use
from sfda_lightning.functional.teaching import most_useful
from sfda_lightning.reporting.blocks import readable
from sfda_lightning.reporting.comparison import Comparison, among, as_jpeg
from sfda_lightning.rounds import that_teach
from sfda_lightning.spreadsheets import to_cell

EACH = 30  # questions that teach, and again that check
GUESSES, SIDE = 3, 256


class Question(NamedTuple):
    """One image to label. One that checks has no `guesses`, which would sway the answer."""

    exact_path: str
    use: Use
    guesses: list[int]
    jpeg: bytes

    @property
    def path(self) -> str:
        return readable(self.exact_path)

    @property
    def cell(self) -> str:
        return to_cell(self.exact_path)


def questions(
    both: Comparison, training: tuple[LabelledImages, list[str]], guide: Guide | None, given: dict[str, Label]
) -> list[Question]:
    """Those that teach, the most useful first, and then a random sample that checks. None has a label already."""
    images, paths = training
    same = paths == list(both.paths)
    # The sample is drawn first. What is left after the hard images have been taken would flatter the model.
    unlabelled = ~among(both.paths, given)
    order = torch.randperm(len(both), generator=torch.Generator().manual_seed(len(given)))
    checks = order[unlabelled[order]][: min(EACH, max(0, int(unlabelled.sum()) - EACH * same))].tolist()

    free = ~among(paths, {*given, *(both.paths[at] for at in checks)})
    taught = among(paths, that_teach(given))
    before, after = both.before.outputs, both.after.outputs
    if guide is not None:
        rows = most_useful(guide.features.cpu(), guide.doubt.cpu(), free, taught, EACH)
    elif same:
        doubt = 1 - (before.probabilities * after.probabilities).sum(1)
        rows = most_useful(F.normalize(after.features.float()), doubt, free, taught, EACH)
    else:  # nothing is known of the training images
        order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))
        rows = order[free[order]][:EACH]

    def guesses(at: int) -> list[int]:
        return after.logits[at].argsort(descending=True)[:GUESSES].tolist() if same else []

    teaching = zip(rows.tolist(), images.pictures(rows.tolist(), SIDE), strict=True)
    checking = zip(checks, both.images.pictures(checks, SIDE), strict=True)
    return [
        *(Question(paths[at], "teach", guesses(at), as_jpeg(picture)) for at, picture in teaching),
        *(Question(both.paths[at], "check", [], as_jpeg(picture)) for at, picture in checking),
    ]
