"""EBPR's adaptive energy threshold (AET)."""

from typing import Any

import torch
from torch import Tensor

from sfda_lightning.fit.state import Clock, Reader
from sfda_lightning.target import Target


class EnergyThreshold(Reader):
    """Marks as `reliable` the images whose energy is above their pseudo-label's threshold, at each relabelling.

    `global_energy` and `class_energies` are moving averages that keep `momentum` of their last value.
    """

    role = "threshold"
    energies: Tensor
    global_energy: Tensor
    class_energies: Tensor
    reliable: Tensor

    def __init__(self, momentum: float = 0.5) -> None:
        super().__init__()
        if not 0 <= momentum <= 1:
            raise ValueError(f"The thresholds' momentum must be between 0 and 1, not {momentum}.")
        self.momentum = momentum

    @property
    def thresholds(self) -> Tensor:
        """Each class's threshold."""
        return self.global_energy * self.class_energies / self.class_energies.max()

    def is_due(self, clock: Clock) -> bool:
        return super().is_due(clock) if clock.relabelling is None else clock.relabelling

    def refresh(self, target: Target, method: Any = None) -> None:
        # Softmax ignores an offset that all logits share, but it could change the sign of the ratio.
        possible = target.probabilities.any(0)  # an absent class's logits are far below the others
        logits = target.logits - target.logits[:, possible].mean()
        self.energies = logits.logsumexp(1)
        global_energy, class_energies = self.energies.mean(), logits.logsumexp(0)
        class_energies = torch.where(possible, class_energies, class_energies.max())
        if self.refreshed_at is not None:
            global_energy = global_energy.lerp(self.global_energy, self.momentum)
            class_energies = class_energies.lerp(self.class_energies, self.momentum)
        self.global_energy, self.class_energies = global_energy, class_energies
        self.reliable = self.energies > self.thresholds[target.predictions if target.labels is None else target.labels]
        if target.usable is not None:
            self.reliable &= target.usable

    def summary(self) -> dict[str, Tensor]:
        thresholds = self.thresholds
        return {
            "reliable_share": self.reliable.float().mean(),
            "global_threshold": self.global_energy,
            "mean_class_threshold": thresholds.mean(),
            "lowest_class_threshold": thresholds.min(),
        }
