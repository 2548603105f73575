"""A slowly moving copy of the student."""

import copy
from typing import Any

import torch
from lightning import Trainer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from sfda_lightning.distributed import make_equal
from sfda_lightning.fit.state import Host, State
from sfda_lightning.internals import batch_norms
from sfda_lightning.models import Classifier


class EMATeacher(State):
    """`model` follows the student's parameters, once per optimiser step, in fp32.

    Its BatchNorm statistics are its own, and are updated whenever the student's are.
    """

    role = "teacher"
    model: Classifier

    def __init__(self, momentum: float = 0.99) -> None:
        if not 0 <= momentum <= 1:
            raise ValueError(f"The teacher's momentum must be between 0 and 1, not {momentum}.")
        self.momentum = momentum

    def reset(self, method: Host) -> None:
        self.model = copy.deepcopy(method.model).requires_grad_(False).train()

    def on_fit_start(self, trainer: Trainer, method: Any) -> None:
        # The student is on its device by now, and its BatchNorm may have been made global.
        weights = self.state_dict()
        self.reset(method)
        self.load_state_dict(weights)

    def on_train_start(self, trainer: Trainer, method: Any) -> None:
        if trainer.global_step == 0:  # DDP has only now made the students equal
            self.model.load_state_dict(method.model.state_dict())
        self._moved_at = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, method: Any, *_: Any) -> None:
        for own, students in zip(batch_norms(self.model), batch_norms(method.model), strict=True):
            own.training = students.training

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, method: Any, *_: Any) -> None:
        make_equal(self.model.buffers(), trainer)
        if trainer.global_step > self._moved_at:
            get_ema_multi_avg_fn(self.momentum)(list(self.model.parameters()), list(method.model.parameters()), None)
            self._moved_at = trainer.global_step

    def state_dict(self) -> dict[str, Any]:
        return dict(self.model.state_dict()) if hasattr(self, "model") else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if hasattr(self, "model"):  # a test from a checkpoint has no teacher
            self.model.load_state_dict(state_dict)
