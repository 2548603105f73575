"""Pseudo-labels from predictions and from class centroids."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.fit.state import Host, Reader
from sfda_lightning.functional.clustering import class_centroids, nearest_centroid
from sfda_lightning.outputs import Outputs
from sfda_lightning.target import Target, uneven


class PseudoLabels(Reader):
    """A label for every target image in `labels`, and in `usable` whether to train on it.

    This one takes the prediction among the classes that are present. A subclass overrides `label`.
    """

    role = "labels"
    labels: Tensor
    usable: Tensor

    def label(self, target: Target, method: Any = None) -> Tensor:
        """The labels of `target`, which holds the known images alone."""
        return target.logits.masked_fill(~target.present, -float("inf")).argmax(1)

    def refresh(self, target: Target, method: Any = None) -> None:
        earlier = target.predictions if self.refreshed_at is None else self.labels
        self.labels, self.usable, known = target.predictions, target.known.clone(), target.known_rows()
        self.labels[target.known] = uneven.steadied(self.label(known, method), earlier[target.known], known)
        self.usable &= uneven.trusted(self.labels, target)

    def fill(self, target: Target) -> Target:
        return replace(target, labels=self.labels, usable=self.usable)

    def settings(self) -> dict[str, Any]:
        return {"refresh_every": self.interval}

    def of(self, batch: Outputs) -> Tensor:
        """The labels of a batch."""
        return self.labels[batch.indices]


class CentroidLabels(PseudoLabels):
    """SHOT's labels: the nearest class centroid, among the guide's features or the model's with a 1 appended."""

    def label(self, target: Target, method: Any = None) -> Tensor:
        features, rounds = target.centroid_space
        features = features if target.guided else F.pad(features, (0, 1), value=1)
        return nearest_centroid(features, class_centroids(features, target.probabilities, target.present, rounds))


class Prototypes(CentroidLabels):
    """CRCo's labels: the centroids stay between refreshes, and each batch is labelled from its present features.

    A guide's features never move, so with one these are `CentroidLabels`.
    """

    centroids: Tensor | None = None

    def reset(self, method: Host) -> None:
        super().reset(method)
        self.centroids = None

    def label(self, target: Target, method: Any = None) -> Tensor:
        if target.guided:
            return super().label(target)
        self.centroids = class_centroids(target.features, target.probabilities, target.present)
        return nearest_centroid(target.features, self.centroids)

    def of(self, batch: Outputs) -> Tensor:
        return (
            super().of(batch) if self.centroids is None else nearest_centroid(batch.features.detach(), self.centroids)
        )
