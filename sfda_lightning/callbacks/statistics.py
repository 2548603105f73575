"""BatchNorm's statistics: the source's on an uneven target, or the mean of the target's."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from sfda_lightning.fit.passes import take_statistics
from sfda_lightning.fit.state import Host, Reader
from sfda_lightning.functional.priors import MOST_EXPLAINED, unevenness
from sfda_lightning.internals import layers_with_statistics
from sfda_lightning.target import Target, uneven


class FixedStatistics(Reader):
    """Keeps the source's BatchNorm statistics, and lowers the rates, where the target's description calls for it.

    A method of your own opts in with `self.statistics = FixedStatistics()`.
    """

    role = "statistics"
    once = passive = optional = True
    fixed, divisor = False, 1

    def reset(self, method: Host) -> None:
        super().reset(method)
        self.fixed, self.divisor = False, 1

    def refresh(self, target: Target, method: Any = None) -> None:
        self.fixed = target.source_statistics
        if method is not None:  # at once, so that a logger sees the first step's rates too
            self.on_train_batch_start(method.trainer, method)

    def on_train_batch_start(self, trainer: Trainer, method: Any, *_: Any) -> None:
        if self.fixed and uneven.keep_statistics(method.model):
            for optimizer in trainer.optimizers:
                self.divisor = uneven.slow_down(optimizer)

    def settings(self) -> dict[str, Any]:
        return {"fixed_statistics": self.divisor > 1, "lr_divisor": self.divisor}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"fixed": self.fixed, "divisor": self.divisor}


class TargetStatistics(FixedStatistics):
    """Where the source's statistics need not stay, replaces them by the target's before the first labels are used."""

    passive = _replace = False

    def refresh(self, target: Target, method: Any = None) -> None:
        self._replace = False
        super().refresh(target, method)
        self._replace = not (self.fixed or target.guided)  # a guide's labels have heard both statistics

    def on_train_batch_start(self, trainer: Trainer, method: Any, *_: Any) -> None:
        super().on_train_batch_start(trainer, method)
        if self._replace:  # only now, so that the watchers have seen the source model as it came
            self._replace = False
            if norms := [layer for layer in layers_with_statistics(method.model) if layer.training]:
                take_statistics(method, norms)
                method.target_pass.relabel(method)


class MeanStatistics(Reader):
    """Makes BatchNorm's statistics the plain mean of those of all batches so far, on all processes.

    Every other layer runs in eval mode, since dropout would leave a variance that predictions never meet.
    On a target whose classes are far from even, the source's statistics stay `fixed`.
    """

    role = "statistics"
    once = passive = True
    fixed, batches = False, 0
    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._momenta: dict[Any, float | None] = {}

    def reset(self, method: Host) -> None:
        super().reset(method)
        self.fixed, self.batches = False, 0

    def refresh(self, target: Target, method: Any = None) -> None:
        self.fixed = target.source_statistics and bool(unevenness(target.prior) > MOST_EXPLAINED)
        if self.fixed:
            rank_zero_warn(
                "The classes of these images are far from even, and their statistics would remove what they have in "
                "common. BatchNorm keeps the source's. Pass prior='uniform' to replace them all the same."
            )

    def on_train_batch_start(self, trainer: Trainer, method: Any, *_: Any) -> None:
        method.model.eval()
        self._momenta = {} if self.fixed else {layer: layer.momentum for layer in layers_with_statistics(method.model)}
        for layer in self._momenta:
            layer.training, layer.momentum = True, 1.0  # its buffers then take this batch's statistics

    def on_train_batch_end(self, trainer: Trainer, method: Any, *_: Any) -> None:
        if buffers := [buffer for layer in self._momenta for buffer in (layer.running_mean, layer.running_var)]:
            latest = trainer.strategy.reduce(torch.cat(buffers), reduce_op="mean")
            self.batches += 1
            self.mean = latest if self.batches == 1 else self.mean.lerp(latest, 1 / self.batches)
            for buffer, mean in zip(buffers, self.mean.split([len(buffer) for buffer in buffers]), strict=True):
                buffer.copy_(mean)
        self._restore_momenta()

    def on_exception(self, *_: Any) -> None:
        self._restore_momenta()

    def _restore_momenta(self) -> None:
        for layer, momentum in self._momenta.items():
            layer.momentum = momentum

    def settings(self) -> dict[str, Any]:
        return {"fixed_statistics": self.fixed}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"fixed": self.fixed, "batches": self.batches}
