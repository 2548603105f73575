"""Training on the labels that the source model, the class names and a guide agree on."""

import math
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.callbacks import FixedStatistics, FrozenLayers, Guide, SoftLabels
from sfda_lightning.data import Batch
from sfda_lightning.functional.losses import even_guess, masked_mean
from sfda_lightning.internals import batch_norms
from sfda_lightning.methods.base import Method
from sfda_lightning.methods.optimisers import OptimizerChoice
from sfda_lightning.models import Classifier
from sfda_lightning.models.heads import Kept
from sfda_lightning.outputs import Step
from sfda_lightning.target import GuideModel
from sfda_lightning.target.guides import SIGLIP2

WARMUP = 0.1  # of the run
FEWEST_STEPS = 30  # in which it learns its labels, and BatchNorm forgets the source's statistics
AMPLE_STEPS = 120  # after which epochs beyond the fifth gained nothing on later images


def epochs_for(steps: int) -> int:
    """The epochs that a target with so many `steps` in each needs: 5 to 10, and more for a very small one."""
    return max(5, min(10, math.ceil(AMPLE_STEPS / steps)), math.ceil(FEWEST_STEPS / steps))


class Consensus(Method):
    """Cross-entropy on the guide's consensus labels, which stay fixed. It is `adapt`'s default.

    In an open set, the model learns to be unsure of the images that the guide finds unknown.

    Args:
        model: The source model.
        guide: See `Method`. With None, the labels are SHOT's, made afresh each epoch.
        label_smoothing: The share of each label that is spread over the classes.
        frozen: The share of the backbone's tensors, from the input on, that does not train.
        optimizer: See `ClassifierModule`.
        backbone_factor: See `ClassifierModule`.
        decay_power: See `ClassifierModule`. None is a warm-up and then a cosine.
        train_head: See `Method`.
        options: See `Method`.
    """

    default_epochs, default_batch_size = 10, 32

    def __init__(
        self,
        model: Classifier | str | Path,
        *,
        guide: Guide | GuideModel | str | None = SIGLIP2,
        label_smoothing: float = 0.1,
        frozen: float = 0.5,
        optimizer: OptimizerChoice = "relative",
        backbone_factor: float = 1.0,
        decay_power: float | None = None,
        train_head: bool = True,
        **options: Any,
    ) -> None:
        options |= {"optimizer": optimizer, "backbone_factor": backbone_factor, "decay_power": decay_power}
        super().__init__(model, guide=guide, train_head=train_head, **options)
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing is a share, from 0 up to but not including 1, not {label_smoothing}.")
        self.label_smoothing = label_smoothing
        self.labels, self.statistics, self.frozen = SoftLabels(), FixedStatistics(), FrozenLayers(frozen)

    def on_train_start(self) -> None:
        super().on_train_start()
        head = self.model.head
        if (
            isinstance(head, Kept)
            and self.global_step == 0
            and self.guided
            and all(it.requires_grad for it in head.parameters())
        ):
            head.tie(self.target_pass.outputs(self).features)  # type: ignore[arg-type]  # the labels are made

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        if self.total_steps >= FEWEST_STEPS:
            return super().terms(batch)
        # The weights fit the batches' statistics at once, so in a shorter run the stored ones must follow faster.
        momenta = {layer: layer.momentum for layer in batch_norms(self.model) if layer.momentum}
        for layer, momentum in momenta.items():
            layer.momentum = 1 - (1 - momentum) ** (FEWEST_STEPS / self.total_steps)
        try:
            return super().terms(batch)
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum

    def loss(self, step: Step) -> dict[str, Tensor]:
        weak = step.student["weak"]
        labelled = F.cross_entropy(weak.logits, self.labels.of(weak), reduction="none")
        unsure = even_guess(weak.logits, self.model.allowed)
        losses = labelled.lerp(unsure, self.label_smoothing)
        if self.guided:
            return {"pseudo_label": losses.where(self.census.known[step.indices], unsure).mean()}
        return {"pseudo_label": masked_mean(losses, self.labels.usable[step.indices])}

    def lr_factor(self) -> float:
        if self.decay_power is not None:
            return super().lr_factor()
        warmed = min(1, (self.global_step + 1) / (WARMUP * self.total_steps))
        return warmed * (1 + math.cos(math.pi * max(0, self.progress - WARMUP) / (1 - WARMUP))) / 2

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | ({"decay_power": "cosine"} if self.decay_power is None else {})
