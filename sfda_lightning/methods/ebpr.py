"""EBPR: "Energy-Based Pseudo-Label Refining for Source-free Domain Adaptation"."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from sfda_lightning.callbacks import EnergyThreshold, FixedStatistics, PseudoLabels, TargetStatistics, TransportLabels
from sfda_lightning.callbacks.threshold import ClassEnergy
from sfda_lightning.callbacks.transport import LEAST_REFRESHES, Features
from sfda_lightning.functional.losses import masked_cross_entropy, masked_mean, nt_xent
from sfda_lightning.functional.transport import Vote
from sfda_lightning.methods.base import Method
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_choice, check_positive
from sfda_lightning.outputs import Outputs, Step


class EBPR(Method):
    """Cross-entropy on the images whose energy marks their label as reliable, and contrast between two views.

    `EBPR(model, **EBPR.PAPER)` is as near to the paper's text as can be run.

    Args:
        model: The source model.
        pgtc: Whether labels come from transport clusters. Otherwise they are the predictions.
        aet: Whether the energy threshold picks the reliable images. Otherwise all are.
        ect_weight: The weight of the contrast, the paper's ρ. 0 turns ECT off.
        contrast: What ECT compares: the "predictions" of the whole batch, or the features of its "hard" images.
        temperature: ECT's temperature.
        label_views: The views that the cross-entropy trains.
        refresh_every: Steps between relabellings. None is each epoch, and at least ten times in the run.
        target_statistics: Whether BatchNorm takes the target's statistics before the first labels.
        features: What is clustered: the "backbone"'s features, centred and partly whitened, or the "bottleneck"'s.
        clusters_per_class: The rows of the transport head that start near each class's mean. None is 6.
        random_clusters: Start the head from this many random rows instead.
        rounds: How often transport is solved. The rows move to their members' means in between.
        epsilon: The transport's regularisation.
        balance: The weight that keeps clusters equal in size. None is `epsilon`, and infinity makes them equal.
        vote: Through the whole "plan", which is what None means. Or within each image's one cluster: the "product" of
            its mean and the image's own prediction, that "cluster" mean alone, or its "plurality".
        hops: How often the vote "plan" goes from the images to their clusters and back.
        vote_momentum: The share of their last value that those votes keep at each refresh.
        require_agreement: Whether an image is hard when its own prediction differs from its label.
        class_energy: A class's energy is the mean of its "images"' energies, or the log-sum-exp of its "logits".
        threshold_scale: Multiplies the thresholds, so a lower one makes more images reliable.
        threshold_momentum: The share of their last value that the thresholds keep at each refresh.
        options: See `Method`. Under "sgd", except in an open set, an `lr` of None is 0.03.
    """

    PAPER: ClassVar[dict[str, Any]] = {
        "target_statistics": False,
        "features": "bottleneck",
        "random_clusters": 128,
        "rounds": 1,
        "epsilon": 0.05,
        "balance": float("inf"),
        "vote": "plurality",
        "class_energy": "logits",
        "threshold_scale": 1.0,
        "label_views": ["weak"],
        "contrast": "hard",
        "temperature": 0.1,
        "optimizer": "adam",
    }
    student_views = ("weak", "strong")

    def __init__(
        self,
        model: Classifier | str | Path,
        *,
        pgtc: bool = True,
        aet: bool = True,
        ect_weight: float = 0.8,
        contrast: Literal["predictions", "hard"] = "predictions",
        temperature: float = 0.2,
        label_views: Sequence[str] = ("weak", "strong"),
        refresh_every: int | None = None,
        target_statistics: bool = True,
        features: Features = "backbone",
        clusters_per_class: int | None = None,
        random_clusters: int | None = None,
        rounds: int = 3,
        epsilon: float = 0.06,
        balance: float | None = None,
        vote: Vote | None = None,
        hops: int = 3,
        vote_momentum: float = 0.5,
        require_agreement: bool = False,
        class_energy: ClassEnergy = "images",
        threshold_scale: float = 0.85,
        threshold_momentum: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        check_choice("contrast", contrast, ("predictions", "hard"))
        check_positive(temperature=temperature)
        for view in label_views or [""]:
            check_choice("A label view", view, self.student_views)
        self.aet, self.ect_weight, self.temperature, self.label_views = aet, ect_weight, temperature, label_views
        self.contrast = contrast
        self.statistics = TargetStatistics() if target_statistics else FixedStatistics()
        if pgtc:
            self.labels: PseudoLabels = TransportLabels(
                refresh_every,
                clusters_per_class=clusters_per_class,
                random_clusters=random_clusters,
                rounds=rounds,
                epsilon=epsilon,
                balance=balance,
                vote=vote,
                require_agreement=require_agreement,
                features=features,
                hops=hops,
                vote_momentum=vote_momentum,
            )
        else:
            self.labels = PseudoLabels(refresh_every, LEAST_REFRESHES)
        if aet:
            self.threshold = EnergyThreshold(threshold_momentum, threshold_scale, class_energy)

    def defaults(self) -> dict[str, Any]:
        # The high rate was chosen for SGD. In an open set it would make the unknown images pass for known.
        return super().defaults() | ({"lr": 0.03} if self.optimizer == "sgd" and self.setting != "open" else {})

    def loss(self, step: Step) -> dict[str, Tensor]:
        weak, strong = step.student["weak"], step.student["strong"]
        labels = self.labels.of(weak)
        reliable = (self.threshold.reliable if self.aet else self.labels.usable)[step.indices]
        # The model's energy says nothing about a guide's labels, so all of them are taught.
        taught = self.labels.usable[step.indices] if self.guided else reliable
        by_view = [masked_cross_entropy(step.student[view].logits, labels, taught) for view in self.label_views]
        terms = {"pseudo_label": torch.stack(by_view).mean()}
        if self.ect_weight:
            terms["ect"] = self.ect_weight * self._contrast(weak, strong, reliable)
        return terms

    def _contrast(self, weak: Outputs, strong: Outputs, reliable: Tensor) -> Tensor:
        if self.contrast == "hard":
            return nt_xent(weak.features, strong.features, ~reliable, self.temperature)
        first, second, known = weak.probabilities, strong.probabilities, self.census.known[weak.indices]
        if self.spreads and not self.census.uneven:
            return nt_xent(first, second, known, self.temperature, cosine=False)
        # Pushing other images' predictions away would spread them evenly over the classes, so only the pull stays.
        return masked_mean(1 - (first * second).sum(1), known) / self.temperature
