"""Pseudo-labels from predictions and from class centroids."""

from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.callbacks.guide import centroid_space
from sfda_lightning.callbacks.state import Reader
from sfda_lightning.functional.clustering import class_centroids, clearly_backed, nearest_centroid
from sfda_lightning.outputs import Outputs

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method


class PseudoLabels(Reader):
    """A label for every target image in `labels`, and in `usable` whether to train on it.

    This one takes the prediction among the classes that are present. A subclass overrides `label`.
    """

    role = "labels"
    order = 1
    labels: Tensor
    usable: Tensor

    def label(self, target: Outputs, method: "Method") -> Tensor:
        """The labels of `target`, which holds the known images alone."""
        return target.logits.masked_fill(~method.census.present, -float("inf")).argmax(1)

    def refresh(self, target: Outputs, method: "Method") -> None:
        census = method.census
        earlier = target.predictions if self.refreshed_at is None else self.labels
        self.labels, self.usable = target.predictions, census.known.clone()
        known = target if census.known.all() else target.rows(census.known)
        labels = self.label(known, method)
        if census.uneven and method.guided:  # with classes missing, a close vote can misname a whole group
            possible = True if method.prior == "estimate" else census.present
            labels = clearly_backed(labels, earlier[census.known], known.probabilities * possible)
        self.labels[census.known] = labels
        if census.uneven and not method.guided:
            self.usable &= self.labels == target.predictions  # clusters of unequal classes mislead on their own

    def of(self, batch: Outputs) -> Tensor:
        """The labels of a batch."""
        return self.labels[batch.indices]


class CentroidLabels(PseudoLabels):
    """SHOT's labels: the nearest class centroid, among the guide's features or the model's with a 1 appended."""

    def label(self, target: Outputs, method: "Method") -> Tensor:
        features, rounds = centroid_space(target, method)
        features = features if method.guided else F.pad(features, (0, 1), value=1)
        centroids = class_centroids(features, target.probabilities, method.census.present, rounds)
        return nearest_centroid(features, centroids)


class Prototypes(CentroidLabels):
    """CRCo's labels: the centroids stay between refreshes, and each batch is labelled from its present features.

    A guide's features never move, so with one these are `CentroidLabels`.
    """

    centroids: Tensor
    _guided = False

    def reset(self, method: "Method") -> None:
        super().reset(method)
        self._guided = method.guided

    def label(self, target: Outputs, method: "Method") -> Tensor:
        if self._guided:
            return super().label(target, method)
        self.centroids = class_centroids(target.features, target.probabilities, method.census.present)
        return self.of(target)

    def of(self, batch: Outputs) -> Tensor:
        return super().of(batch) if self._guided else nearest_centroid(batch.features.detach(), self.centroids)
