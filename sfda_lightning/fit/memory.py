"""Spares a run on the CPU its page faults."""

from typing import Any

from lightning import LightningModule, Trainer

from sfda_lightning.fit.state import State
from sfda_lightning.hardware import keep_freed_memory


class MemoryReuse(State):
    """Keeps freed memory in the process while it trains or predicts on the CPU, unless `enabled=False`."""

    role = "memory"
    optional = True

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep(True, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep(False, pl_module)

    on_predict_start, on_predict_end = on_train_start, on_train_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self._keep(False, pl_module)

    def _keep(self, keep: bool, pl_module: LightningModule) -> None:
        if self.enabled and pl_module.device.type == "cpu":
            keep_freed_memory(keep)
