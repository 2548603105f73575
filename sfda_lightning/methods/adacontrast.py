"""AdaContrast: Chen et al., CVPR 2022."""

import math
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.callbacks import EMATeacher, FixedStatistics, Queue, VotingBank
from sfda_lightning.functional.losses import diversity, info_nce, masked_cross_entropy
from sfda_lightning.methods.base import Method
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_positive
from sfda_lightning.outputs import Outputs, Step


class AdaContrast(Method):
    """Cross-entropy on the labels that an image's neighbours vote for, and contrast with images of other labels.

    So that a few hundred steps will do, the defaults have a higher rate and a shorter queue than the paper.
    `AdaContrast(model, **AdaContrast.PAPER)` has the paper's.

    Args:
        model: The source model.
        neighbours: How many rows of the bank vote on a label.
        temperature: The contrast's temperature.
        queue_size: How many of the teacher's earlier features are kept as negatives.
        teacher_momentum: The share of itself that the teacher keeps at each step.
        decay_power: See `ClassifierModule`. None is a cosine.
        train_head: See `Method`.
        options: See `Method`. Under "sgd", an `lr` of None is 0.03 and a `weight_decay` of None is 0.0001.
    """

    PAPER: ClassVar[dict[str, Any]] = {"lr": 2e-3, "queue_size": 16_384, "teacher_momentum": 0.999}
    student_views, teacher_views = ("strong", "weak"), ("weak", "strong2")

    def __init__(
        self,
        model: Classifier | str | Path,
        *,
        neighbours: int = 10,
        temperature: float = 0.07,
        queue_size: int = 512,
        teacher_momentum: float = 0.999,
        decay_power: float | None = None,
        train_head: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(model, decay_power=decay_power, train_head=train_head, **options)
        check_positive(neighbours=neighbours, temperature=temperature)
        self.neighbours, self.temperature = neighbours, temperature
        self.teacher, self.statistics = EMATeacher(teacher_momentum), FixedStatistics()
        self.bank, self.queue = VotingBank(), Queue("strong2", queue_size)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | ({"lr": 0.03, "weight_decay": 1e-4} if self.optimizer == "sgd" else {})

    def loss(self, step: Step) -> dict[str, Tensor]:
        strong, queued = step.student["strong"], self.queue.outputs
        labels = self.bank.vote(step.student["weak"], self.neighbours, self.census.present)
        queries, keys, negatives = (F.normalize(it.features, dim=1) for it in (strong, step.teacher["strong2"], queued))
        alike = self._groups(step.indices)[:, None] == self._groups(queued.indices)
        terms = {
            "pseudo_label": masked_cross_entropy(strong.logits, labels, self.census.known[step.indices]),
            "contrast": info_nce(queries, keys, negatives, self.temperature, excluded=alike),
        }
        if self.spreads:
            terms["diversity"] = diversity(strong.logits, self.census.expected)
        return terms

    def _groups(self, indices: Tensor) -> Tensor:
        """Each image's latest label. An unknown image has none, and is a group of its own."""
        return self.bank.labels[indices].where(self.census.known[indices], -1 - indices)

    def gathered(self, model: Classifier, views: dict[str, Tensor], indices: Tensor) -> dict[str, Outputs]:
        """Each view is a batch of its own, so that the weak ones are normalised alike and need no backward pass."""
        outputs: dict[str, Outputs] = {}
        for name, view in views.items():
            with torch.set_grad_enabled(torch.is_grad_enabled() and name != "weak"):
                outputs |= super().gathered(model, {name: view}, indices)
        return outputs

    def lr_factor(self) -> float:
        return (1 + math.cos(math.pi * self.progress)) / 2 if self.decay_power is None else super().lr_factor()

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | ({"decay_power": "cosine"} if self.decay_power is None else {})
