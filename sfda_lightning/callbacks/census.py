"""What the target is taken to hold."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.fit.state import Clock, Reader
from sfda_lightning.target import Assumptions, Target, shares, uneven


class Census(Reader):
    """Holds `prior`, each class's share of the target, and `known`, whether each image is of any class at all.

    The shares are equal, stated, or estimated once from the source model. If stated or estimated shares are not equal,
    the target is `uneven`. Under the papers' uniform prior, a partial set keeps the classes that are predicted more
    than `min_count` times, at each refresh.
    """

    role = "census"
    prior: Tensor
    known: Tensor
    uneven = shifted = False

    def __init__(self, min_count: int = 10) -> None:
        super().__init__()
        self.min_count = min_count

    @property
    def present(self) -> Tensor:
        return self.prior > 0

    @property
    def expected(self) -> Tensor | None:
        """The shares that a loss should spread predictions to, if they are not equal."""
        return uneven.expected_shares(self.prior, self.uneven)

    def start(self, assumptions: Assumptions, images: int) -> None:
        """Believe what the user has said, until a refresh."""
        self.prior, self.known = assumptions.shares.clone(), torch.ones(images, dtype=torch.bool)
        self.uneven = self.shifted = False

    def is_due(self, clock: Clock) -> bool:
        setting, uniform = clock.assumptions.setting, clock.assumptions.prior == "uniform"
        if setting == "open" or (setting == "partial" and uniform):
            return super().is_due(clock) or bool(clock.relabelling)
        return self.needs_renormalised(clock.assumptions)

    def needs_renormalised(self, assumptions: Assumptions) -> bool:
        return self.refreshed_at is None and assumptions.prior != "uniform"

    def refresh(self, target: Target, method: Any = None) -> None:
        self.known = shares.known_images(target) if target.assumptions.setting == "open" else target.known
        if self.needs_renormalised(target.assumptions):
            self.shifted = target.shifted
            if (found := uneven.unequal_shares(replace(target, known=self.known), self.shifted)) is not None:
                self.prior, self.uneven = found.clone(), True
        elif target.assumptions.setting == "partial":
            self.prior = shares.often_predicted(target, self.min_count)

    def fill(self, target: Target) -> Target:
        fixed = uneven.needs_source_statistics(self.prior, self.uneven, self.shifted)
        return replace(target, prior=self.prior, known=self.known, uneven=self.uneven, source_statistics=fixed)

    def summary(self) -> dict[str, Tensor]:
        if self.refreshed_at is None:
            return {}
        return {"classes_present": self.present.sum().float(), "known_share": self.known.float().mean()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"uneven": self.uneven, "shifted": self.shifted}
