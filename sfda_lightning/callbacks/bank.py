"""A row for every target image."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.fit.state import Reader
from sfda_lightning.functional.clustering import nearest_neighbours
from sfda_lightning.outputs import Outputs, Step
from sfda_lightning.target import Target


class MemoryBank(Reader):
    """Every image's latest unit `features` and `probabilities`.

    One pass fills it. Before each loss the batch's rows are overwritten from `view`: the teacher's, if it has one.
    """

    role = "bank"
    once = True
    features: Tensor
    probabilities: Tensor

    def __init__(self, view: str = "weak") -> None:
        super().__init__()
        self.view = view

    def refresh(self, target: Target, method: Any = None) -> None:
        self.features, self.probabilities = F.normalize(target.features, dim=1), target.probabilities

    def before_loss(self, step: Step) -> None:
        outputs = (step.student | step.teacher)[self.view]
        self.features.index_copy_(0, step.indices, F.normalize(outputs.features, dim=1))
        self.probabilities.index_copy_(0, step.indices, outputs.probabilities)

    def neighbours(self, indices: Tensor, count: int) -> Tensor:
        """The rows of each image's `count` nearest others, in a new last dimension."""
        return nearest_neighbours(self.features, indices, count)


class VotingBank(MemoryBank):
    """A bank whose rows vote on a batch's labels. It keeps every image's latest in `labels`."""

    role = "voting_bank"
    labels: Tensor

    def refresh(self, target: Target, method: Any = None) -> None:
        super().refresh(target, method)
        self.labels = target.predictions

    def vote(self, batch: Outputs, count: int, classes: Tensor) -> Tensor:
        """Label each image with the likeliest of the mask `classes`, over the `count` rows nearest to its feature."""
        rows = (batch.features.detach() @ self.features.T).topk(min(count, len(self.features))).indices
        labels = self.probabilities[rows].sum(1).where(classes, -1).argmax(1)
        self.labels.index_copy_(0, batch.indices, labels)
        return labels
