"""What the target is taken to hold."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from sfda_lightning.callbacks.guide import centroid_space
from sfda_lightning.callbacks.state import Reader
from sfda_lightning.data.names import match_names
from sfda_lightning.functional.clustering import known_by_entropy, known_by_itself
from sfda_lightning.functional.priors import could_be_even, evident_shares, severely_shifted, unevenness
from sfda_lightning.outputs import Outputs

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method

Prior = Literal["estimate", "uniform"] | Sequence[str] | Mapping[str, float]


def stated_weights(prior: Prior, classes: list[str]) -> Tensor | None:
    """The weight that a list or mapping gives each of `classes`."""
    if isinstance(prior, str):
        if prior not in ("estimate", "uniform"):
            raise ValueError(f"prior is 'estimate', 'uniform', a list of classes or their shares, not {prior!r}.")
        return None
    shares = prior if isinstance(prior, Mapping) else dict.fromkeys(prior, 1.0)
    positions, weights = match_names(shares, classes), torch.zeros(len(classes))
    if missing := [name for name in shares if name not in positions]:
        raise ValueError(f"prior names {missing}, which the model has no class for. See `model.classes`.")
    for name, share in shares.items():
        weights[positions[name]] += share
    if not (weights.min() >= 0 and 0 < weights.sum() < torch.inf):
        raise ValueError(f"prior needs at least one class, and shares that are finite and not negative, not {prior}.")
    return weights / weights.sum()


class Census(Reader):
    """Holds `prior`, each class's share of the target, and `known`, whether each image is of any class at all.

    The shares are equal, stated, or estimated once from the source model. Where stated or estimated shares are not
    equal the target is `uneven`. It then needs the `source_statistics` in BatchNorm, unless the shift is so severe that
    the model needs the target's.
    A partial set otherwise keeps the classes that are predicted more than `min_count` times, at each refresh.
    In an open set the images of high entropy are taken for unknown, and get no class loss.
    """

    role = "census"
    order = 0
    prior: Tensor
    known: Tensor
    uneven = False
    source_statistics = False

    def __init__(self, min_count: int = 10) -> None:
        super().__init__()
        self.min_count = min_count

    @property
    def present(self) -> Tensor:
        return self.prior > 0

    @property
    def expected(self) -> Tensor | None:
        """The shares that a loss should spread predictions to, if they are not equal."""
        return self.prior if self.uneven else None

    def reset(self, method: "Method") -> None:
        super().reset(method)
        allowed = method.model.allowed.cpu()
        self.prior, self.uneven, self.source_statistics = allowed / allowed.sum(), False, False
        self.known = torch.ones(method.data.num_images, dtype=torch.bool)

    def is_due(self, method: "Method") -> bool:
        if method.setting != "open" and method.prior != "uniform":
            return self.refreshed_at is None
        if method.setting == "closed":
            return False
        labels = method.states.get("labels")
        return super().is_due(method) or (isinstance(labels, Reader) and labels.is_due(method))

    def refresh(self, target: Outputs, method: "Method") -> None:
        if method.setting == "open":
            self.known = known_by_entropy(target.logits)
            if method.rejection == "per-image":  # alone, it could leave an unsure source model nothing to train on
                self.known |= known_by_itself(target.logits)
        if method.prior == "uniform":
            if method.setting == "partial":
                self.prior = self._often_predicted(target)
        elif self.refreshed_at is None:
            sample = method.target_pass.with_batch_statistics(method)
            shifted = sample is not None and severely_shifted(target.logits[sample.indices], sample.logits)
            shares = self._shares(target.rows(self.known) if method.setting == "open" else target, method, shifted)
            uneven = bool(unevenness(shares) > 1e-6)
            self.uneven, self.source_statistics = method.trainer.strategy.broadcast((uneven, uneven and not shifted))
            self.prior = shares if self.uneven else self.prior

    def _shares(self, target: Outputs, method: "Method", shifted: bool) -> Tensor:
        stated = stated_weights(method.prior, method.model.classes)
        if stated is not None and isinstance(method.prior, Mapping):
            return stated.to(self.prior)
        listed = self.present if stated is None else stated.to(self.prior) > 0
        if shifted:  # the predictions then say nothing of the shares
            return listed / listed.sum()
        probabilities = target.logits[:, listed].softmax(1)
        features, rounds = centroid_space(target, method)
        shares = evident_shares(features, probabilities, rounds)
        if method.setting != "partial" and could_be_even(shares, features, probabilities.argmax(1)):
            shares = torch.ones_like(shares)
        elif stated is not None:
            shares = shares.clamp(min=1 / len(features))  # a listed class stays
        return torch.zeros_like(self.prior).masked_scatter(listed, shares / shares.sum())

    def _often_predicted(self, target: Outputs) -> Tensor:
        counts = torch.bincount(target.predictions, minlength=len(self.prior))
        if counts.max() <= self.min_count:
            raise ValueError(
                f"No class is predicted more than {self.min_count} times, so a partial set would keep none. "
                "Pass `Census(min_count=...)` with a lower count to the Trainer's callbacks."
            )
        shares = target.probabilities.mean(0) * (counts > self.min_count)
        return shares / shares.sum()

    def summary(self) -> dict[str, Tensor]:
        if self.refreshed_at is None:
            return {}
        return {"classes_present": self.present.sum().float(), "known_share": self.known.float().mean()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"uneven": self.uneven, "source_statistics": self.source_statistics}
