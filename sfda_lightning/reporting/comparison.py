"""Two models' answers about the same images."""

import io
from collections.abc import Container, Iterable, Mapping, Sequence

import torch
from PIL import Image
from torch import Tensor

from sfda_lightning.data.batch import UNKNOWN, UNLABELLED
from sfda_lightning.data.cache import LabelledImages
from sfda_lightning.data.given import Label
from sfda_lightning.functional.metrics import OpenSet, decide
from sfda_lightning.outputs import Outputs
from sfda_lightning.reporting.blocks import Card, readable

THUMBNAIL = 160


class Answers:
    """One model's outputs on the CPU, in the images' order, with each image's class and highest probability."""

    def __init__(self, outputs: Outputs, when: str, count: int, classes: int, open_set: OpenSet) -> None:
        outputs = outputs.cpu()
        indices, order = outputs.indices.sort()
        if not torch.equal(indices, torch.arange(count)) or outputs.logits.shape != (count, classes):
            raise ValueError(
                f"`{when}` must have {classes} logits for each of the {count} images once, but its logits have the "
                f"shape {tuple(outputs.logits.shape)}. Use `Outputs.join(trainer.predict(method, data))`."
            )
        self.outputs = outputs if torch.equal(indices, outputs.indices) else outputs.rows(order)
        self.confidences = self.outputs.probabilities.amax(1)
        if self.confidences.isnan().any() or not outputs.features.isfinite().all():
            raise ValueError(f"`{when}` holds outputs that are not finite. Check that model's weights.")
        self.predictions = decide(self.outputs.logits, open_set)
        self.counts = torch.bincount(self.predictions, minlength=classes + bool(open_set))


class Comparison:
    """The images, their labels where they have any, and the answers `before` and `after` adaptation.

    A label in `given` replaces the data's own. Images that were `taught` do not count as `labelled`.
    """

    def __init__(
        self,
        images: LabelledImages,
        paths: Sequence[str],
        classes: Sequence[str],
        open_set: OpenSet,
        before: Outputs,
        after: Outputs,
        given: Mapping[str, Label] | None = None,
    ) -> None:
        self.images, self.paths, self.open_set = images, paths, open_set
        self.classes = [readable(name) for name in classes]
        self.names = self.classes + [UNKNOWN] * bool(open_set)
        self.before = Answers(before, "before", len(images), len(classes), open_set)
        self.after = Answers(after, "after", len(images), len(classes), open_set)
        self.changed = self.before.predictions != self.after.predictions
        self.labels, (self.given, self.taught) = images.labels, torch.zeros(2, len(images), dtype=torch.bool)
        numbers = {UNKNOWN: len(classes)} | {name: at for at, name in enumerate(classes)}
        for at, label in enumerate(map(given.get, paths) if given else ()):
            if label:
                self.labels[at], self.given[at], self.taught[at] = numbers[label.name], True, label.use == "teach"
        self.labelled = (self.labels != UNLABELLED) & ~self.taught
        self.shown = torch.ones_like(self.taught)  # whether the page may show an image's predictions

    def __len__(self) -> int:
        return len(self.images)

    def card(self, at: int, side: int = THUMBNAIL) -> Card:
        image = Image.fromarray(self.images[[at]].images[0].permute(1, 2, 0).numpy())
        image.thumbnail((side, side))
        return Card(
            position=at,
            path=readable(self.paths[at]),
            before=self.names[self.before.predictions[at]],
            before_confidence=float(self.before.confidences[at]),
            after=self.names[self.after.predictions[at]],
            after_confidence=float(self.after.confidences[at]),
            label=self.names[self.labels[at]] if self.labels[at] != UNLABELLED else None,
            jpeg=as_jpeg(image),
        )


def as_jpeg(image: Image.Image) -> bytes:
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85, optimize=True)
    return jpeg.getvalue()


def among(paths: Iterable[str], some: Container[str]) -> Tensor:
    """For each of `paths`, whether it is one of `some`."""
    return torch.tensor([path in some for path in paths])


def sample(chosen: Tensor, count: int) -> Tensor:
    """Up to `count` random positions where `chosen` is true. They are the same in every call."""
    positions = chosen.nonzero().flatten()
    return positions[torch.randperm(len(positions), generator=torch.Generator().manual_seed(0))[:count]]


def highest(values: Tensor, count: int | None = None) -> Tensor:
    """The positions of the `count` highest values, highest first. Ties keep their order."""
    return values.argsort(descending=True, stable=True)[:count]
