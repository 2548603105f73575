"""Labels on which three witnesses agree: the source model, the class names, and the likeness of the images."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.functional.chunks import rowwise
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

SetAside = Literal["meaningless", "contradicted"] | None


class Votes(NamedTuple):
    """A guide's logits for the class names, N x K, and for the best caption that fits any image, N."""

    names: Tensor
    generic: Tensor


class Agreement(NamedTuple):
    """What the witnesses agree on."""

    labels: Tensor  # N x K probabilities
    known: Tensor  # N; all true in a closed set
    names_set_aside: SetAside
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
        swapped = torch.full(logits.shape[1:], -1, device=logits.device)
        allowed = allowed if prior is None else prior > 0
        present = (swapped < 0 if allowed is None else allowed.to(logits.device)).nonzero()[:, 0]
        shares = None if prior is None else (prior / prior.sum()).to(logits.device, torch.float32)[present]
        source = _better_reading(logits.float(), renormalised)[:, present].log_softmax(1)
        looks = _Looks(embeddings, features)
        neighbours = nearest_others(looks.joint())

        names, known, set_aside, partners = _hear_names(votes, present, source, neighbours, open_set)
        swapped[present] = torch.where(present[partners] == present, -1, present[partners])
        choices = present[torch.stack([each.argmax(1) for each in (source, names) if each is not None])]
        taught = torch.full_like(known, -1, dtype=torch.long)
        if given is not None:
            taught = torch.where((given >= 0) & (given < len(swapped)), torch.searchsorted(present, given), -1)
            if open_set:
                said = given.where(given < 0, (taught >= 0).long())
                known = overruled(known.long(), 2, looks.alike(neighbours), said).bool()

        # Each N x K or N x D tensor of a large target is a good part of the memory, so none is kept beyond its use.
        names_mean = 0.0 if names is None else NAME_WEIGHT * names[known].mean(0)
        evidence = source if names is None else source.add_(names, alpha=NAME_WEIGHT)
        del source, names
        if known.sum() > 1 and len(present) > 1:
            rows = slice(None) if known.all() else known  # a slice copies nothing
            near = neighbours if known.all() else nearest_others(looks.joint()[rows])
            # What all images share is bias in an even target, and the class in one of one.
            found = refine(evidence[rows], looks.centred(rows, 0), near).mean(0) if shares is None else shares
            evenness = (torch.special.entr(found).sum().exp() - 1) / (len(found) - 1)
            evidence[rows] -= evenness * names_mean
            agreed = refine(evidence[rows], looks.centred(rows, evenness), near, shares)
            if (taught >= 0).any():
                evidence[rows] = taught_evidence(evidence[rows], agreed, looks.alike(neighbours)[rows], taught[rows])
                del agreed
                agreed = refine(evidence[rows], looks.centred(rows, evenness), near, shares, taught[rows])
            soft = evidence.softmax(1).index_put_((known,), agreed)
        else:
            soft = evidence.softmax(1)
        soft = _fixed(soft, taught)
        doubt = rowwise(lambda alone, joined: 1 - (alone.softmax(1) * joined).sum(1), evidence, soft)
        labels = soft.new_zeros(logits.shape).index_copy_(1, present, soft)
        return Agreement(labels, known, set_aside, swapped, doubt.masked_fill(taught >= 0, 0), choices)


class _Looks(NamedTuple):
    """How the images look to the guide and to the source model."""

    embeddings: Tensor
    features: Tensor | None

    def joint(self) -> Tensor:
        def beside(*parts: Tensor) -> Tensor:
            weighted = zip((1, FEATURE_WEIGHT), parts, strict=False)
            return torch.cat([weight * F.normalize(part.float()) for weight, part in weighted], 1)

        return rowwise(beside, *(part for part in self if part is not None))

    def alike(self, neighbours: Tensor) -> Tensor:
        return likeness(joint := self.joint(), neighbours, out=joint)

    def centred(self, rows: Tensor | slice, share: Tensor | float) -> Tensor:
        """The guide's unit embeddings of these `rows`, less a `share` of their mean."""
        points = F.normalize(self.embeddings[rows].float())
        return rowwise(F.normalize, points.sub_(share * points.mean(0)), out=points)


def _better_reading(logits: Tensor, renormalised: Tensor | None) -> Tensor:
    if renormalised is not None and severely_shifted(logits, renormalised.float()):
        return renormalised.float().lerp(logits, OWN_SHARE)
    return logits


def _hear_names(
    votes: Votes | None, present: Tensor, source: Tensor, neighbours: Tensor, open_set: bool
) -> tuple[Tensor | None, Tensor, SetAside, Tensor]:
    """The names' logits if they count, which images are known, why the names do not count, and `swapped_pairs`."""
    known = torch.ones_like(source[:, 0], dtype=torch.bool)
    set_aside: SetAside = None
    if votes is not None:
        said = votes.names.float()[:, present]
        margins = said.amax(1) - votes.generic
        if open_set:
            named = _smoothed(margins, neighbours).maximum(margins) > KNOWN_MARGIN
            known = named | (_certainty(source, neighbours) > CLEAR_CERTAINTY)
        support = support_for_order(source[known], said[known])
        # High quantiles, because unknown images pull the mean down. In an open set they may be most.
        fitting = margins.quantile(0.75) >= MEANINGFUL_MARGIN or (open_set and margins.quantile(0.95) > KNOWN_MARGIN)
        if not fitting and support < CLEAR_ODDS:
            set_aside = "meaningless"
        elif support < -CLEAR_ODDS:
            set_aside = "contradicted"
        else:
            partners = swapped_pairs(source[known], said[known])
            return said.maximum(said[:, partners]), known, None, partners  # within a pair, the source model decides
    if open_set:
        certainty = _certainty(source, neighbours)  # under a large shift it is low on known images too
        known = certainty >= (certainty.quantile(0.75) / 2).clamp(max=LEAST_CERTAINTY)
    return None, known, set_aside, torch.arange(len(present), device=present.device)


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
        labels = _fixed(_round(labels, evidence, points, neighbours, shares), given)
    return labels


def _round(labels: Tensor, evidence: Tensor, points: Tensor, neighbours: Tensor, shares: Tensor | None) -> Tensor:
    sums, masses = labels.T @ points, labels.sum(0)
    tilt = SHARE_WEIGHT * ((masses / len(labels) if shares is None else shares) + 1e-4).log()

    def to_centroids(own: Tensor, points: Tensor) -> Tensor:
        # An image is taken out of every centroid before it is compared with it, or it would confirm its own label.
        products = points @ sums.T - own
        return products / (sums.square().sum(1) - own * (2 * products + own)).clamp_(min=0).add_(0.25).sqrt_()

    cosines = rowwise(to_centroids, labels, points)
    typical = rowwise(torch.linalg.vecdot, labels, cosines).mean()

    def relabel(own: Tensor, cosines: Tensor, evidence: Tensor, neighbours: Tensor) -> Tensor:
        others = (masses - own).clamp_(min=0)
        cosines = cosines + (typical - cosines) / (others + 1)  # a rare class gets the typical cosine
        support = CENTROID_WEIGHT * cosines + NEIGHBOUR_WEIGHT * F.embedding_bag(neighbours, labels) + tilt
        trust = ((own * others).sum(1, keepdim=True) / FULL_CLASS).clamp(max=1)
        return F.threshold((evidence + trust * support).softmax(1), 1e-12, 0)  # subnormal floats are slow

    return rowwise(relabel, labels, cosines, evidence, neighbours, out=cosines)


def support_for_order(source: Tensor, names: Tensor) -> Tensor:
    """The log odds that the names are in the classes' order and not shuffled. Each name in use is one trial.

    Even a poor source model ranks a name's class high on that name's images. After a shuffle, any rank is as likely.
    """
    said, count = names.argmax(1), source.shape[1]
    own = source.gather(1, said[:, None])
    # Integers, so that the sums are exact on any device.
    half_ranks = rowwise(lambda every, own: (every < own).sum(1) + (every <= own).sum(1), source, own)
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
