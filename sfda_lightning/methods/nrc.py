"""NRC: Yang et al., "Exploiting the Intrinsic Neighborhood Structure", NeurIPS 2021."""

from pathlib import Path
from typing import Any

from torch import Tensor

from sfda_lightning.callbacks import FixedStatistics, MemoryBank
from sfda_lightning.functional.losses import diversity, masked_mean, reciprocal_attraction
from sfda_lightning.methods.base import Method
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_positive
from sfda_lightning.outputs import Step


class NRC(Method):
    """Each prediction agrees with its neighbours' in a bank, above all with those that have it as a neighbour too.

    Args:
        model: The source model.
        neighbours: How many neighbours an image has.
        weak_affinity: The weight of a neighbour that is not mutual, and of a neighbour's neighbour.
        options: See `Method`.
    """

    def __init__(
        self, model: Classifier | str | Path, *, neighbours: int = 3, weak_affinity: float = 0.1, **options: Any
    ) -> None:
        super().__init__(model, **options)
        check_positive(neighbours=neighbours)
        self.neighbours, self.weak_affinity = neighbours, weak_affinity
        self.bank, self.statistics = MemoryBank(), FixedStatistics()

    def loss(self, step: Step) -> dict[str, Tensor]:
        weak, stored = step.student["weak"], self.bank.probabilities
        near = self.bank.neighbours(step.indices, self.neighbours)
        further = self.bank.neighbours(near, self.neighbours)
        pulls = reciprocal_attraction(weak.probabilities, stored, step.indices, near, further, self.weak_affinity)
        terms = {"attraction": masked_mean(pulls, self.census.known[step.indices])}
        if self.spreads:
            terms["diversity"] = diversity(weak.logits, self.census.expected)
        return terms
