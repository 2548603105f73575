"""The one pass over the whole target, whose description every reader shares."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from lightning import Trainer
from lightning.pytorch import callbacks
from torch import Tensor
from torch.utils.data import DataLoader

from sfda_lightning import internals
from sfda_lightning.data import Batch, DomainDataModule
from sfda_lightning.distributed import make_equal
from sfda_lightning.fit.evaluation import Evaluation
from sfda_lightning.fit.guard import ADVICE, FiniteGuard, NonFiniteError
from sfda_lightning.fit.progress import track
from sfda_lightning.fit.state import Clock, Host, Reader, State, Watcher
from sfda_lightning.outputs import Outputs
from sfda_lightning.target import Target

SMALLEST_BATCH, LARGEST_BATCH = 32, 64  # a smaller one's statistics are mostly noise, and a larger may not fit
WeightAveraging: Any = getattr(callbacks, "WeightAveraging", ())  # Lightning has it from 2.6


class Adapting(Host, Protocol):
    """What the pass needs of a method."""

    trainer: Trainer
    data: DomainDataModule
    states: dict[str, State]
    guard: FiniteGuard
    evaluation: Evaluation
    clock: Clock
    seed: int

    def evaluate(self, batch: Batch) -> tuple[Outputs, Tensor]: ...


class TargetPass(State):
    """Runs the network over the target when a reader is due, at most once between two steps, and describes it.

    The pass is sharded, in eval mode and on the test view. A validation of the same images stands in for it.
    """

    role = "target_pass"
    _outputs: Outputs | None = None
    _loader: DataLoader | None = None  # kept for a fit, so that its workers start once

    def outputs(self, method: Adapting) -> Outputs:
        """Every target image's outputs under the present weights. All processes must call this together."""
        if self._outputs is None:
            method.guard.check(method)
            loader = self._loader = self._loader or method.data.target_dataloader()
            make_equal(method.model.buffers(), method.trainer)
            self._outputs = _run(method, loader, len(loader))
        if not self._outputs.logits.isfinite().all():
            raise NonFiniteError(f"The model's logits were not finite after {method.global_step} steps. {ADVICE}")
        return self._outputs

    @torch.no_grad()
    def describe(self, method: Adapting, due: Sequence[Reader] = ()) -> Target:
        """Each reader in turn adds what it holds to the description. One that is `due` refreshes first."""
        target = Target.of(self.outputs(method), method.clock.assumptions, method.seed)
        if any(reader.needs_renormalised(target.assumptions) for reader in due):
            target = replace(target, renormalised=_renormalised(method))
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

    def _review(self, method: Any, watchers: list[Watcher]) -> None:
        for watcher in watchers:
            method.log_dict(watcher.review(self.describe(method), method), sync_dist=True)
        if method.trainer.should_stop:  # a watcher may have gone back to earlier weights
            self._outputs = None

    def on_train_batch_start(self, trainer: Trainer, method: Any, batch: Any, batch_idx: int) -> None:
        self.refresh(method)  # not at an epoch's start, which Lightning skips when it resumes from a step
        self._outputs = None

    def on_train_epoch_end(self, trainer: Trainer, method: Any) -> None:
        self._review(method, _of_kind(Watcher, method))

    def on_validation_epoch_end(self, trainer: Trainer, method: Any) -> None:
        if trainer.state.fn != "fit":
            return
        validated, data = method.evaluation.outputs, method.data
        averaged = any(isinstance(callback, WeightAveraging) for callback in internals.callbacks(trainer))
        if data.validates_on_training_images and len(validated.indices) == data.num_images and not averaged:
            self._outputs = validated
        if not (trainer.sanity_checking or averaged):
            self._review(method, [watcher for watcher in _of_kind(Watcher, method) if watcher.reviews_validations])

    def reset(self, method: Host) -> None:
        self._outputs = self._loader = None

    def teardown(self, trainer: Trainer, method: Any, stage: str) -> None:
        self._loader = None

    def on_exception(self, trainer: Trainer, method: Any, exception: BaseException) -> None:
        self.reset(method)


def _agree(reader: Reader, trainer: Trainer) -> None:
    """Every process takes the first one's tensors and decisions, because a GPU's sums depend on its threads' order."""
    make_equal(reader.tensors().values(), trainer)
    vars(reader).update(trainer.strategy.broadcast({k: it for k, it in vars(reader).items() if isinstance(it, bool)}))


def _of_kind(kind: type, method: Adapting) -> list[Any]:
    return [state for state in method.states.values() if isinstance(state, kind)]


@torch.no_grad()
def _run(method: Adapting, batches: Iterable[Batch], count: int, on_batches: Sequence[Any] = ()) -> Outputs:
    """The outputs in eval mode. The BatchNorm layers `on_batches` use each batch's statistics, and keep none."""
    trainer, modes = method.trainer, {module: module.training for module in method.model.modules()}
    method.model.eval()
    for layer in on_batches:
        layer.training, layer.track_running_stats = True, False
    try:
        with trainer.precision_plugin.forward_context():
            tracked = track(batches, count, "Target pass", trainer)
            return Outputs.join(method.evaluate(trainer.strategy.batch_to_device(batch))[0] for batch in tracked)
    finally:
        for layer in on_batches:
            layer.track_running_stats = True
        for module, training in modes.items():
            module.training = training


def _renormalised(method: Adapting) -> Tensor | None:
    """Every image's logits when BatchNorm takes the statistics of shuffled batches. None without BatchNorm."""
    if not (norms := internals.layers_with_statistics(method.model)):
        return None
    (images, _), ranks = method.data.training_images, method.trainer.world_size
    share = min(max(method.data.batch_size, SMALLEST_BATCH), LARGEST_BATCH, len(images))  # alike on any devices
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    padded = order[torch.arange(len(order) + -len(order) % (share * ranks)) % len(order)]  # so that each batch is full
    shares = padded.view(-1, ranks, share)[:, method.trainer.global_rank].tolist()
    return _run(method, (images[rows] for rows in shares), len(shares), norms).logits[order.argsort()]
