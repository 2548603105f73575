"""A row for every target image."""

from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.callbacks.state import Reader
from sfda_lightning.functional.clustering import nearest_neighbours
from sfda_lightning.outputs import Outputs, Step

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method


class MemoryBank(Reader):
    """Every image's latest unit `features` and `probabilities`.

    One pass fills it. Before each loss the batch's rows are overwritten from `view`: the teacher's, if it has one.
    """

    role = "bank"
    features: Tensor
    probabilities: Tensor

    def __init__(self, view: str = "weak") -> None:
        super().__init__()
        self.view = view

    def is_due(self, method: "Method") -> bool:
        return self.refreshed_at is None

    def refresh(self, target: Outputs, method: "Method") -> None:
        self.features, self.probabilities = F.normalize(target.features, dim=1), target.probabilities

    def before_loss(self, step: Step) -> None:
        outputs = (step.student | step.teacher)[self.view]
        self.features.index_copy_(0, step.indices, F.normalize(outputs.features, dim=1))
        self.probabilities.index_copy_(0, step.indices, outputs.probabilities)

    def neighbours(self, indices: Tensor, count: int) -> Tensor:
        """The rows of each image's `count` nearest others, in a new last dimension."""
        return nearest_neighbours(self.features, indices, count)
