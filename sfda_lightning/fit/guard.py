"""Stops a run whose numbers are no longer finite."""

import signal
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from sfda_lightning.fit.state import Host, State
from sfda_lightning.internals import batches_done

NEVER = torch.iinfo(torch.int64).max
ADVICE = "Try a lower `lr`, or a wider precision."


class NonFiniteError(RuntimeError):
    """A loss term, a weight or a logit became NaN or infinite."""


class FiniteGuard(State):
    """Notes on the device when each term first went wrong, and looks only now and then, so that no step waits.

    It looks `every` so many steps, at each epoch's end, and before any pass or checkpoint.
    """

    role = "guard"

    def __init__(self, every: int = 50) -> None:
        self.every = every
        self._first_bad: dict[str, Tensor] = {}

    def reset(self, method: Host) -> None:
        self._first_bad = {}

    def watch(self, terms: dict[str, Tensor], step: int) -> None:
        for name, term in terms.items():
            bad_at = torch.where(term.isfinite(), NEVER, step)
            self._first_bad[name] = torch.minimum(bad_at, self._first_bad.get(name, bad_at))

    def check(self, module: Any) -> None:
        first_bad = {name: int(step) for name, step in self._first_bad.items()}
        if (step := min(first_bad.values(), default=NEVER)) != NEVER:
            terms = ", ".join(repr(name) for name in first_bad if first_bad[name] == step)
            raise NonFiniteError(f"The loss term {terms} was not finite at step {step}. {ADVICE}")
        sums = [tensor.sum() for tensor in module.state_dict().values() if tensor.is_floating_point()]
        finite = bool(torch.stack(sums).isfinite().all())
        # BatchNorm statistics differ between processes, and one must not stop alone.
        if module.trainer.strategy.reduce_boolean_decision(not finite, all=False):
            raise NonFiniteError(f"The weights were not finite after step {module.global_step - 1}. {ADVICE}")

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if batches_done(trainer) % self.every == 0 or trainer.is_last_batch:
            self.check(module)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):  # Lightning would exit with 0, as if the fit had finished
            exception.code = 128 + signal.SIGTERM

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.check(module)
