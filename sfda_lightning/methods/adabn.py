"""AdaBN: Li et al., 2016."""

from pathlib import Path
from typing import Any

from torch import Tensor

from sfda_lightning.callbacks import FrozenBody, MeanStatistics
from sfda_lightning.internals import layers_with_statistics
from sfda_lightning.methods.base import Method
from sfda_lightning.models import Classifier
from sfda_lightning.outputs import Step


class AdaBN(Method):
    """Replaces BatchNorm's statistics by the target's. No weight changes, unless given labels teach the head.

    Args:
        model: The source model. It needs BatchNorm.
        options: See `Method`. There is never any weight decay.
    """

    default_epochs = 1
    student_views = ("test",)

    def __init__(self, model: Classifier | str | Path, **options: Any) -> None:
        super().__init__(model, **options)
        if not layers_with_statistics(self.model):
            raise ValueError(
                "AdaBN replaces BatchNorm's running statistics, and this model has none. "
                "Use a method that trains weights, such as Tent or SHOT."
            )
        # An optimiser and DDP need a weight with a gradient. The head's is zero, so it stays where it is.
        self.model.head.requires_grad_(True)
        self.weight_decay = 0.0
        self.body, self.statistics = FrozenBody(), MeanStatistics()

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"zero": (0 * step.student["test"].logits).sum()}
