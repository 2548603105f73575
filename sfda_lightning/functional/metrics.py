"""Accuracies. The target's labels reach only these, and the report."""

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy

from sfda_lightning.functional.clustering import known_by_entropy


def decide(logits: Tensor, open_set: bool) -> Tensor:
    """The predicted classes. In an open set the high-entropy group gets the number of classes, for "unknown"."""
    predictions = logits.argmax(1)
    return torch.where(known_by_entropy(logits), predictions, logits.shape[1]) if open_set else predictions


def class_accuracies(predictions: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each class's accuracy, and NaN for a class without images, which torchmetrics would count as zero."""
    accuracies = multiclass_accuracy(predictions, labels, classes, average=None)
    return accuracies.masked_fill(torch.bincount(labels, minlength=classes) == 0, torch.nan)


def accuracies(predictions: Tensor, labels: Tensor, classes: int, open_set: bool = False) -> dict[str, Tensor]:
    """Accuracy and mean class accuracy, and in an open set OS, OS*, the unknown class's accuracy and HOS."""
    per_class = class_accuracies(predictions, labels, classes + open_set)
    metrics = {
        "accuracy": multiclass_accuracy(predictions, labels, classes + open_set, average="micro"),
        "mean_class_accuracy": per_class.nanmean(),
    }
    if open_set:
        known, unknown = per_class[:-1].nanmean(), per_class[-1]
        hos = 2 / (1 / known + 1 / unknown)
        metrics |= {"os": per_class.nanmean(), "os_star": known, "unknown": unknown, "hos": hos}
    return metrics
