"""BatchNorm on a target whose classes are uneven."""

from typing import Any

from lightning import Trainer
from torch import nn
from torch.optim import SGD, Optimizer

from sfda_lightning.callbacks.state import State

SGD_SLOWDOWN, OTHER_SLOWDOWN = 10, 3


class FixedStatistics(State):
    """BatchNorm keeps the source's statistics where the census finds that a batch's would only carry its class mix.

    Nothing then undoes a change of scale, so the usual rates overshoot, and each step's are lowered.
    A method of your own opts in with `self.statistics = FixedStatistics()`.
    """

    role = "statistics"
    reads_target = True
    stateless = True
    _fixed = False

    def on_train_batch_start(self, trainer: Trainer, method: Any, batch: Any, batch_idx: int) -> None:
        self._fixed = False
        if method.census.source_statistics:
            teacher = [method.states["teacher"].model] if "teacher" in method.states else []
            for layer in nn.ModuleList([method.model, *teacher]).modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.training, self._fixed = False, True

    def on_train_start(self, trainer: Trainer, method: Any) -> None:
        for optimizer in trainer.optimizers:  # around the step alone, so that any schedule sees its own rates
            optimizer.register_step_pre_hook(self._lower_rates)
            optimizer.register_step_post_hook(self._restore_rates)

    def _lower_rates(self, optimizer: Optimizer, *_: Any) -> None:
        self._rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups if self._fixed else []:
            group["lr"] = group["lr"] / (SGD_SLOWDOWN if isinstance(optimizer, SGD) else OTHER_SLOWDOWN)

    def _restore_rates(self, optimizer: Optimizer, *_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
