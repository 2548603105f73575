"""Losses. None waits on the device: a selection of images is a mask, never a smaller tensor."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the selected values, and zero if there are none."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def entropy(logits: Tensor) -> Tensor:
    """Each image's entropy, in nats."""
    log_probabilities = logits.log_softmax(1)
    return -(log_probabilities.exp() * log_probabilities).sum(1)


def _relative(prior: Tensor) -> Tensor:
    """Each class's share over an equal one. The floor keeps the penalty for an absent class finite."""
    return (len(prior) * prior).clamp(min=0.1)


def diversity(logits: Tensor, prior: Tensor | None = None) -> Tensor:
    """−H(mean p), which is least when the batch's predictions spread evenly, or its like for the shares `prior`."""
    log_mean = logits.log_softmax(1).logsumexp(0) - math.log(len(logits))
    return (log_mean.exp() * (log_mean if prior is None else log_mean - _relative(prior).log())).sum()


def masked_cross_entropy(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """The mean cross-entropy of the selected images."""
    return masked_mean(F.cross_entropy(logits, labels, reduction="none"), mask)


def even_guess(logits: Tensor, allowed: Tensor) -> Tensor:
    """Each image's cross-entropy against equal probabilities for the `allowed` classes."""
    return -(logits.log_softmax(1) * allowed).sum(1) / allowed.sum()


def attraction(probabilities: Tensor, neighbours: Tensor) -> Tensor:
    """−Σ_j p_i·S_j for each image, from B × K probabilities and its neighbours' B × n × K."""
    return -(probabilities * neighbours.sum(1)).sum(1)


def reciprocal_attraction(
    probabilities: Tensor, stored: Tensor, indices: Tensor, near: Tensor, further: Tensor, weak_affinity: float
) -> Tensor:
    """NRC's pull on each image, from the rows of `stored`: its own `indices`, B × n `near` it, B × n × n `further`.

    A neighbour that has the image among its own neighbours weighs 1. All others weigh `weak_affinity`.
    """
    mutual = (further == indices[:, None, None]).any(2, keepdim=True)
    direct, expanded = stored[near], weak_affinity * stored[further].sum(2)
    return attraction(probabilities, direct.where(mutual, weak_affinity * direct) + expanded)


def dispersion(probabilities: Tensor, prior: Tensor | None = None) -> Tensor:
    """The mean over i of Σ_{m ≠ i} p_i·p_m. With a `prior`, sharing a class costs the less the commoner it is."""
    overlap = probabilities * (probabilities.sum(0) - probabilities)
    return (overlap if prior is None else overlap / _relative(prior)).sum(1).mean()


def class_relationships(head_weight: Tensor, inter_weight: float = 1.0, coefficient: float | None = None) -> Tensor:
    """CRCo's A: ones on the diagonal, and elsewhere `inter_weight` times the rows' cosine or a fixed `coefficient`."""
    rows = F.normalize(head_weight, dim=1)
    between = rows @ rows.T if coefficient is None else rows.new_full((len(rows), len(rows)), coefficient)
    return (inter_weight * between).fill_diagonal_(1)


def related(
    probabilities: Tensor, head_weight: Tensor, inter_weight: float = 1.0, coefficient: float | None = None
) -> Tensor:
    """Each row of `probabilities` times `class_relationships`, without ever building that K x K matrix."""
    if coefficient is None:
        rows = F.normalize(head_weight, dim=1)
        between = probabilities @ rows @ rows.T - probabilities * rows.square().sum(1)
    else:
        between = coefficient * (probabilities.sum(1, keepdim=True) - probabilities)
    return probabilities + inter_weight * between


def info_nce(
    queries: Tensor, positives: Tensor, negatives: Tensor | None, temperature: float, excluded: Tensor | None = None
) -> Tensor:
    """InfoNCE on dot products. Without `negatives`, they are the other images' positives.

    The mask `excluded` has a row for each query, and takes some of the given `negatives` away from it.
    """
    matching = (queries * positives).sum(1, keepdim=True) / temperature
    if negatives is None:
        candidates = queries @ positives.T / temperature
    else:
        others = queries @ negatives.T / temperature
        candidates = torch.cat([matching, others if excluded is None else others.masked_fill(excluded, -torch.inf)], 1)
    return (candidates.logsumexp(1, keepdim=True) - matching).mean()


def nt_xent(first: Tensor, second: Tensor, mask: Tensor, temperature: float, cosine: bool = True) -> Tensor:
    """NT-Xent between two views' features, among the selected images alone. Fewer than two give zero.

    Their similarity is the `cosine`, or else the dot product.
    """
    features, selected = torch.cat([first, second]), mask.repeat(2)
    features = F.normalize(features, dim=1) if cosine else features
    similarities = features @ features.T / temperature
    itself = torch.eye(len(features), dtype=torch.bool, device=features.device)
    # A finite floor, because a row of -inf would put NaN in the gradient.
    candidates = similarities.masked_fill(itself | ~selected, torch.finfo(similarities.dtype).min)
    matching = similarities.diagonal(len(first)).repeat(2)
    return masked_mean(candidates.logsumexp(1) - matching, selected)
