"""Scores that need no labels. None of them can see a permutation of the classes that the source model shares."""

import torch
import torch.nn.functional as F
from torch import Tensor

SAMPLE_SIZE = 10_000  # of the images that k-means clusters


def effective_number(counts: Tensor) -> Tensor:
    """exp H: the number of equally frequent classes that would spread as these counts or shares do."""
    return torch.special.entr(counts / counts.sum()).sum().exp()


def v_measure(features: Tensor, predictions: Tensor, classes: int) -> float:
    """How well the predictions match k-means clusters of the unit features, from 0 to 1, on a fixed sample."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import v_measure_score

    sample = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:SAMPLE_SIZE]
    points = F.normalize(features[sample], dim=1).cpu()
    means = KMeans(min(classes, len(points.unique(dim=0))), n_init=1, max_iter=20, random_state=0)
    return float(v_measure_score(predictions[sample].cpu().numpy(), means.fit_predict(points.numpy())))


def label_free_scores(features: Tensor, logits: Tensor, source_logits: Tensor) -> dict[str, float]:
    """V-measure, the effective number of classes, agreement with the source model, and mean confidence."""
    probabilities = logits.softmax(1)
    confidences, predictions = probabilities.max(1)
    return {
        "v_measure": v_measure(features, predictions, logits.shape[1]),
        "effective_classes": float(effective_number(probabilities.mean(0))),
        "source_agreement": float((predictions == source_logits.argmax(1)).float().mean()),
        "confidence": float(confidences.mean()),
    }
