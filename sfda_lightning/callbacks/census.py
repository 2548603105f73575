"""What the target is taken to hold."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sfda_lightning.callbacks.state import Reader
from sfda_lightning.functional.clustering import known_by_entropy
from sfda_lightning.outputs import Outputs

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method


class Census(Reader):
    """Holds `prior`, each class's share of the target, and `known`, whether each image is of any class at all.

    A closed set has equal shares. A partial set has the predicted shares of the classes that are predicted more than
    `min_count` times. In an open set the images of high entropy are unknown.
    """

    role = "census"
    order = 0
    prior: Tensor
    known: Tensor

    def __init__(self, min_count: int = 10) -> None:
        super().__init__()
        self.min_count = min_count

    @property
    def present(self) -> Tensor:
        return self.prior > 0

    def reset(self, method: "Method") -> None:
        super().reset(method)
        classes = len(method.model.classes)
        self.prior = torch.full((classes,), 1 / classes)
        self.known = torch.ones(method.data.num_images, dtype=torch.bool)

    def is_due(self, method: "Method") -> bool:
        labels = method.states.get("labels")
        relabelling = isinstance(labels, Reader) and labels.is_due(method)
        return method.setting != "closed" and (relabelling or super().is_due(method))

    def refresh(self, target: Outputs, method: "Method") -> None:
        if method.setting == "open":
            self.known = known_by_entropy(target.logits)
        else:
            counts = torch.bincount(target.predictions, minlength=len(self.prior))
            if counts.max() <= self.min_count:
                raise ValueError(
                    f"No class is predicted more than {self.min_count} times, so a partial set would keep none. "
                    "Pass `Census(min_count=...)` with a lower count to the Trainer's callbacks."
                )
            shares = target.probabilities.mean(0) * (counts > self.min_count)
            self.prior = shares / shares.sum()

    def summary(self) -> dict[str, Tensor]:
        if self.refreshed_at is None:
            return {}
        return {"classes_present": self.present.sum().float(), "known_share": self.known.float().mean()}
