"""EBPR's adaptive energy threshold (AET)."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from sfda_lightning.fit.state import Clock, Reader
from sfda_lightning.functional.clustering import sum_by_group
from sfda_lightning.options import check_choice, check_positive
from sfda_lightning.target import Target

ClassEnergy = Literal["images", "logits"]


class EnergyThreshold(Reader):
    """Marks as `reliable` the images whose energy is above their pseudo-label's threshold, at each relabelling.

    `global_energy` and `class_energies` are moving averages that keep `momentum` of their last value.
    `EBPR` describes the other arguments.
    """

    role = "threshold"
    energies: Tensor
    global_energy: Tensor
    class_energies: Tensor
    reliable: Tensor

    def __init__(self, momentum: float = 0.5, scale: float = 0.85, class_energy: ClassEnergy = "images") -> None:
        super().__init__()
        check_choice("class_energy", class_energy, get_args(ClassEnergy))
        check_positive(threshold_scale=scale)
        if not 0 <= momentum <= 1:
            raise ValueError(f"The thresholds' momentum must be between 0 and 1, not {momentum}.")
        self.momentum, self.scale, self.class_energy = momentum, scale, class_energy

    @property
    def thresholds(self) -> Tensor:
        """Each class's threshold."""
        return self.scale * self.global_energy * self.class_energies / self.class_energies.max()

    def is_due(self, clock: Clock) -> bool:
        return super().is_due(clock) if clock.relabelling is None else clock.relabelling

    def refresh(self, target: Target, method: Any = None) -> None:
        # Softmax ignores an offset that all logits share, but it could change the sign of the ratio.
        possible = target.probabilities.any(0)  # an absent class's logits are far below the others
        logits = target.logits - target.logits[:, possible].mean()
        self.energies = logits.logsumexp(1)
        labels = target.predictions if target.labels is None else target.labels
        global_energy = self.energies.mean()
        if self.class_energy == "images":
            counts = labels.bincount(minlength=len(possible))
            sums = sum_by_group(self.energies[:, None], labels, len(possible))[:, 0]
            class_energies = torch.where(counts > 0, sums / counts, global_energy)
        else:
            by_class = logits.logsumexp(0)
            class_energies = torch.where(possible, by_class, by_class.max())
        if self.refreshed_at is not None:
            global_energy = global_energy.lerp(self.global_energy, self.momentum)
            class_energies = class_energies.lerp(self.class_energies, self.momentum)
        self.global_energy, self.class_energies = global_energy, class_energies
        self.reliable = self.energies > self.thresholds[labels]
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
