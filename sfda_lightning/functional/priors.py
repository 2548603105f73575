"""Estimating which classes a target holds, and in which shares, without labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.functional.clustering import class_centroids, nearest_centroid, nearest_neighbours, sum_by_group
from sfda_lightning.functional.scores import effective_number

QUERIES = 1024  # images whose neighbour is looked up, so that the cost grows with N and not N²
CHUNK = 64
CLEAR_GAIN, CLEAR_LOSS = 0.02, 0.05  # in the mean top probability
COLLAPSE = 3  # times fewer classes predicted
MOST_EXPLAINED = 0.3  # more unevenness than this is believed of any model
FEWEST_PER_CLASS = 5  # in a smaller set classes are uneven by chance, and neighbours differ for a good model too


def evident_shares(features: Tensor, probabilities: Tensor, rounds: int = 2) -> Tensor:
    """Each class's share of the centroid labels, after dropping the centroids that only split another class.

    An absent class still gets a centroid, from the model's mistakes. It gives itself away: its own images put more
    probability on the class of the centroid next to it.
    """
    shares = features.new_zeros(probabilities.shape[1])
    predicted = probabilities.argmax(1).unique()  # only these get a centroid, so no matrix grows with K x K
    features, probabilities, count = F.normalize(features, dim=1), probabilities[:, predicted], len(predicted)
    classes, kept = torch.arange(count, device=features.device), None
    while True:
        labels = nearest_centroid(features, class_centroids(features, probabilities, kept, rounds))
        sizes, votes = torch.bincount(labels, minlength=count), sum_by_group(probabilities, labels, count)
        means = F.normalize(sum_by_group(features, labels, count), dim=1)
        nearest = (means @ means.T).masked_fill_(sizes == 0, -torch.inf).fill_diagonal_(-torch.inf).argmax(1)
        splits = (sizes > 0) & (sizes[nearest] > 0) & (votes[classes, nearest] > votes[classes, classes])
        kept = (sizes > 0) & ~splits
        if not splits.any() or not kept.any():
            return shares.index_copy_(0, predicted, sizes / len(features))


def severely_shifted(logits: Tensor, renormalised: Tensor) -> bool:
    """Whether the model needs the target's BatchNorm statistics, under which it gives the logits `renormalised`.

    It does if they make it clearly more confident. A model that is right to predict only a few classes gets far less
    confident, because those statistics remove what the images share. If it does not, the few classes were a collapse.
    """
    confidence, new_confidence = (each.softmax(1).amax(1).mean() for each in (logits, renormalised))
    classes, new_classes = (effective_number(each.argmax(1).bincount()) for each in (logits, renormalised))
    margin = -CLEAR_LOSS if new_classes > COLLAPSE * classes else CLEAR_GAIN
    return bool(new_confidence > confidence + margin)


def doubt(features: Tensor, predictions: Tensor) -> Tensor:
    """The share of images whose nearest neighbour has another prediction: a stand-in for the error rate."""
    if len(features) < 2:
        return features.new_zeros(())
    features = F.normalize(features, dim=1)
    queries = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:QUERIES].to(features.device)
    neighbours = torch.cat([nearest_neighbours(features, chunk, 1)[:, 0] for chunk in queries.split(CHUNK)])
    return (predictions[neighbours] != predictions[queries]).float().mean()


def unevenness(shares: Tensor) -> Tensor:
    """The share of the images that would have to change class to make all classes equal."""
    return (shares - 1 / len(shares)).abs().sum() / 2


def could_be_even(shares: Tensor, features: Tensor, predictions: Tensor) -> bool:
    """Whether the model's mistakes are enough to explain how far `shares` are from equal."""
    enough = len(features) >= FEWEST_PER_CLASS * len(shares)
    return enough and bool(unevenness(shares) <= doubt(features, predictions).clamp(max=MOST_EXPLAINED))
