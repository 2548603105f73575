"""Spares a fit on the CPU its page faults."""

from typing import Any

from lightning import LightningModule, Trainer

from sfda_lightning.fit.state import State
from sfda_lightning.hardware import keep_freed_memory


class MemoryReuse(State):
    """Keeps freed memory in the process while it trains on the CPU. `enabled=False` leaves the allocator alone."""

    role = "memory"
    optional = True

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._keep(True, module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._keep(False, module)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: Any) -> None:
        self._keep(False, module)

    def _keep(self, keep: bool, module: LightningModule) -> None:
        if self.enabled and module.device.type == "cpu":
            keep_freed_memory(keep)
