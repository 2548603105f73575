"""The run's settings and curves."""

from typing import Any

from lightning import LightningModule, Trainer

from sfda_lightning.fit.state import Host, State


class History(State):
    """`epochs` has what was logged by the end of each epoch. Unlike a logger's file, it resumes with the checkpoint."""

    role = "history"

    def __init__(self) -> None:
        self.epochs: list[dict[str, float]] = []
        self._validated = False

    def reset(self, method: Host) -> None:
        self.epochs, self._validated = [], False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._announced = False

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if not self._announced:  # only now have all the callbacks worked out their settings
            for logger in trainer.loggers:
                logger.log_hyperparams(module.settings)
            self._announced = True

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._validated = not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.epochs and self.epochs[-1]["step"] == trainer.global_step:
            return  # Lightning ends an epoch again when it resumes from that end
        # Lightning keeps the metrics of the last validation, however long ago that was.
        left_out = ("train/",) if self._validated else ("train/", "val/")
        logged = {
            name: float(value) for name, value in trainer.callback_metrics.items() if not name.startswith(left_out)
        }
        self.epochs.append({"step": trainer.global_step} | logged)
        self._validated = False

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs}
