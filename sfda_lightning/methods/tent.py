"""Tent: Wang et al., ICLR 2021. It runs over epochs here, and not online."""

from pathlib import Path
from typing import Any

from torch import Tensor

from sfda_lightning.callbacks import FixedStatistics, FrozenBody
from sfda_lightning.callbacks.body import normalisation_weights
from sfda_lightning.functional.losses import entropy, masked_mean
from sfda_lightning.methods.base import Method
from sfda_lightning.models import Classifier
from sfda_lightning.outputs import Step


class Tent(Method):
    """Lowers the predictions' entropy, and trains only the normalisation layers' scales and shifts.

    Args:
        model: The source model. It needs BatchNorm, LayerNorm, GroupNorm or the like.
        options: See `Method`.
    """

    student_views = ("test",)

    def __init__(self, model: Classifier | str | Path, **options: Any) -> None:
        super().__init__(model, **options)
        if not any(weight.requires_grad for weight in normalisation_weights(self.model)):
            raise ValueError(
                "Tent trains the scales and shifts of normalisation layers, and this model has none that can train. "
                "Use a method that trains all the weights, such as SHOT."
            )
        self.body, self.statistics = FrozenBody(train_normalisation=True), FixedStatistics()

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"entropy": masked_mean(entropy(step.student["test"].logits), self.census.known[step.indices])}
