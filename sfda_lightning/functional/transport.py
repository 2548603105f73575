"""EBPR's pseudo-labels: clusters by optimal transport, then a vote in each."""

import warnings
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.functional.clustering import CHUNK, sum_by_group

Vote = Literal["product", "cluster", "plurality"]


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


def transport_clusters(
    features: Tensor,
    sample: Tensor,
    rows: Tensor,
    masses: Tensor,
    epsilon: float = 0.05,
    balance: float = 0.05,
    rounds: int = 3,
) -> Tensor:
    """Each unit feature's cluster. The head's rows and potentials are fitted on `sample`, which bounds the plan."""
    for remaining in reversed(range(rounds)):
        cost, mean_energy = transport_cost(sample, rows, epsilon)
        potentials = cluster_potentials(cost, masses, epsilon, balance)
        if remaining:
            sums = sum_by_group(sample, (potentials - cost).argmax(1), len(rows))
            rows = torch.where(sums.any(1, keepdim=True), F.normalize(sums, dim=1), rows)
    costs = (transport_cost(chunk, rows, epsilon, mean_energy)[0] for chunk in features.split(CHUNK))
    return torch.cat([(potentials - cost).argmax(1) for cost in costs])


def rebalance(probabilities: Tensor, prior: Tensor) -> Tensor:
    """Divide by the mean prediction, multiply by the `prior` of the classes, and renormalise."""
    tiny = torch.finfo(probabilities.dtype).tiny
    scaled = probabilities.clamp(min=tiny).mul_(prior / probabilities.mean(0).clamp(min=tiny))
    return scaled.div_(scaled.sum(1, keepdim=True))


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
