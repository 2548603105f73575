"""BatchNorm on a target whose classes are uneven."""

from typing import Any

from lightning import Trainer

from sfda_lightning.fit.state import Host, Reader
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
