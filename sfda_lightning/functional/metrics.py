"""Accuracies. The target's labels reach only these, and the report.

torchmetrics is not used: it builds a K x K matrix, and one for each image on a Mac or under `deterministic=True`.
"""

from collections import Counter
from typing import Literal

import torch
from torch import Tensor

from sfda_lightning.functional.clustering import known_by_entropy, known_by_itself

Rejection = Literal["per-image", "two-means"]
OpenSet = bool | Rejection  # True is "per-image"
FEWEST_FOR_CHANCE = 6  # labelled images


def decide(logits: Tensor, open_set: OpenSet) -> Tensor:
    """The predicted classes. In an open set a rejected image gets the number of classes, for "unknown"."""
    if not open_set:
        return logits.argmax(1)
    known = known_by_entropy(logits) if open_set == "two-means" else known_by_itself(logits)
    return torch.where(known, logits.argmax(1), logits.shape[1])


def class_accuracies(predictions: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each class's accuracy, and NaN for a class without images."""
    return labels[predictions == labels].bincount(minlength=classes) / labels.bincount(minlength=classes)


def accuracies(predictions: Tensor, labels: Tensor, classes: int, open_set: OpenSet = False) -> dict[str, Tensor]:
    """Accuracy and mean class accuracy, and in an open set OS, OS*, the unknown class's accuracy and HOS."""
    per_class = class_accuracies(predictions, labels, classes + bool(open_set))
    metrics = {"accuracy": (predictions == labels).sum() / len(labels), "mean_class_accuracy": per_class.nanmean()}
    if open_set:
        known, unknown = per_class[:-1].nanmean(), per_class[-1]
        hos = 2 / (1 / known + 1 / unknown)
        metrics |= {"os": per_class.nanmean(), "os_star": known, "unknown": unknown, "hos": hos}
    return metrics


def order_note(predictions: Tensor, labels: Tensor, classes: list[str]) -> str | None:
    """A warning if the labels suggest that `classes` are not in the order of the logits.

    One sign is an accuracy no better than chance. The other is a chain: the model calls one class by another's name,
    and that other class by yet another name, or by the first one's.
    """
    rows = [pair for pair in zip(labels.tolist(), predictions.tolist(), strict=True) if 0 <= pair[0] < len(classes)]
    sizes, given = Counter(label for label, _ in rows), Counter(predicted for _, predicted in rows)
    renamed = {
        label: predicted
        for (label, predicted), count in Counter(rows).most_common()
        if label != predicted and count > max(sizes[label], given[predicted], 2) / 2
    }
    right = sum(label == predicted for label, predicted in rows)
    if chained := [label for label, predicted in renamed.items() if predicted in renamed]:
        pairs = (f"{classes[label]!r} as {classes[renamed[label]]!r}" for label in (chained[0], renamed[chained[0]]))
        sign = f"predicts most images of {', and of '.join(pairs)}"
    elif len(rows) >= FEWEST_FOR_CHANCE and right <= len(rows) / len(classes):
        sign = f"is right on {right:,} of {len(rows):,} labelled images, which is no better than chance"
    else:
        return None
    return f"The model {sign}. Check the labels, and that its class names are in the order of its logits."
