"""The one description of the target that labellers, thresholds and scores read."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from sfda_lightning.functional.metrics import Rejection
from sfda_lightning.outputs import Outputs

Setting = Literal["closed", "partial", "open"]
PER_IMAGE = ("indices", "features", "logits", "known", "renormalised", "embeddings", "labels", "usable")


@dataclass(frozen=True)
class Assumptions:
    """What the user has said of the target.

    Args:
        classes: The model's class names.
        shares: Each class's share: the stated one, or else an equal one. An absent class has none.
        prior: Whether those shares are "stated", assumed to be "uniform", or a start for an "estimate". "listed" is an
            estimate that drops no class.
        setting: Whether the images hold the model's classes, only some, or others too.
        rejection: How an open set's unknown images are told.
    """

    classes: list[str]
    shares: Tensor
    prior: Literal["estimate", "listed", "stated", "uniform"] = "estimate"
    setting: Setting = "closed"
    rejection: Rejection = "per-image"


@dataclass(frozen=True)
class Target:
    """Every target image's eval-mode outputs, and what is believed of them. It is the same on all processes.

    The shared pass fills in the first fields. The guide, the census and the labeller then add theirs, in that order.

    Args:
        indices: Each image's row in the data set.
        features: What the model's head sees.
        logits: What it makes of them.
        assumptions: What the user has said.
        prior: From the census: each class's share.
        known: From the census: whether each image is of any of the model's classes.
        uneven: From the census: whether the shares were stated, or estimated, to be unequal.
        source_statistics: From the census: whether BatchNorm should keep the source's statistics.
        seed: The fit's seed.
        renormalised: The logits under the target's own BatchNorm statistics, where a reader has asked for them.
        embeddings: From the guide, if there is one: its unit features.
        labels: From the labeller, if there is one: the pseudo-labels.
        usable: From the labeller: whether to train on each of them.
    """

    indices: Tensor
    features: Tensor
    logits: Tensor
    assumptions: Assumptions
    prior: Tensor
    known: Tensor
    uneven: bool = False
    source_statistics: bool = False
    seed: int = 0
    renormalised: Tensor | None = None
    embeddings: Tensor | None = None
    labels: Tensor | None = None
    usable: Tensor | None = None

    @classmethod
    def of(cls, outputs: Outputs, assumptions: Assumptions | None = None, seed: int = 0) -> Self:
        """A description from outputs alone: every image is known, and the shares are the assumed ones, or equal."""
        count = outputs.logits.shape[1]
        assumptions = assumptions or Assumptions([*map(str, range(count))], torch.full((count,), 1 / count))
        known = torch.ones_like(outputs.indices, dtype=torch.bool)
        return cls(*outputs, assumptions, assumptions.shares.to(outputs.logits), known, seed=seed)

    @property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(1)

    @property
    def predictions(self) -> Tensor:
        return self.logits.argmax(1)

    @property
    def present(self) -> Tensor:
        """Whether each class has a share."""
        return self.prior > 0

    @property
    def guided(self) -> bool:
        return self.embeddings is not None

    @property
    def centroid_space(self) -> tuple[Tensor, int]:
        """The features to cluster in, and the rounds of centroids that they are worth."""
        return (self.features, 2) if self.embeddings is None else (self.embeddings, 5)

    def rows(self, selection: Tensor | slice) -> Self:
        """The description of some of the images."""
        columns = {name: getattr(self, name) for name in PER_IMAGE}
        return replace(self, **{name: column[selection] for name, column in columns.items() if column is not None})

    def known_rows(self) -> Self:
        return self if self.known.all() else self.rows(self.known)
