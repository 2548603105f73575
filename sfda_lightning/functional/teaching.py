"""A few labels: which images to ask about, and how the answers reach the images that are like them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.functional.chunks import ROWS, rowwise
from sfda_lightning.functional.clustering import nearest_others

LABEL_WEIGHT, RIDGE, SHARPNESS = 12.0, 0.3, 5
SURPRISE = 0.3  # a label that agrees with the belief says less, and one that does not also counts against the belief
MOST_DENIAL = 8.0  # logits. However sure the other witnesses are, the labels can overrule them.
SAMPLE = 3000  # images that are compared in pairs, so the cost grows with N and not N²


def likeness(points: Tensor, neighbours: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Unit vectors without what all the images share, each blended with its neighbours'. `out` may be `points`."""
    used, places = (nearest_others(points) if neighbours is None else neighbours).unique(return_inverse=True)
    mean = points.mean(0)
    around = F.normalize(points[used] - mean)

    def blended(own: Tensor, places: Tensor) -> Tensor:
        return F.normalize(F.normalize(own - mean) + F.embedding_bag(places, around))

    return rowwise(blended, points, places, out=out)


def taught_evidence(evidence: Tensor, belief: Tensor, points: Tensor, given: Tensor) -> Tensor:
    """The logits `evidence`, joined by a kernel ridge regression on the labels.

    Args:
        evidence: N x K, from the other witnesses.
        belief: N x K probabilities, as they were without the labels.
        points: From `likeness`.
        given: Each image's label, or a negative number.
    """
    rows = (given >= 0).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:SAMPLE]]
    labelled = points[rows].T

    def kernel(some: Tensor) -> Tensor:
        return ((1 + some @ labelled) / 2) ** SHARPNESS

    news = F.one_hot(given[rows], evidence.shape[1]) - SURPRISE * belief[rows]
    weights = torch.linalg.solve(kernel(points[rows]) + RIDGE * torch.eye(len(rows)).to(points), news)

    def joined(evidence: Tensor, points: Tensor) -> Tensor:
        return evidence.log_softmax(1).clamp(min=-MOST_DENIAL) + LABEL_WEIGHT * (kernel(points) @ weights)

    return rowwise(joined, evidence, points)


def overruled(decided: Tensor, count: int, points: Tensor, given: Tensor) -> Tensor:
    """Hard decisions among `count` classes, changed where the labels `given` say otherwise of an image or its like."""
    if not (given >= 0).any():
        return decided
    belief = F.one_hot(decided, count).to(points)
    return given.where(given >= 0, taught_evidence(MOST_DENIAL / 2 * belief, belief, points, given).argmax(1))


def most_useful(points: Tensor, doubt: Tensor, free: Tensor, taught: Tensor, count: int) -> Tensor:
    """Up to `count` of the `free` images, each the one that is nearest to the most doubt that no earlier one covers.

    Args:
        points: Unit features.
        doubt: From 0 to 1, for each image.
        free: Whether each image may be chosen.
        taught: Whether each image has a label, which covers its like already.
        count: How many to choose.
    """
    # Priority sampling: a large target's sample has nearly the same sums as the whole.
    priorities = (doubt + 1e-6) * free / (1 - torch.rand(len(doubt), generator=torch.Generator().manual_seed(0)))
    ranked, rows = priorities.sort(descending=True, stable=True)
    rows, bar = rows[: min(SAMPLE, int(free.sum()))], ranked[SAMPLE] if len(ranked) > SAMPLE else 1e-6
    weights, cosines = doubt[rows].clamp(min=bar), points[rows] @ points[rows].T
    cover = torch.full_like(weights, float(cosines.mean()))
    for some in points[taught].split(ROWS) if taught.any() else ():
        cover = cover.maximum((points[rows] @ some.T).amax(1))
    chosen: list[int] = []
    for _ in range(min(count, len(rows))):
        gains = (cosines - cover).clamp_(min=0) @ weights
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        cover = cover.maximum(cosines[chosen[-1]])
    return rows[chosen]
