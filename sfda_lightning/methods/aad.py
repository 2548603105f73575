"""AaD: Yang, Wang, Wang, Jui and van de Weijer, "Attracting and Dispersing", NeurIPS 2022."""

from pathlib import Path
from typing import Any

from torch import Tensor

from sfda_lightning.callbacks import FixedStatistics, MemoryBank
from sfda_lightning.functional.losses import attraction, dispersion, masked_mean
from sfda_lightning.methods.base import Method
from sfda_lightning.methods.optimisers import decay
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_positive
from sfda_lightning.outputs import Outputs, Step


def attract_and_disperse(
    method: Method, weak: Outputs, bank: MemoryBank, neighbours: int, beta: float
) -> dict[str, Tensor]:
    """Each prediction agrees with those of its neighbours, and differs from the rest of the batch."""
    probabilities, nearby = weak.probabilities, bank.probabilities[bank.neighbours(weak.indices, neighbours)]
    terms = {"attraction": masked_mean(attraction(probabilities, nearby), method.census.known[weak.indices])}
    if method.spreads:
        terms["dispersion"] = decay(method.progress, beta) * dispersion(probabilities, method.census.expected)
    return terms


class AaD(Method):
    """Attracts each prediction to its neighbours' in a bank, and disperses the batch's.

    Args:
        model: The source model.
        neighbours: How many neighbours attract an image.
        beta: The dispersion's weight is (1 + 10 t/T)^−beta.
        options: See `Method`.
    """

    def __init__(
        self, model: Classifier | str | Path, *, neighbours: int = 3, beta: float = 2.0, **options: Any
    ) -> None:
        super().__init__(model, **options)
        check_positive(neighbours=neighbours)
        self.neighbours, self.beta = neighbours, beta
        self.bank, self.statistics = MemoryBank(), FixedStatistics()

    def loss(self, step: Step) -> dict[str, Tensor]:
        return attract_and_disperse(self, step.student["weak"], self.bank, self.neighbours, self.beta)
