"""Supervised training on the source domain."""

from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.data import Batch
from sfda_lightning.distributed import gather
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.models import Classifier


class SourceModel(ClassifierModule):
    """Trains every part of a classifier on labelled images, with cross-entropy on the weak view.

    Args:
        model: The classifier to start from.
        label_smoothing: The share of each label that is spread over all classes.
        options: See `ClassifierModule`.
    """

    default_epochs = 20

    def __init__(self, model: Classifier | str | Path, *, label_smoothing: float = 0.1, **options: Any) -> None:
        super().__init__(model, **options)
        self.model.head.requires_grad_(True)
        self.label_smoothing = label_smoothing

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.data.has_unlabelled:
            raise ValueError("A source model needs a label for every image. Put each in its class's folder.")
        if stage == "fit" and self.setting == "open":
            raise ValueError("A source model trains on known classes. Select them with the DataModule's `classes`.")

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        indices, labels = gather(batch.indices, self.trainer), gather(batch.labels, self.trainer)
        weak = self.gathered(self.model, {"weak": self.view("weak", batch.images)}, indices)["weak"]
        loss = F.cross_entropy(weak.logits, labels, label_smoothing=self.label_smoothing)
        return {"cross_entropy": loss}
