"""SHOT: Liang, Hu and Feng, "Do We Really Need to Access the Source Data?", ICML 2020."""

from pathlib import Path
from typing import Any

from torch import Tensor

from sfda_lightning.callbacks import CentroidLabels, FixedStatistics, TargetStatistics
from sfda_lightning.functional.losses import diversity, entropy, masked_cross_entropy, masked_mean
from sfda_lightning.methods.base import Method
from sfda_lightning.models import Classifier
from sfda_lightning.outputs import Outputs, Step


def information_maximisation(method: Method, weak: Outputs) -> dict[str, Tensor]:
    """IM: each prediction is confident, and together they cover the classes."""
    terms = {"entropy": masked_mean(entropy(weak.logits), method.census.known[weak.indices])}
    if method.spreads:
        terms["diversity"] = diversity(weak.logits, method.census.expected)
    return terms


class SHOT(Method):
    """Information maximisation, plus cross-entropy on the labels of the nearest class centroids.

    Args:
        model: The source model.
        label_weight: The weight of the cross-entropy. None is 0.3, or 1 with a guide. 0 is SHOT-IM.
        warmup_epochs: Epochs at the start without the cross-entropy.
        refresh_every: Steps between relabellings. None is each epoch.
        target_statistics: Whether BatchNorm takes the target's statistics before the first labels, as in `EBPR`.
        options: See `Method`.
    """

    def __init__(
        self,
        model: Classifier | str | Path,
        *,
        label_weight: float | None = None,
        warmup_epochs: int = 0,
        refresh_every: int | None = None,
        target_statistics: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.label_weight, self.warmup_epochs = label_weight, warmup_epochs
        self.statistics = TargetStatistics() if target_statistics else FixedStatistics()
        if label_weight != 0:
            self.labels = CentroidLabels(refresh_every)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"label_weight": 1.0 if self.guided else 0.3}

    def loss(self, step: Step) -> dict[str, Tensor]:
        weak = step.student["weak"]
        terms = information_maximisation(self, weak)
        if self.label_weight and self.current_epoch >= self.warmup_epochs:
            labels, usable = self.labels.of(weak), self.labels.usable[step.indices]
            terms["pseudo_label"] = self.label_weight * masked_cross_entropy(weak.logits, labels, usable)
        return terms
