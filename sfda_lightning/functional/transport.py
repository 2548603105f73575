"""EBPR's pseudo-labels: clusters by optimal transport, then a vote in each."""

import warnings
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.functional.chunks import rowwise
from sfda_lightning.functional.clustering import sum_by_group

Vote = Literal["plan", "product", "cluster", "plurality"]
Plan = Callable[[Tensor], Tensor]  # from unit features to the logarithm of their rows of the plan, up to a constant

COMPONENTS, WHITENING = 128, 0.25
OWN_SAY = 0.25  # an image's own prediction's share of its vote, at each hop
REBALANCINGS = 5


def whitened(features: Tensor, sample: Tensor) -> Tensor:
    """Unit features along the main axes of `sample`, with the widest axes shrunk so that they do not decide alone."""
    mean = sample.float().mean(0)
    centred = (sample - mean).cpu()  # a Mac's GPU has no QR
    _, spreads, axes = torch.svd_lowrank(centred, min(COMPONENTS, *sample.shape), niter=4)
    projection = (axes * spreads.clamp(min=1e-3) ** -WHITENING).to(mean)
    return rowwise(lambda some: F.normalize((some - mean) @ projection), features)


def initial_rows(features: Tensor, probabilities: Tensor, per_class: int) -> Tensor:
    """`per_class` unit rows for each column of `probabilities`, spread over the unit features nearest to its mean."""
    images, classes = probabilities.shape
    means = F.normalize(probabilities.T @ features, dim=1)
    nearest = min(images, max(per_class, images // (2 * classes)))
    ranked = (means @ features.T).topk(nearest).indices
    spaced = torch.linspace(0, nearest - 1, per_class, device=features.device).round().long()
    return F.normalize(features[ranked[:, spaced]] + means[:, None], dim=2).flatten(0, 1)


def transport_cost(
    features: Tensor, rows: Tensor, epsilon: float, mean_energy: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """−e_i s_ij with each image's lowest cost shifted to zero, and the mean energy that e is relative to."""
    scores = features @ rows.T
    energies = (scores / epsilon).logsumexp(1, keepdim=True)
    mean_energy = energies.mean() if mean_energy is None else mean_energy
    scores *= energies / mean_energy
    return scores.amax(1, keepdim=True) - scores, mean_energy


def cluster_potentials(cost: Tensor, masses: Tensor, epsilon: float, balance: float) -> Tensor:
    """Solve entropic transport. Row i of the plan is proportional to exp((potentials − cost_i) / epsilon).

    Every image has the same mass, exactly. The clusters' `masses` are kept by a KL penalty of weight `balance`.
    """
    import ot  # slow to import

    images = cost.new_full((len(cost),), 1 / len(cost))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Numerical errors")  # POT would go on with a wrong plan
        try:
            # POT's default stopping threshold is never reached in fp32.
            _, log = ot.unbalanced.sinkhorn_unbalanced(
                images, masses, cost, epsilon, reg_m=(torch.inf, balance), stopThr=1e-4, numItermax=500, log=True
            )
        except UserWarning as error:
            raise ValueError(f"Transport underflows in fp32 at epsilon={epsilon}. Raise epsilon.") from error
    return epsilon * (log["logv"] + masses.log())


def transport_plan(
    sample: Tensor, rows: Tensor, masses: Tensor, epsilon: float = 0.05, balance: float = 0.05, rounds: int = 3
) -> Plan:
    """Fit the head's rows and potentials on `sample`, which bounds the plan's size. The result extends to any image."""
    for remaining in reversed(range(rounds)):
        cost, mean_energy = transport_cost(sample, rows, epsilon)
        potentials = cluster_potentials(cost, masses, epsilon, balance)
        if remaining:
            sums = sum_by_group(sample, (potentials - cost).argmax(1), len(rows))
            rows = torch.where(sums.any(1, keepdim=True), F.normalize(sums, dim=1), rows)
    return lambda features: (potentials - transport_cost(features, rows, epsilon, mean_energy)[0]) / epsilon


def transport_clusters(
    features: Tensor,
    sample: Tensor,
    rows: Tensor,
    masses: Tensor,
    epsilon: float = 0.05,
    balance: float = 0.05,
    rounds: int = 3,
) -> Tensor:
    """Each unit feature's cluster, under the `transport_plan` of `sample`."""
    plan = transport_plan(sample, rows, masses, epsilon, balance, rounds)
    return rowwise(lambda some: plan(some).argmax(1), features)


def rebalance(probabilities: Tensor, prior: Tensor, times: int = 1) -> Tensor:
    """Divide by the mean prediction, multiply by the `prior` of the classes, and renormalise, so many `times`."""
    tiny = torch.finfo(probabilities.dtype).tiny
    scaled = probabilities.clamp(min=tiny)
    for _ in range(times):
        scaled.mul_(prior / scaled.mean(0).clamp(min=tiny))
        scaled.div_(scaled.sum(1, keepdim=True))
    return scaled


def vote_through_plan(
    probabilities: Tensor, features: Tensor, sample: Tensor, plan: Plan, prior: Tensor, hops: int = 3
) -> Tensor:
    """Each image's probabilities after `hops` trips from the images to their clusters and back.

    The clusters hear the rows `sample` alone, so nothing has a row for each image and a column for each cluster.
    """
    own, shares = rebalance(probabilities, prior, REBALANCINGS), plan(features[sample]).softmax(1)
    means = F.normalize(shares.T, p=1)
    clusters = means @ own[sample]
    for _ in range(hops - 1):
        clusters = means @ rebalance((shares @ clusters).lerp_(own[sample], OWN_SAY), prior, REBALANCINGS)
    votes = rowwise(lambda some: plan(some).softmax(1) @ clusters, features)
    return rebalance(votes.lerp_(own, OWN_SAY), prior, REBALANCINGS)


def vote(probabilities: Tensor, clusters: Tensor, rule: Vote = "product") -> Tensor:
    """Each image's label: from its cluster's mean times its own, that mean alone, or the cluster's plurality."""
    ballots = probabilities
    if rule == "plurality":
        ballots = torch.zeros_like(probabilities).scatter_(1, probabilities.argmax(1, keepdim=True), 1)
    used, clusters = clusters.unique(return_inverse=True)
    totals = sum_by_group(ballots, clusters, len(used))
    if rule == "product":
        return totals[clusters].mul_(probabilities).argmax(1)
    return totals.argmax(1)[clusters]
