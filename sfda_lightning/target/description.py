"""The one description of the target that labellers, thresholds and scores read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from sfda_lightning.functional.metrics import Rejection
from sfda_lightning.functional.priors import severely_shifted
from sfda_lightning.outputs import Outputs

Setting = Literal["closed", "partial", "open"]
FILLED_IN = ("known", "renormalised", "encoded", "given", "embeddings", "consensus", "labels", "usable")
PER_IMAGE = (*Outputs._fields, *FILLED_IN)


@dataclass(frozen=True)
class Assumptions:
    """What the user has said of the target.

    Args:
        names: What a guide reads for each class: its description, or else its name.
        shares: Each class's share: the stated one, or else an equal one. An absent class has none.
        prior: Whether those shares are "stated", assumed to be "uniform", or a start for an "estimate". "listed" is an
            estimate that drops no class.
        setting: Whether the images hold the model's classes, only some, or others too.
        rejection: How an open set's unknown images are told.
    """

    names: list[str]
    shares: Tensor
    prior: Literal["estimate", "listed", "stated", "uniform"] = "estimate"
    setting: Setting = "closed"
    rejection: Rejection = "per-image"


@dataclass(frozen=True)
class Target:
    """Every target image's eval-mode outputs, and what is believed of them. It is the same on all processes.

    The shared pass fills in the first fields. The user's labels, the guide, the census and the labeller follow in turn.

    Args:
        indices: Each image's row in the data set.
        features: What the model's head sees.
        logits: What it makes of them.
        assumptions: What the user has said.
        prior: From the census: each class's share.
        known: From the guide or the census: whether each image is of any of the model's classes.
        uneven: From the census: whether the shares were stated, or estimated, to be unequal.
        source_statistics: From the census: whether BatchNorm should keep the source's statistics.
        seed: The fit's seed.
        renormalised: The logits under the target's own BatchNorm statistics, where a reader has asked for them.
        given: From the user, if any label teaches: each image's class, K for an unknown image, or else -1.
        embeddings: From the guide, if there is one: its unit features.
        consensus: From the guide: each image's probabilities by all the witnesses together.
        labels: From the labeller, if there is one: the pseudo-labels.
        usable: From the labeller: whether to train on each of them.
        encoded: The backbone's unit features in half precision, where a reader has asked for them.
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
    given: Tensor | None = None
    embeddings: Tensor | None = None
    consensus: Tensor | None = None
    labels: Tensor | None = None
    usable: Tensor | None = None
    encoded: Tensor | None = None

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
        return self.consensus is not None

    @property
    def shifted(self) -> bool:
        """Whether the model needs the target's BatchNorm statistics, as far as `renormalised` shows."""
        return self.renormalised is not None and severely_shifted(self.logits, self.renormalised)

    @property
    def best_guess(self) -> Tensor:
        """The probabilities that deserve most trust: the consensus, or else the model's under its better statistics."""
        if self.consensus is not None:
            return self.consensus
        return self.renormalised.softmax(1) if self.renormalised is not None and self.shifted else self.probabilities

    def __iter__(self) -> Iterator[Tensor]:
        """It unpacks as `Outputs` does."""
        return iter((self.indices, self.features, self.logits))

    def rows(self, selection: Tensor | slice) -> Self:
        """The description of some of the images."""
        columns = {name: getattr(self, name) for name in PER_IMAGE}
        return replace(self, **{name: column[selection] for name, column in columns.items() if column is not None})

    def known_rows(self) -> Self:
        return self if self.known.all() else self.rows(self.known)
