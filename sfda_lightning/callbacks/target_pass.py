"""The one pass over the whole target, which every reader shares."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader

from sfda_lightning.callbacks.guard import ADVICE, NonFiniteError
from sfda_lightning.callbacks.state import Reader, State
from sfda_lightning.distributed import make_equal
from sfda_lightning.outputs import Outputs
from sfda_lightning.progress import track

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method

SMALLEST_BATCH = 32  # a smaller one's statistics are mostly noise


@contextmanager
def _evaluating(method: "Method", on_batches: Sequence[_BatchNorm] = ()) -> Iterator[None]:
    """Eval mode in the Trainer's precision. The layers `on_batches` use each batch's statistics, and keep none."""
    modes = {module: module.training for module in method.model.modules()}
    method.model.eval()
    for layer in on_batches:
        layer.training, layer.track_running_stats = True, False
    try:
        with method.trainer.precision_plugin.forward_context():
            yield
    finally:
        for layer in on_batches:
            layer.track_running_stats = True
        for module, training in modes.items():
            module.training = training


class TargetPass(State):
    """Runs the network over the target when a reader is due, at most once between two steps.

    The pass is sharded, in eval mode and on the test view. A validation of the same images stands in for it.
    """

    role = "target_pass"
    order = -1
    _outputs: Outputs | None = None
    _loader: DataLoader | None = None  # kept for a fit, so that its workers start once

    def reset(self, method: "Method") -> None:
        self._outputs = self._loader = None

    def teardown(self, trainer: Trainer, method: Any, stage: str) -> None:
        self._loader = None

    def on_exception(self, trainer: Trainer, method: Any, exception: BaseException) -> None:
        self._loader = None

    def outputs(self, method: "Method") -> Outputs:
        """Every target image's outputs under the present weights. All processes must call this together."""
        if self._outputs is None:
            self._outputs = self._run(method)
        if not self._outputs.logits.isfinite().all():
            raise NonFiniteError(f"The model's logits were not finite after {method.global_step} steps. {ADVICE}")
        return self._outputs

    @torch.no_grad()
    def _run(self, method: "Method") -> Outputs:
        trainer = method.trainer
        method.guard.check(method)
        loader = self._loader = self._loader or method.data.target_dataloader()
        make_equal(method.model.buffers(), trainer)
        with _evaluating(method):
            batches = track(loader, len(loader), "Target pass", trainer)
            return Outputs.join(method.evaluate(trainer.strategy.batch_to_device(batch))[0] for batch in batches)

    @torch.no_grad()
    def with_batch_statistics(self, method: "Method") -> Outputs | None:
        """Every image's outputs when BatchNorm takes the statistics of shuffled batches. None without BatchNorm."""
        norms = [it for it in method.model.modules() if isinstance(it, _BatchNorm) and it.track_running_stats]
        if not norms:
            return None
        trainer, (images, _) = method.trainer, method.data.training_images
        share = min(
            max(method.data.batch_size // trainer.world_size, SMALLEST_BATCH), len(images) // trainer.world_size
        )
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        padded = torch.cat([order, order[: -len(order) % (share * trainer.world_size)]])  # so that the last batch is full
        shares = (images[rows] for rows in padded.view(-1, trainer.world_size, share)[:, trainer.global_rank].tolist())
        with _evaluating(method, norms):
            outputs = Outputs.join(method.evaluate(trainer.strategy.batch_to_device(batch))[0] for batch in shares)
        return outputs.rows(order.argsort())

    def on_validation_epoch_end(self, trainer: Trainer, method: Any) -> None:
        validated, data = method.evaluation.outputs, method.data
        if (
            trainer.state.fn == "fit"
            and data.validates_on_training_images
            and len(validated.indices) == data.num_images
            and not any(isinstance(callback, WeightAveraging) for callback in vars(trainer)["callbacks"])
        ):
            self._outputs = validated

    @torch.no_grad()
    def on_train_batch_start(self, trainer: Trainer, method: Any, batch: Any, batch_idx: int) -> None:
        # Not at an epoch's start, which Lightning skips when it resumes from a step's checkpoint.
        due = [state for state in method.states.values() if isinstance(state, Reader) and state.is_due(method)]
        for reader in due:
            reader.refresh(self.outputs(method), method)
            reader.refreshed_at = method.global_step
            make_equal(reader.tensors().values(), trainer)  # sums on a GPU depend on the order of its threads
        self._outputs = None
