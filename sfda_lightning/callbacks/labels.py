"""Pseudo-labels from predictions and from class centroids."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.fit.state import Clock, Host, Reader
from sfda_lightning.functional.clustering import class_centroids, nearest_centroid
from sfda_lightning.functional.teaching import likeness, overruled
from sfda_lightning.outputs import Outputs
from sfda_lightning.target import Target, uneven


class PseudoLabels(Reader):
    """A label for every target image in `labels`, and in `usable` whether to train on it.

    This one takes the prediction among the classes that are present. A subclass overrides `label`.
    With a guide, all the library's labellers take its consensus.
    """

    role = "labels"
    labels: Tensor
    usable: Tensor

    def label(self, target: Target, method: Any = None) -> Tensor:
        """The labels of `target`, which holds the known images alone."""
        if target.consensus is not None:
            return target.consensus.argmax(1)
        return target.logits.masked_fill(~target.present, -float("inf")).argmax(1)

    def refresh(self, target: Target, method: Any = None) -> None:
        self.labels, self.usable = target.predictions, target.known.clone()
        self.labels[target.known] = self.label(target.known_rows(), method)
        self.usable &= uneven.trusted(self.labels, target)
        if target.given is not None and not target.guided:  # a guide's consensus has heard them
            count = len(target.prior)
            given = target.given.where(target.given < count, -1)
            taught = overruled(self.labels, count, likeness(F.normalize(target.features)), given)
            self.usable |= target.known & ((taught != self.labels) | (given >= 0))
            self.labels = taught

    def fill(self, target: Target) -> Target:
        return replace(target, labels=self.labels, usable=self.usable)

    def settings(self) -> dict[str, Any]:
        return {"refresh_every": self.steps_between}

    def of(self, batch: Outputs) -> Tensor:
        """The labels of a batch."""
        return self.labels[batch.indices]


class CentroidLabels(PseudoLabels):
    """SHOT's labels: the nearest class centroid, among the features with a 1 appended."""

    def label(self, target: Target, method: Any = None) -> Tensor:
        if target.guided:
            return super().label(target)
        features = F.pad(target.features, (0, 1), value=1)
        return nearest_centroid(features, class_centroids(features, target.probabilities, target.present))


class SoftLabels(CentroidLabels):
    """A guide's consensus, whole and once. `of` then gives a batch's probabilities for each class."""

    consensus: Tensor | None = None

    def is_due(self, clock: Clock) -> bool:
        return super().is_due(clock) and (self.refreshed_at is None or self.consensus is None)

    def refresh(self, target: Target, method: Any = None) -> None:
        super().refresh(target, method)
        self.consensus = target.consensus

    def settings(self) -> dict[str, Any]:
        return super().settings() if self.consensus is None else {}

    def of(self, batch: Outputs) -> Tensor:
        return super().of(batch) if self.consensus is None else self.consensus[batch.indices]


class Prototypes(CentroidLabels):
    """CRCo's labels: the centroids stay between refreshes, and each batch is labelled from its present features."""

    centroids: Tensor | None = None

    def reset(self, method: Host) -> None:
        super().reset(method)
        self.centroids = None

    def label(self, target: Target, method: Any = None) -> Tensor:
        if target.guided:
            return super().label(target)
        centroids = class_centroids(target.features, target.probabilities, target.present)
        self.centroids = centroids if target.given is None else None  # they would undo what the user's labels change
        return nearest_centroid(target.features, centroids)

    def of(self, batch: Outputs) -> Tensor:
        return (
            super().of(batch) if self.centroids is None else nearest_centroid(batch.features.detach(), self.centroids)
        )
