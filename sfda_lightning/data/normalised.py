"""Undoing a Dataset's normalisation, where it is certain to be the model's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sfda_lightning.data.items import is_plain
from sfda_lightning.data.transforms import normalisers, parts_of
from sfda_lightning.models.preprocessing import Preprocessing

OVERSHOOT = 0.25  # how far a bicubic resize of floats may leave 0..1
SAMPLES = 8  # images that must turn back into 8-bit ones


class Floats:
    """What the float images of a Dataset show of how they were normalised."""

    def __init__(self) -> None:
        self.low, self.high = torch.full((3,), torch.inf), torch.full((3,), -torch.inf)
        self.samples: dict[int, Tensor] = {}  # the first items that leave 0..1

    def add(self, index: int, pixels: Tensor) -> None:
        colours = pixels[..., :3].flatten(0, 1)
        self.low, self.high = self.low.minimum(colours.amin(0)), self.high.maximum(colours.amax(0))
        if len(self.samples) < SAMPLES and not is_plain(pixels):
            self.samples[index] = colours[:: max(len(colours) // 1000, 1)].clone()

    def check(self, dataset: Any, model: Preprocessing) -> None:
        """Raise unless `undone` gives back the images."""
        low, high = undone(self.low, model), undone(self.high, model)
        declared = normalisers(dataset)
        parts_agree = len({bool(normalisers(part)) for part in parts_of(dataset)}) == 1
        levels = torch.cat([undone(sample, model).flatten() * 255 for sample in self.samples.values()])
        signs = (
            declared and all(_agrees(step, model) for step in declared.values()),
            (levels - levels.round()).abs().max() < 0.01,
            low.abs().max() < 0.01 and (high - 1).abs().max() < 0.01,  # black and white fix the mean and the std
        )
        if parts_agree and any(signs) and low.min() >= -OVERSHOOT and high.max() <= 1 + OVERSHOOT:
            return
        if declared:
            advice = "remove " + " and ".join(f"Normalize({it.mean}, {it.std}), {at}" for at, it in declared.items())
        elif self.low.min() >= 0 and self.high.max() > 16:
            advice = "divide by 255, or return uint8"
        else:
            advice = "remove Normalize from the transform, or give an image processor do_normalize=False"
        raise ValueError(
            f"Item {min(self.samples)} of the dataset has floats outside 0..1: the dataset's run from "
            f"{self.low.min():.3g} to {self.high.max():.3g}. The model normalises its own input, with "
            f"mean={model.mean} and std={model.std}, so {advice}. If the network expects another mean and std, give "
            "them to Classifier.wrap."
        )


def undone(pixels: Tensor, model: Preprocessing) -> Tensor:
    """Normalised pixels, with the channels last, back in 0..1."""
    return pixels[..., :3] * torch.tensor(model.std) + torch.tensor(model.mean)


def _agrees(step: Any, model: Preprocessing) -> bool:
    pairs = ((step.mean, model.mean), (step.std, model.std))
    return all(np.size(theirs) in (1, 3) and np.allclose(np.ravel(theirs), ours, atol=1e-3) for theirs, ours in pairs)
