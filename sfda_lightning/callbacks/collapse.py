"""Stops a run that has collapsed, and goes back to the last sound model."""

import math
from typing import Any

from lightning import Trainer
from torch import Tensor

from sfda_lightning.fit.guard import NonFiniteError
from sfda_lightning.fit.state import Host, Watcher
from sfda_lightning.functional.scores import effective_number
from sfda_lightning.internals import is_stopping
from sfda_lightning.target import Assumptions, Target


class CollapseGuard(Watcher):
    """Judges the model after each epoch, without labels. One that fails ends the fit, and `cause` says why.

    `method.model` then gets back the weights of `sound_step`, the last that passed; 0 is the source model.

    The reference is the first `best_guess` at the labels: the source model's, or a guide's consensus.

    Args:
        min_agreement: The least agreement with the reference's more confident half, as a share of the best so far.
        min_spread: The least effective number of predicted classes, as a share of the lowest of that half's, the
            prior's and the best so far.
    """

    role = "collapse_guard"
    source_confidences: Tensor
    source_predictions: Tensor
    best_agreement, best_spread = 1.0, math.inf

    def __init__(self, min_agreement: float = 0.5, min_spread: float = 0.6) -> None:
        super().__init__()
        self.min_agreement, self.min_spread = min_agreement, min_spread
        self.cause: str | None = None
        self.sound_step = 0
        self.sound_weights: dict[str, Tensor] = {}

    def reset(self, method: Host) -> None:
        super().reset(method)
        self.cause = None
        self._keep(method)

    def needs_renormalised(self, assumptions: Assumptions) -> bool:
        return True

    def refresh(self, target: Target, method: Any = None) -> None:
        self.source_confidences, self.source_predictions = target.best_guess.max(1)
        self.best_agreement = self.best_spread = 0.0
        self._fault(target)

    def on_train_start(self, trainer: Trainer, method: Any) -> None:
        trainer.should_stop |= self.cause is not None  # resumed after the collapse

    def review(self, target: Target, method: Any) -> dict[str, float]:
        fault = self.cause or self._fault(target)
        if not fault:
            self._keep(method)
        # A guide's labels are fixed and pull the model back from a dip, so with one only the end is judged.
        elif self.cause or not target.guided or method.progress >= 1 or is_stopping(method.trainer):
            self.cause, method.trainer.should_stop = fault, True
            self._restore(method)
        return {}

    def on_exception(self, trainer: Trainer, method: Any, exception: BaseException) -> None:
        if isinstance(exception, NonFiniteError):
            self.cause = "its numbers were no longer finite"
            self._restore(method)

    def _fault(self, target: Target) -> str | None:
        # The less confident half holds most mistakes, and so most of the classes that are not there.
        confident = self.source_confidences >= self.source_confidences.median()
        agreement = float((target.predictions == self.source_predictions)[confident].float().mean())
        overruled = target.given is not None and not target.guided  # the reference has not heard the user's labels
        if agreement < self.min_agreement * self.best_agreement and not overruled:
            return f"it kept only {agreement:.0%} of the more confident predictions that it started from"
        counts = [target.predictions.bincount(), self.source_predictions[confident].bincount(), target.prior]
        counts += [target.labels.bincount()] if overruled and target.labels is not None else []
        spread, *expected = (float(effective_number(count)) for count in counts)
        if spread < self.min_spread * (least := min(*expected, self.best_spread)):
            return f"its predictions fell into about {spread:.0f} classes, from {least:.0f}"
        self.best_agreement, self.best_spread = max(self.best_agreement, agreement), max(self.best_spread, spread)
        return None

    def _keep(self, method: Host) -> None:
        self.sound_step = method.global_step
        self.sound_weights = {name: value.to("cpu", copy=True) for name, value in method.model.state_dict().items()}

    def _restore(self, method: Host) -> None:
        method.model.load_state_dict(self.sound_weights)

    def state_dict(self) -> dict[str, Any]:
        names = ("cause", "sound_step", "sound_weights", "best_agreement", "best_spread")
        return super().state_dict() | {name: getattr(self, name) for name in names}
