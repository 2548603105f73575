"""Ways to run the network over the target, between two steps."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from lightning import Trainer
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from sfda_lightning import internals
from sfda_lightning.data import Batch, DomainDataModule
from sfda_lightning.distributed import gather
from sfda_lightning.fit.progress import track
from sfda_lightning.fit.state import Host
from sfda_lightning.outputs import Outputs

SMALLEST_BATCH, LARGEST_BATCH = 32, 64  # a smaller one's statistics are mostly noise, and a larger may not fit


class Evaluating(Host, Protocol):
    """What a pass needs of a method."""

    trainer: Trainer
    data: DomainDataModule

    def evaluate(self, batch: Batch) -> tuple[Outputs, Tensor]: ...


class Pass(NamedTuple):
    """Every image's outputs and, if a reader needs them, the backbone's unit features in half precision."""

    outputs: Outputs
    encoded: Tensor | None


class BackboneRecorder:
    """Keeps the backbone's features of each batch that it is told to `expect`, if it is `wanted`."""

    def __init__(self, method: Evaluating, wanted: bool) -> None:
        self._method, self._wanted, self._batches = method, wanted, list[Tensor]()
        self._hook: RemovableHandle | None = None

    def expect(self, batch: Batch) -> Batch:
        """Only the next forward is kept, since a user's callback may run the model too."""
        if self._wanted:
            self._hook = self._method.model.bottleneck.register_forward_pre_hook(self._keep)
        return batch

    def _keep(self, _: Any, inputs: tuple[Tensor, ...]) -> None:
        self.close()
        self._batches.append(gather(F.normalize(inputs[0].float()), self._method.trainer).half())

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def with_outputs(self, outputs: Outputs) -> Pass:
        """The whole pass, without the repeats that pad its last batch."""
        return Pass(outputs, torch.cat(self._batches)[: len(outputs.indices)] if self._wanted else None)


@torch.no_grad()
def run(method: Evaluating, batches: Iterable[Batch], count: int, on_batches: Sequence[Any] = ()) -> Outputs:
    """The outputs in eval mode. The BatchNorm layers `on_batches` use each batch's statistics."""
    trainer, modes = method.trainer, {module: module.training for module in method.model.modules()}
    method.model.eval()
    for layer in on_batches:
        layer.training = True
    try:
        with trainer.precision_plugin.forward_context():
            tracked = track(batches, count, "Target pass", trainer)
            return Outputs.join(method.evaluate(trainer.strategy.batch_to_device(batch))[0] for batch in tracked)
    finally:
        for module, training in modes.items():
            module.training = training


def renormalised(method: Evaluating) -> Tensor | None:
    """Every image's logits when BatchNorm takes the statistics of shuffled batches. None without BatchNorm."""
    if not (norms := internals.layers_with_statistics(method.model)):
        return None
    images, (order, shares) = method.data.training_images[0], _shuffled(method)
    with restoring(norms, "track_running_stats"):
        for layer in norms:
            layer.track_running_stats = False
        return run(method, (images[rows] for rows in shares), len(shares), norms).logits[order.argsort()]


def take_statistics(method: Evaluating, norms: Sequence[Any]) -> None:
    """Make the statistics of these BatchNorm layers the mean of those of shuffled batches, on all processes."""
    images, (_, shares) = method.data.training_images[0], _shuffled(method)

    def batches() -> Iterator[Batch]:
        for count, rows in enumerate(shares, 1):
            for layer in norms:
                layer.momentum = 1 / count
            yield images[rows]

    with restoring(norms, "momentum"):
        run(method, batches(), len(shares), norms)
    for buffer in (buffer for layer in norms for buffer in (layer.running_mean, layer.running_var)):
        buffer.copy_(method.trainer.strategy.reduce(buffer.clone(), reduce_op="mean"))


def _shuffled(method: Evaluating) -> tuple[Tensor, list[list[int]]]:
    """A fixed order of the images, and this process's batches of it."""
    count, ranks = len(method.data.training_images[0]), method.trainer.world_size
    share = min(max(method.data.batch_size, SMALLEST_BATCH), LARGEST_BATCH, count)  # alike on any devices
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    padded = order[torch.arange(count + -count % (share * ranks)) % count]  # so that each batch is full
    return order, padded.view(-1, ranks, share)[:, method.trainer.global_rank].tolist()


@contextmanager
def restoring(owners: Sequence[Any], name: str) -> Iterator[None]:
    """Afterwards, give each of `owners` back its value of the attribute `name`."""
    before = [getattr(owner, name) for owner in owners]
    try:
        yield
    finally:
        for owner, value in zip(owners, before, strict=True):
            setattr(owner, name, value)
