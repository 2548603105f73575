"""Which classes the target holds, in which shares, and which of its images are of none of them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from sfda_lightning.data.names import match_names
from sfda_lightning.functional.clustering import known_by_entropy, known_by_itself
from sfda_lightning.functional.metrics import Rejection
from sfda_lightning.functional.priors import MOST_EXPLAINED, could_be_even, evident_shares, unevenness
from sfda_lightning.models import Classifier
from sfda_lightning.target.description import Assumptions, Setting, Target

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


def assumptions(
    model: Classifier, prior: Prior, setting: Setting, rejection: Rejection, descriptions: Mapping[str, str]
) -> Assumptions:
    """A method's arguments, checked against the model's classes. Its absent classes get no share."""
    positions, names = match_names(descriptions, model.classes), list(model.classes)
    for name, text in descriptions.items():
        if name not in positions or not (isinstance(text, str) and text.strip()):
            raise ValueError(f"descriptions must map names in `model.classes` to text, but has {name!r}: {text!r}.")
        names[positions[name]] = text
    if setting == "open" and model.allowed.sum() < 2:
        raise ValueError("An open set needs two or more classes that are not absent: a model of one is never unsure.")
    if isinstance(prior, Mapping) and (stated := stated_weights(prior, model.classes)) is not None:
        return Assumptions(names, stated, "stated", setting, rejection)
    kind: Any = prior if isinstance(prior, str) else "listed"
    return Assumptions(names, model.allowed.cpu() / model.allowed.cpu().sum(), kind, setting, rejection)


def known_images(target: Target) -> Tensor:
    """The images of an open set that train as known: a guide's choice, or the low-entropy group and all sure ones."""
    if target.guided and target.assumptions.rejection == "per-image":
        return target.known
    known = known_by_entropy(target.logits)
    known = known | known_by_itself(target.logits) if target.assumptions.rejection == "per-image" else known
    return known if target.given is None else known.where(target.given < 0, target.given < len(target.prior))


def estimated_shares(target: Target) -> Tensor:
    """The shares of the guide's labels or the centroids', or equal ones if mistakes can explain the difference."""
    listed = target.present
    if target.consensus is not None:
        shares = target.consensus[:, listed].mean(0)
        even = bool(unevenness(shares) <= MOST_EXPLAINED)
    else:
        probabilities = target.logits[:, listed].softmax(1)
        shares = evident_shares(target.features, probabilities)
        even = could_be_even(shares, target.features, probabilities.argmax(1))
    if even and target.assumptions.setting != "partial":
        shares = torch.ones_like(shares)
    elif target.assumptions.prior == "listed":
        shares = shares.clamp(min=1 / len(target.indices))
    return torch.zeros_like(target.prior).masked_scatter(listed, shares / shares.sum())


def often_predicted(target: Target, min_count: int) -> Tensor:
    """The papers' shares of a partial set: the mean prediction, over the classes that are predicted often."""
    counts = torch.bincount(target.predictions, minlength=len(target.prior))
    if counts.max() <= min_count:
        raise ValueError(
            f"No class is predicted more than {min_count} times, so a partial set would keep none. "
            "Pass `Census(min_count=...)` with a lower count to the Trainer's callbacks."
        )
    shares = target.probabilities.mean(0) * (counts > min_count)
    return shares / shares.sum()
