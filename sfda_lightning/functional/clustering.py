"""Centroids, neighbours, and the split of an open set."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.functional.chunks import ROWS, rowwise
from sfda_lightning.functional.losses import entropy

MOST_ENTROPY = 0.6
NEIGHBOURS = 3
CANDIDATES = 8192  # neighbours come from a sample of a larger target, so the cost grows with N and not N²


def sum_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Row g is the sum of the rows of `values` in group g."""
    return values.new_zeros(count, values.shape[1]).index_add_(0, groups, values)


def nearest_centroid(features: Tensor, centroids: Tensor) -> Tensor:
    """Each image's nearest unit centroid by cosine. A row of zeros stands for a class without one."""
    missing = ~centroids.any(1)
    return rowwise(lambda some: (some @ centroids.T).masked_fill_(missing, -torch.inf).argmax(1), features)


def class_centroids(features: Tensor, probabilities: Tensor, classes: Tensor | None = None, rounds: int = 2) -> Tensor:
    """SHOT's centroids: probability-weighted means of unit features, then means of the images nearest to each.

    Only classes that are predicted at least once, and that the mask `classes` allows, get one.
    """
    features, count = F.normalize(features, dim=1), probabilities.shape[1]
    allowed = probabilities if classes is None else probabilities.masked_fill(~classes, -1)
    predicted = torch.bincount(allowed.argmax(1), minlength=count) > 0
    centroids = F.normalize(probabilities.T @ features, dim=1) * predicted[:, None]
    for _ in range(rounds - 1):
        centroids = F.normalize(sum_by_group(features, nearest_centroid(features, centroids), count), dim=1)
    return centroids


def nearest_neighbours(features: Tensor, indices: Tensor, count: int) -> Tensor:
    """For each of `indices`, the `count` other rows of the unit `features` that are nearest by cosine."""
    similarities = (features[indices] @ features.T).scatter_(-1, indices[..., None], -torch.inf)
    return similarities.topk(min(count, len(features) - 1)).indices


def nearest_others(points: Tensor) -> Tensor:
    """For each row, the `NEIGHBOURS` other rows with the largest dot product. A lone row is its own neighbour."""
    sample = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:CANDIDATES].to(points.device)
    candidates, count = points[sample].T, max(1, min(NEIGHBOURS, len(sample) - 1))

    def nearest(rows: Tensor, some: Tensor) -> Tensor:
        products = (some @ candidates).masked_fill_(rows[:, None] == sample, -torch.inf)
        return sample[products.topk(count).indices]

    return rowwise(nearest, torch.arange(len(points), device=points.device), points, rows=ROWS // 8)


def known_by_itself(logits: Tensor) -> Tensor:
    """Whether each image's entropy is at most `MOST_ENTROPY` of an even guess among the classes that are possible."""
    return entropy(logits) <= MOST_ENTROPY * (logits.softmax(1) > 0).sum(1).log()


def known_by_entropy(logits: Tensor) -> Tensor:
    """The low-entropy group of 2-means on the entropies. In one dimension the best split is found exactly."""
    entropies = entropy(logits)
    if len(entropies) < 2:
        return torch.ones_like(entropies, dtype=torch.bool)
    ordered = entropies.sort().values
    below = torch.arange(1, len(ordered), device=logits.device)
    between_groups = (ordered - ordered.mean()).cumsum(0)[:-1].square() / (below * (len(ordered) - below))
    return entropies <= ordered[between_groups.argmax()]
