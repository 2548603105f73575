"""The report at the end of a fit, for people with their own Trainer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from sfda_lightning.callbacks import LabelFreeScores, Reader
from sfda_lightning.fit.state import Clock
from sfda_lightning.outputs import Outputs
from sfda_lightning.reporting.report import Report
from sfda_lightning.target import Target


class WriteReport(Reader):
    """Reports on the training images when a fit ends: to the HTML file `path`, and to the Trainer's `WandbLogger`.

    Thumbnails and file names go to W&B only with `upload_images`. Add `LabelFreeScores` for its curves.
    """

    role = "report"
    indices: Tensor
    features: Tensor
    logits: Tensor
    _reported = False

    def __init__(self, path: str | os.PathLike[str] | None = None, upload_images: bool = False) -> None:
        super().__init__()
        self.path, self.upload_images = None if path is None else Path(path), upload_images

    def setup(self, trainer: Trainer, method: Any, stage: str) -> None:
        if stage != "fit":
            return
        if self.path is None and not _wandb_loggers(trainer):
            raise ValueError("WriteReport has nowhere to write. Give it a path, or give the Trainer a WandbLogger.")
        if self.path is not None and self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder. Give WriteReport the name of an HTML file.")
        # The scores keep the source model's outputs already, so a checkpoint need not hold them twice.
        self._scores = next((it for it in method.states.values() if isinstance(it, LabelFreeScores)), None)
        self._reported = False

    def is_due(self, clock: Clock) -> bool:
        return self.refreshed_at is None and self._scores is None

    def refresh(self, target: Target, method: Any = None) -> None:
        self.indices, self.features, self.logits = target

    def on_train_end(self, trainer: Trainer, method: Any) -> None:
        self._reported, keeper = True, self._scores or self
        if keeper.refreshed_at is None:
            rank_zero_warn("No report was written, because no training step ran with WriteReport.")
            return
        after = method.target_pass.outputs(method)  # every process takes part
        if not trainer.is_global_zero:
            return
        notes = []
        if keeper.refreshed_at:
            notes.append(f"“Before” is the model at step {keeper.refreshed_at:,}, where this run was resumed.")
        before = Outputs(keeper.indices, keeper.features, keeper.logits)
        with _only_warning("made"):
            report = Report(method, method.data, before, after, notes, training_images=True)
            if self.path is not None:
                with _only_warning(f"written to {self.path}"):
                    report.write(self.path)
            for logger in _wandb_loggers(trainer):
                report.log(logger, self.upload_images)

    def on_fit_end(self, trainer: Trainer, method: Any) -> None:
        if not self._reported:  # resumed from a finished run, so Lightning skipped the training hooks
            method.to(trainer.strategy.root_device)
            self.on_train_end(trainer, method)
            method.cpu()


@contextmanager
def _only_warning(action: str) -> Iterator[None]:
    """Raising would end the user's script before it saves the model."""
    try:
        yield
    except Exception as error:
        rank_zero_warn(f"The fit is complete, but its report could not be {action}: {error!r}")


def _wandb_loggers(trainer: Trainer) -> list[WandbLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
