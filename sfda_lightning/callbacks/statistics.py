"""BatchNorm on a target whose classes are uneven."""

from typing import Any

from lightning import Trainer
from torch import nn
from torch.optim import SGD, Optimizer

from sfda_lightning.callbacks.state import State

SGD_SLOWDOWN, OTHER_SLOWDOWN = 10, 3


class FixedStatistics(State):
    """On an uneven target BatchNorm keeps the source's statistics, since a batch's carry its class mix.

    Nothing then undoes a change of scale, so the usual rates overshoot, and each step's are lowered.
    """

    role = "statistics"
    reads_target = True
    stateless = True
    _fixed = False

    def on_train_batch_start(self, trainer: Trainer, method: Any, batch: Any, batch_idx: int) -> None:
        self._fixed = False
        if method.census.uneven:
            teacher = [method.states["teacher"].model] if "teacher" in method.states else []
            for layer in nn.ModuleList([method.model, *teacher]).modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.training, self._fixed = False, True

    def on_before_optimizer_step(self, trainer: Trainer, method: Any, optimizer: Optimizer) -> None:
        if self._fixed:
            for group in optimizer.param_groups:  # the schedule sets the next step's afresh
                group["lr"] /= SGD_SLOWDOWN if isinstance(optimizer, SGD) else OTHER_SLOWDOWN
