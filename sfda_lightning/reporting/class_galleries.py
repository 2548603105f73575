"""A gallery of each predicted class, within a budget that keeps the page small."""

import math

import torch

from sfda_lightning.reporting.blocks import ClassGalleries, ClassGallery
from sfda_lightning.reporting.comparison import Comparison, highest

PLACES = 8  # the most thumbnails of one class
THUMBNAILS = 2000  # the most of all classes together
PIXELS = THUMBNAILS * 64**2  # in those, so that fewer thumbnails can be larger
LARGEST_SIDE = 128


def class_galleries(both: Comparison) -> ClassGalleries:
    counts, predictions = both.after.counts, both.after.predictions
    predicted = int(counts.count_nonzero())
    classes = highest(counts, min(predicted, THUMBNAILS)).tolist()
    places = min(PLACES, THUMBNAILS // len(classes))
    side = min(LARGEST_SIDE, math.isqrt(PIXELS // (places * len(classes))))
    # An unknown image is the more doubtful, the better a known class fits it.
    certainty = torch.where(predictions < len(both.classes), both.after.confidences, -both.after.confidences)
    galleries = []
    for number in classes:
        members = ((predictions == number) & both.shown).nonzero().flatten()
        parts = _typical_and_least_certain(members[highest(certainty[members])].tolist(), places)
        typical, least_certain = ([both.card(at, side) for at in part] for part in parts)
        galleries.append(ClassGallery(both.names[number], int(counts[number]), typical, least_certain))
    title = "Each class after adaptation, with its number of images"
    if len(classes) < predicted:
        title += f": the largest {len(classes):,} of {predicted:,}"
    return ClassGalleries("class_galleries", title, galleries, places, side)


def _typical_and_least_certain(ranked: list[int], places: int) -> tuple[list[int], list[int]]:
    """The typical images are spread evenly over the ranks of certainty: the most certain would flatter the class."""
    places = min(places, len(ranked))
    typical, rest = places - places // 2, len(ranked) - places // 2
    return [ranked[(2 * at + 1) * rest // (2 * typical)] for at in range(typical)], ranked[rest:]
