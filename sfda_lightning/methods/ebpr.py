"""EBPR: "Energy-Based Pseudo-Label Refining for Source-free Domain Adaptation"."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from sfda_lightning.callbacks import EnergyThreshold, FixedStatistics, PseudoLabels, TransportLabels
from sfda_lightning.callbacks.transport import LEAST_REFRESHES
from sfda_lightning.functional.losses import masked_cross_entropy, nt_xent
from sfda_lightning.functional.transport import Vote
from sfda_lightning.methods.base import Method
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_choice, check_positive
from sfda_lightning.outputs import Step


class EBPR(Method):
    """Cross-entropy on the images whose energy marks their label as reliable, and contrast on the hard ones.

    `EBPR(model, **EBPR.PAPER)` is as near to the paper's text as can be run.

    Args:
        model: The source model.
        pgtc: Whether labels come from transport clusters. Otherwise they are the predictions.
        aet: Whether the energy threshold picks the reliable images. Otherwise all are.
        ect_weight: The weight of the contrast on hard images, the paper's ρ. 0 turns ECT off.
        temperature: ECT's temperature.
        label_views: The views that the cross-entropy trains.
        refresh_every: Steps between relabellings. None is each epoch, and at least ten times in the run.
        clusters_per_class: The rows of the transport head that start near each class's mean. None is 4.
        random_clusters: Start the head from this many random rows instead.
        rounds: How often transport is solved. The rows move to their members' means in between.
        epsilon: The transport's regularisation.
        balance: The weight that keeps clusters equal in size. None is `epsilon`, and infinity makes them equal.
        vote: "product" of the cluster's mean and the image's own prediction, that "cluster" mean alone, or "plurality".
            None is "product".
        require_agreement: Whether an image is hard when its own prediction differs from its label.
        threshold_momentum: The share of their last value that the thresholds keep at each refresh.
        options: See `Method`.
    """

    PAPER: ClassVar[dict[str, Any]] = {
        "random_clusters": 128,
        "rounds": 1,
        "balance": float("inf"),
        "vote": "plurality",
        "label_views": ["weak"],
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
        temperature: float = 0.1,
        label_views: Sequence[str] = ("weak", "strong"),
        refresh_every: int | None = None,
        clusters_per_class: int | None = None,
        random_clusters: int | None = None,
        rounds: int = 3,
        epsilon: float = 0.05,
        balance: float | None = None,
        vote: Vote | None = None,
        require_agreement: bool = False,
        threshold_momentum: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        check_positive(temperature=temperature)
        for view in label_views or [""]:
            check_choice("A label view", view, self.student_views)
        self.aet, self.ect_weight, self.temperature, self.label_views = aet, ect_weight, temperature, label_views
        self.statistics = FixedStatistics()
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
            )
        else:
            self.labels = PseudoLabels(refresh_every, LEAST_REFRESHES)
        if aet:
            self.threshold = EnergyThreshold(threshold_momentum)

    def loss(self, step: Step) -> dict[str, Tensor]:
        weak, strong = step.student["weak"], step.student["strong"]
        labels = self.labels.of(weak)
        reliable = (self.threshold.reliable if self.aet else self.labels.usable)[step.indices]
        # The model's energy says nothing about a guide's labels, so it then only picks the images for the contrast.
        taught = self.labels.usable[step.indices] if self.guided else reliable
        by_view = [masked_cross_entropy(step.student[view].logits, labels, taught) for view in self.label_views]
        terms = {"pseudo_label": torch.stack(by_view).mean()}
        if self.ect_weight:
            terms["ect"] = self.ect_weight * nt_xent(weak.features, strong.features, ~reliable, self.temperature)
        return terms
