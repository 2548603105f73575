"""Labels on which three witnesses agree: the source model, the class names, and the likeness of the images."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.functional.clustering import nearest_others
from sfda_lightning.functional.priors import severely_shifted
from sfda_lightning.functional.teaching import likeness, overruled, taught_evidence

NAME_WEIGHT, CENTROID_WEIGHT, NEIGHBOUR_WEIGHT, SHARE_WEIGHT = 0.7, 45.0, 6.0, 0.6  # the source model's is 1
ROUNDS = 10
FEATURE_WEIGHT = 0.3  # of the source model's features beside the guide's, in the search for neighbours
OWN_SHARE = 0.3  # what the model's own statistics keep where the target's are better, in case that choice is wrong
FULL_CLASS = 10  # in a class with fewer images, likeness counts for less
MEANINGFUL_MARGIN, KNOWN_MARGIN = 1.5, 2.5  # logits by which the best name beats the generic captions
CLEAR_CERTAINTY, LEAST_CERTAINTY = 0.4, 0.2  # 1 is a sure class and 0 an even guess
RANK_POWER, MISREAD_SHARE, CLEAR_ODDS = 5, 0.1, 2.0


class Votes(NamedTuple):
    """A guide's logits for the class names, N x K, and for the best caption that fits any image, N."""

    names: Tensor
    generic: Tensor


class Agreement(NamedTuple):
    """What the witnesses agree on."""

    labels: Tensor  # N x K probabilities
    known: Tensor  # N; all true in a closed set
    names_set_aside: Literal["meaningless", "contradicted"] | None
    swapped: Tensor  # K; for each class whose name seems exchanged with another's, that class, and otherwise -1
    doubt: Tensor  # N; the chance that an image's label differs from what the evidence on that image alone says
    choices: Tensor  # the class that the source model gives each image, and in a second row the names', if they count


@torch.no_grad()
def consensus(
    logits: Tensor,
    renormalised: Tensor | None,
    embeddings: Tensor,
    votes: Votes | None = None,
    *,
    features: Tensor | None = None,
    allowed: Tensor | None = None,
    prior: Tensor | None = None,
    open_set: bool = False,
    given: Tensor | None = None,
) -> Agreement:
    """Soft labels for a whole target.

    Args:
        logits: The source model's, N x K, under its own BatchNorm statistics.
        renormalised: The same under the target's statistics, or None for a model without BatchNorm.
        embeddings: The guide's, N x D, neither centred nor scaled.
        votes: The guide's, if it reads the class names.
        features: The source model's, N x any width, from the same pass as `logits`.
        allowed: For each class, whether it may get an image. None is all.
        prior: The classes' shares, if they are known. A class with a share of 0 gets no image.
        open_set: Whether images may belong to none of the classes.
        given: Labels that overrule the witnesses: each image's class, K for an unknown image, or else -1.
    """
    with torch.autocast(logits.device.type, enabled=False):
        labels = torch.zeros_like(logits, dtype=torch.float32)
        swapped = torch.full(logits.shape[1:], -1, device=logits.device)
        allowed = allowed if prior is None else prior > 0
        present = (swapped < 0 if allowed is None else allowed.to(logits.device)).nonzero()[:, 0]
        shares = None if prior is None else (prior / prior.sum()).to(labels)[present]
        if renormalised is not None and severely_shifted(logits.float(), renormalised.float()):
            logits = renormalised.float().lerp(logits.float(), OWN_SHARE)
        source, points = logits.float()[:, present].log_softmax(1), F.normalize(embeddings.float(), dim=1)
        joint = points if features is None else torch.cat([points, FEATURE_WEIGHT * F.normalize(features.float())], 1)
        neighbours = nearest_others(joint)

        known = torch.ones_like(source[:, 0], dtype=torch.bool)
        names = torch.zeros_like(source)
        set_aside: Literal["meaningless", "contradicted"] | None = None
        if votes is not None:
            said = votes.names.float()[:, present]
            margins = said.amax(1) - votes.generic
            if open_set:
                named = _smoothed(margins, neighbours).maximum(margins) > KNOWN_MARGIN
                known = named | (_certainty(source, neighbours) > CLEAR_CERTAINTY)
            support = support_for_order(source[known], said[known])
            # High quantiles, because unknown images pull the mean down. In an open set they may be most.
            fitting = margins.quantile(0.75) >= MEANINGFUL_MARGIN or (
                open_set and margins.quantile(0.95) > KNOWN_MARGIN
            )
            if not fitting and support < CLEAR_ODDS:
                set_aside = "meaningless"
            elif support < -CLEAR_ODDS:
                set_aside = "contradicted"
            else:
                partners = swapped_pairs(source[known], said[known])
                names = said.maximum(said[:, partners])  # within a pair, the source model decides
                swapped[present] = torch.where(present[partners] == present, -1, present[partners])
        if open_set and (votes is None or set_aside):
            certainty = _certainty(source, neighbours)  # under a large shift it is low on known images too
            known = certainty >= (certainty.quantile(0.75) / 2).clamp(max=LEAST_CERTAINTY)

        taught = torch.full_like(known, -1, dtype=torch.long)
        alike = points if given is None else likeness(joint, neighbours)
        if given is not None:
            taught = torch.where((given >= 0) & (given < len(swapped)), torch.searchsorted(present, given), -1)
            if open_set:
                known = overruled(known.long(), 2, alike, given.where(given < 0, (taught >= 0).long())).bool()

        evidence = source + NAME_WEIGHT * names
        soft = evidence.softmax(1)
        if known.sum() > 1 and len(present) > 1:
            neighbours = neighbours if known.all() else nearest_others(joint[known])
            evidence[known], centred = _unbiased(source[known], names[known], points[known], neighbours, shares)
            soft[known] = refine(evidence[known], centred, neighbours, shares)
            if (taught >= 0).any():
                evidence[known] = taught_evidence(evidence[known], soft[known], alike[known], taught[known])
                soft[known] = refine(evidence[known], centred, neighbours, shares, taught[known])
        soft = _fixed(soft, taught)
        doubt = (1 - (evidence.softmax(1) * soft).sum(1)).masked_fill(taught >= 0, 0)
        choices = [source] if votes is None or set_aside else [source, names]
        chosen = present[torch.stack([each.argmax(1) for each in choices])]
        return Agreement(labels.index_copy_(1, present, soft), known, set_aside, swapped, doubt, chosen)


def _unbiased(
    source: Tensor, names: Tensor, points: Tensor, neighbours: Tensor, shares: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The evidence and the points. What all images share is bias in an even target, and the class in one of one."""
    found = refine(source + NAME_WEIGHT * names, points, neighbours).mean(0) if shares is None else shares
    evenness = (torch.special.entr(found).sum().exp() - 1) / (len(found) - 1)
    names, points = names - evenness * names.mean(0), F.normalize(points - evenness * points.mean(0), dim=1)
    return source + NAME_WEIGHT * names, points


def _fixed(labels: Tensor, given: Tensor | None) -> Tensor:
    if given is not None:
        labels[given >= 0] = F.one_hot(given[given >= 0], labels.shape[1]).to(labels)
    return labels


def refine(
    evidence: Tensor, points: Tensor, neighbours: Tensor, shares: Tensor | None = None, given: Tensor | None = None
) -> Tensor:
    """Rounds in which each image's `evidence` is joined by class centroids, its neighbours and the class shares."""
    labels = _fixed(evidence.softmax(1), given)
    for _ in range(ROUNDS):
        # An image is taken out of every centroid before it is compared with it, or it would confirm its own label.
        sums, others = labels.T @ points, (labels.sum(0) - labels).clamp_(min=0)
        products = points @ sums.T - labels
        lengths = (sums.square().sum(1) - labels * (2 * products + labels)).clamp_(min=0).add_(0.25).sqrt_()
        cosines = products.div_(lengths)
        cosines += ((labels * cosines).sum(1).mean() - cosines) / (others + 1)  # a rare class gets the typical cosine
        support = CENTROID_WEIGHT * cosines + NEIGHBOUR_WEIGHT * F.embedding_bag(neighbours, labels)
        support += SHARE_WEIGHT * ((labels.mean(0) if shares is None else shares) + 1e-4).log()
        trust = ((labels * others).sum(1, keepdim=True) / FULL_CLASS).clamp(max=1)
        labels = F.threshold((evidence + trust * support).softmax(1), 1e-12, 0)  # subnormal floats are slow
        labels = _fixed(labels, given)
    return labels


def support_for_order(source: Tensor, names: Tensor) -> Tensor:
    """The log odds that the names are in the classes' order and not shuffled. Each name in use is one trial.

    Even a poor source model ranks a name's class high on that name's images. After a shuffle, any rank is as likely.
    """
    said, count = names.argmax(1), source.shape[1]
    own = source.gather(1, said[:, None])
    half_ranks = (source < own).sum(1) + (source <= own).sum(1)  # integers, so that the sums are exact on any device
    sizes = said.bincount(minlength=count)
    ranks = torch.zeros_like(sizes).index_add_(0, said, half_ranks) / (2 * count * sizes.clamp(min=1))
    odds = MISREAD_SHARE + (1 - MISREAD_SHARE) * RANK_POWER * ranks ** (RANK_POWER - 1)
    return (sizes / (sizes + 3) * odds.log()).sum()  # a name with few images is a weak trial


def swapped_pairs(source: Tensor, names: Tensor) -> Tensor:
    """Each class's partner, or else itself. The source model gives most of each partner's images to the other."""
    said, count = names.argmax(1), source.shape[1]
    pairs, sizes = (said * count + source.argmax(1)).unique(return_counts=True)
    pairs = pairs[(2 * sizes > said.bincount(minlength=count)[pairs // count]) & (sizes >= 3)]
    classes = torch.arange(count, device=source.device)
    rivals = classes.index_put((pairs // count,), pairs % count)
    return torch.where(rivals[rivals] == classes, rivals, classes)


def _smoothed(values: Tensor, neighbours: Tensor) -> Tensor:
    return (values + sum(values[column] for column in neighbours.T)) / (1 + neighbours.shape[1])


def _certainty(source: Tensor, neighbours: Tensor) -> Tensor:
    """High where the source model is sure of one class on an image and on those around it."""
    probabilities = source.exp()
    for _ in range(3):
        probabilities = _smoothed(probabilities, neighbours)
    return 1 - torch.special.entr(probabilities).sum(1) / math.log(max(2, source.shape[1]))
