"""The one pass over the whole target, whose description every reader shares."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

import torch
from lightning import Trainer
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

from sfda_lightning import internals
from sfda_lightning.distributed import make_equal
from sfda_lightning.fit import passes
from sfda_lightning.fit.evaluation import Evaluation
from sfda_lightning.fit.guard import ADVICE, FiniteGuard, NonFiniteError
from sfda_lightning.fit.state import Clock, Host, Reader, State, Watcher
from sfda_lightning.outputs import Outputs
from sfda_lightning.target import Target

WeightAveraging: Any = getattr(callbacks, "WeightAveraging", ())  # Lightning has it from 2.6


class Adapting(passes.Evaluating, Protocol):
    """What the pass needs of a method."""

    states: dict[str, State]
    guard: FiniteGuard
    evaluation: Evaluation
    clock: Clock
    seed: int


class TargetPass(State):
    """Runs the network over the target when a reader is due, at most once between two steps, and describes it.

    The pass is sharded, in eval mode and on the test view. A validation of the same images stands in for it.
    """

    role = "target_pass"
    reviews_each_epoch = True  # or else watchers see the target only after the last
    _pass: passes.Pass | None = None
    _recorder: passes.BackboneRecorder | None = None
    _loader: DataLoader | None = None  # kept for a fit, so that its workers start once

    def outputs(self, method: Adapting) -> Outputs:
        """Every target image's outputs under the present weights. All processes must call this together."""
        return self._latest(method).outputs

    @property
    def latest(self) -> Outputs | None:
        """On the CPU, the outputs of a pass that no step has followed."""
        return self._pass.outputs.cpu() if self._pass else None

    def _latest(self, method: Adapting) -> passes.Pass:
        if self._pass is None:
            method.guard.check(method)
            loader = self._loader = self._loader or method.data.target_dataloader()
            make_equal(method.model.buffers(), method.trainer)
            with closing(_recorder(method)) as recorder:
                self._pass = recorder.with_outputs(passes.run(method, map(recorder.expect, loader), len(loader)))
        if not self._pass.outputs.logits.isfinite().all():
            raise NonFiniteError(f"The model's logits were not finite after {method.global_step} steps. {ADVICE}")
        return self._pass

    @torch.no_grad()
    def describe(self, method: Adapting, due: Sequence[Reader] = ()) -> Target:
        """Each reader in turn adds what it holds to the description. One that is `due` refreshes first."""
        outputs, encoded = self._latest(method)
        target = replace(Target.of(outputs, method.clock.assumptions, method.seed), encoded=encoded)
        if any(reader.needs_renormalised(target.assumptions) for reader in due):
            target = replace(target, renormalised=passes.renormalised(method))
        for reader in _of_kind(Reader, method):
            if reader in due:
                reader.refresh(target, method)
                reader.refreshed_at = method.global_step
                _agree(reader, method.trainer)
            target = reader.fill(target)
        return target

    def refresh(self, method: Adapting) -> None:
        """Refresh the readers that are due."""
        clock, labeller = method.clock, method.states.get("labels")
        clock = clock._replace(relabelling=labeller.is_due(clock) if isinstance(labeller, Reader) else None)
        due = [reader for reader in _of_kind(Reader, method) if reader.is_due(clock)]
        if not all(reader.passive for reader in due):
            self.describe(method, due)

    def relabel(self, method: Adapting) -> None:
        """The model has changed with no step, so make the labels, and all that follows them, anew."""
        self._pass = None
        for role in method.states.keys() & {"labels", "threshold"}:
            method.states[role].reset(method)
        self.refresh(method)
        self._pass = None

    def _review(self, method: Any, watchers: list[Watcher]) -> None:
        for watcher in watchers:
            method.log_dict(watcher.review(self.describe(method), method), sync_dist=True)
        if method.trainer.should_stop:  # a watcher may have gone back to earlier weights
            self._pass = None

    def on_train_batch_start(self, trainer: Trainer, method: Any, batch: Any, batch_idx: int) -> None:
        self.refresh(method)  # not at an epoch's start, which Lightning skips when it resumes from a step
        self._pass = None

    def on_train_epoch_end(self, trainer: Trainer, method: Any) -> None:
        if self.reviews_each_epoch or method.progress >= 1 or internals.is_stopping(trainer):
            self._review(method, _of_kind(Watcher, method))

    def on_validation_epoch_start(self, trainer: Trainer, method: Any) -> None:
        stands_in = trainer.state.fn == "fit" and method.data.validates_on_training_images
        self._recorder = _recorder(method) if stands_in else None

    def on_validation_batch_start(self, trainer: Trainer, method: Any, batch: Any, *_: Any) -> None:
        if self._recorder:
            self._recorder.expect(batch)

    def on_validation_epoch_end(self, trainer: Trainer, method: Any) -> None:
        if trainer.state.fn != "fit":
            return
        validated, data = method.evaluation.outputs, method.data
        averaged = any(isinstance(callback, WeightAveraging) for callback in internals.callbacks(trainer))
        if self._recorder and len(validated.indices) == data.num_images and not averaged:
            self._pass = self._recorder.with_outputs(validated)
        self._recorder = None
        if not (trainer.sanity_checking or averaged):
            self._review(method, [watcher for watcher in _of_kind(Watcher, method) if watcher.reviews_validations])

    def reset(self, method: Host) -> None:
        if self._recorder:
            self._recorder.close()
        self._pass = self._recorder = self._loader = None

    def teardown(self, trainer: Trainer, method: Any, stage: str) -> None:
        self._loader = None

    def on_exception(self, trainer: Trainer, method: Any, exception: BaseException) -> None:
        self.reset(method)


def _agree(reader: Reader, trainer: Trainer) -> None:
    """Every process takes the first one's tensors and decisions, because a GPU's sums depend on its threads' order."""
    make_equal(reader.tensors().values(), trainer)
    vars(reader).update(trainer.strategy.broadcast({k: it for k, it in vars(reader).items() if isinstance(it, bool)}))


def _recorder(method: Adapting) -> passes.BackboneRecorder:
    return passes.BackboneRecorder(method, any(reader.reads_encoded for reader in _of_kind(Reader, method)))


def _of_kind(kind: type, method: Adapting) -> list[Any]:
    return [state for state in method.states.values() if isinstance(state, kind)]
