"""The few labels that a user gives."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from lightning import Trainer
from torch import Tensor

from sfda_lightning.data.batch import UNKNOWN, UNLABELLED
from sfda_lightning.data.names import examples
from sfda_lightning.fit.state import Reader
from sfda_lightning.functional.losses import even_guess
from sfda_lightning.identity import identity
from sfda_lightning.outputs import Step
from sfda_lightning.rounds import Labels, all_rounds, reader, that_teach
from sfda_lightning.target import Target

HEAVIEST = 8.0  # how many images one labelled image may count for. Together they count for half of the target at most.


class GivenLabels(Reader):
    """Labels that teach any method. They overrule its pseudo-labels, and add a cross-entropy to its loss.

    Args:
        labels: As for `adapt`. Those whose use is "check" never train, and go to the report's verdict.
    """

    role = "given"
    once = passive = True
    given: Tensor

    def __init__(self, labels: Labels) -> None:
        super().__init__()
        self.labels = labels

    def setup(self, trainer: Trainer, method: Any, stage: str) -> None:
        if stage == "fit":
            self.bind(method, method.data)

    def bind(self, method: Any, data: Any) -> None:
        """Read the labels into `found`, and refuse any that cannot teach this method."""
        classes, paths = method.model.classes, data.training_paths
        self.found = all_rounds(self.labels, reader(data, classes, method.setting == "open"))
        taught = that_teach(self.found)
        if held_out := sorted(taught.keys() - set(paths)):
            raise ValueError(
                f"{examples(held_out)} cannot teach, being held out of training. Set their use to 'check'."
            )
        if absent := sorted(set(taught.values()) & set(method.model.absent)):
            raise ValueError(f"The labels name {examples(absent)}, which `prior` or the model's `absent` rules out.")
        numbers = {None: UNLABELLED, UNKNOWN: len(classes)} | {name: at for at, name in enumerate(classes)}
        self.given = torch.tensor([numbers[taught.get(path)] for path in paths])
        self.allowed = method.model.allowed
        self.fingerprint = identity(self.given) if taught else None
        self._weight = min(HEAVIEST, len(paths) / (2 * max(1, len(taught))))

    @property
    def arguments(self) -> dict[str, Any]:
        return {"labels": self.fingerprint}

    def refresh(self, target: Target, method: Any = None) -> None:
        pass

    def fill(self, target: Target) -> Target:
        return replace(target, given=self.given) if self.fingerprint else target

    def terms(self, step: Step) -> dict[str, Tensor]:
        if not self.fingerprint:
            return {}
        given, logits = self.given[step.indices], next(iter(step.student.values())).logits
        known = (given >= 0) & (given < logits.shape[1])
        losses = F.cross_entropy(logits, given.where(known, UNLABELLED), ignore_index=UNLABELLED, reduction="none")
        losses = losses.where(given < logits.shape[1], even_guess(logits, self.allowed))
        return {"given_label": self._weight * losses.mean()}
