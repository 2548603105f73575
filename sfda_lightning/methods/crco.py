"""CRCo: Zhang, Wang and He, "Class Relationship Embedded Learning for Source-Free UDA", CVPR 2023."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.callbacks import EMATeacher, FixedStatistics, MemoryBank, Prototypes, Queue
from sfda_lightning.functional.losses import class_relationships, info_nce, related
from sfda_lightning.methods.aad import attract_and_disperse
from sfda_lightning.methods.base import Method
from sfda_lightning.methods.shot import information_maximisation
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_choice, check_positive
from sfda_lightning.outputs import Outputs, Step

VIEWS = ("weak", "strong", "strong2")


class CRCo(Method):
    """A baseline, plus two contrastive losses on a similarity that knows how the source's classes relate.

    Its authors train for 15,000 steps. So that a few hundred will do, the defaults have a quicker teacher, a heavier
    baseline and a higher, constant rate than their code. `CRCo(model, **CRCo.PAPER)` has their paper's losses.

    Args:
        model: The source model.
        baseline: "im", "aad", or None for none.
        baseline_weight: The baseline's weight.
        caco_weight: The weight of CR-CACo, the class-aware loss. 0 turns it off.
        idco_weight: The weight of CR-IDCo, the instance discrimination loss. 0 turns it off.
        caco_temperature: CR-CACo's temperature.
        caco_views: The student's views that CR-CACo trains.
        confidence: CR-CACo uses an image when the teacher's top probability on its weak view is at least this.
            None is 0.95, or 0 with a guide, whose labels do not rest on the teacher.
        labels_from: The prototype nearest to the "student"'s or the "teacher"'s weak feature, or the teacher's
            "prediction".
        refresh_every: Steps between new prototypes. None is each epoch.
        idco_temperature: CR-IDCo's temperature.
        idco_pairs: CR-IDCo's (student, teacher) pairs of views.
        queue_size: How many of the teacher's earlier outputs are negatives. None takes the rest of the batch.
        similarity: "relationship" is pᵀAq. "features" makes CR-CACo plain cross-entropy and CR-IDCo a cosine.
        inter_weight: Multiplies A off its diagonal.
        inter_coefficient: A fixed value in place of the cosines off A's diagonal.
        teacher_momentum: The share of itself that the teacher keeps at each step.
        neighbours: For the AaD baseline; see `AaD`.
        beta: For the AaD baseline; see `AaD`.
        decay_power: See `ClassifierModule`. Under "sgd", except in an open set, None is 0 and an `lr` of None is 0.03.
        options: See `Method`.
    """

    PAPER: ClassVar[dict[str, Any]] = {
        "baseline_weight": 1.0,
        "idco_weight": 1.0,
        "idco_temperature": 0.07,
        "idco_pairs": [("strong", "strong2")],
        "queue_size": None,
        "labels_from": "teacher",
        "caco_views": ["strong"],
        "teacher_momentum": 0.99,
    }
    source_head: Tensor

    def __init__(
        self,
        model: Classifier | str | Path,
        baseline: Literal["im", "aad"] | None = "im",
        *,
        baseline_weight: float = 1.0,
        caco_weight: float = 1.0,
        idco_weight: float = 0.5,
        caco_temperature: float = 0.07,
        caco_views: Sequence[str] = ("strong", "strong2"),
        confidence: float | None = None,
        labels_from: Literal["student", "teacher", "prediction"] = "student",
        refresh_every: int | None = None,
        idco_temperature: float = 0.14,
        idco_pairs: Sequence[tuple[str, str]] = (("strong", "weak"), ("strong", "strong2"), ("weak", "strong")),
        queue_size: int | None = 512,
        similarity: Literal["relationship", "features"] = "relationship",
        inter_weight: float = 1.0,
        inter_coefficient: float | None = None,
        teacher_momentum: float = 0.9,
        neighbours: int = 3,
        beta: float = 2.0,
        decay_power: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.decay_power = decay_power  # type: ignore[assignment]
        check_choice("baseline", baseline, ("im", "aad", None))
        check_choice("labels_from", labels_from, ("student", "teacher", "prediction"))
        check_choice("similarity", similarity, ("relationship", "features"))
        check_positive(caco_temperature=caco_temperature, idco_temperature=idco_temperature, neighbours=neighbours)
        for view in (*caco_views, *(view for pair in idco_pairs for view in pair)):
            check_choice("A view", view, VIEWS)
        if not (baseline or caco_weight or idco_weight):
            raise ValueError("With no baseline and both losses off, CRCo has nothing to train on.")
        self.baseline, self.baseline_weight, self.neighbours, self.beta = baseline, baseline_weight, neighbours, beta
        self.caco_weight, self.caco_temperature = caco_weight, caco_temperature
        self.caco_views, self.confidence, self.labels_from = caco_views if caco_weight else (), confidence, labels_from
        self.idco_weight, self.idco_temperature = idco_weight, idco_temperature
        self.idco_pairs, self.queued = idco_pairs if idco_weight else (), bool(idco_weight) and queue_size is not None
        self.on_features = similarity == "features"
        self.inter_weight, self.inter_coefficient = inter_weight, inter_coefficient
        self.register_buffer("source_head", self.model.head.weight.detach().clone())

        student = {"weak", *self.caco_views, *(view for view, _ in self.idco_pairs)}
        teacher = {"weak", *(view for _, view in self.idco_pairs), *["strong"] * self.queued}
        self.student_views = tuple(view for view in VIEWS if view in student)
        self.teacher_views = tuple(view for view in VIEWS if view in teacher)
        self.teacher, self.statistics = EMATeacher(teacher_momentum), FixedStatistics()
        if baseline == "aad":
            self.bank = MemoryBank()
        if caco_weight and labels_from != "prediction":
            self.labels = Prototypes(refresh_every)
        if idco_weight and queue_size is not None:
            self.weak_queue, self.strong_queue = Queue("weak", queue_size), Queue("strong", queue_size)
        self._resolve_defaults()  # so that its rates can be read before a fit

    def defaults(self) -> dict[str, Any]:
        # The high rate was chosen for SGD. In an open set it would make the unknown images pass for known.
        high_rate = self.optimizer == "sgd" and self.setting != "open"
        rates = {"lr": 0.03, "decay_power": 0.0} if high_rate else {"decay_power": 0.75}
        return super().defaults() | rates | {"confidence": 0.0 if self.guided else 0.95}

    @property
    def relationships(self) -> Tensor:
        """The matrix A, from the source model's head."""
        return self.relationships_among(slice(None))

    def relationships_among(self, classes: Tensor | slice) -> Tensor:
        """A's rows and columns for some of the classes."""
        return class_relationships(self.source_head[classes], self.inter_weight, self.inter_coefficient)

    def loss(self, step: Step) -> dict[str, Tensor]:
        terms = {name: self.baseline_weight * term for name, term in self._baseline(step.student["weak"]).items()}
        if self.caco_views:
            terms["caco"] = self.caco_weight * self._class_aware(step)
        if self.idco_pairs:
            pairs = [self._instance(step, *pair) for pair in self.idco_pairs]
            terms["idco"] = self.idco_weight * torch.stack(pairs).mean()
        return terms

    def _baseline(self, weak: Outputs) -> dict[str, Tensor]:
        if self.baseline == "aad":
            return attract_and_disperse(self, weak, self.bank, self.neighbours, self.beta)
        return information_maximisation(self, weak) if self.baseline == "im" else {}

    def _class_aware(self, step: Step) -> Tensor:
        probabilities = step.teacher["weak"].probabilities
        if self.labels_from == "prediction":
            labels = (probabilities * self.census.present).argmax(1)
        else:
            labels = self.labels.of((step.student if self.labels_from == "student" else step.teacher)["weak"])
        selected = (probabilities.amax(1) >= (self.confidence or 0)) & self.census.known[step.indices]
        losses = []
        for view in self.caco_views:
            strong = step.student[view]
            # The similarity of p to each class's one-hot vector is the vector Ap.
            scores = strong.logits if self.on_features else self._query(strong) / self.caco_temperature
            losses.append(F.cross_entropy(scores, labels, reduction="none") * selected)
        return torch.stack(losses).mean()  # over the whole batch, so that a few confident images weigh little

    def _instance(self, step: Step, student_view: str, teacher_view: str) -> Tensor:
        negatives = None
        if self.queued:
            negatives = self._key((self.weak_queue if teacher_view == "weak" else self.strong_queue).outputs)
        queries, positives = self._query(step.student[student_view]), self._key(step.teacher[teacher_view])
        return info_nce(queries, positives, negatives, self.idco_temperature)

    def _key(self, outputs: Outputs) -> Tensor:
        return F.normalize(outputs.features, dim=1) if self.on_features else outputs.probabilities

    def _query(self, outputs: Outputs) -> Tensor:
        """The vector whose dot product with a key is their similarity."""
        if self.on_features:
            return self._key(outputs)
        return related(outputs.probabilities, self.source_head, self.inter_weight, self.inter_coefficient)
