"""Fits that can be stopped at any moment, and go on from their last whole epoch."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint, GradientAccumulationScheduler, ModelCheckpoint, Timer
from lightning.pytorch.plugins import CheckpointIO

from sfda_lightning.callbacks import Guide, State
from sfda_lightning.data import DomainDataModule
from sfda_lightning.identity import identity
from sfda_lightning.methods import Method
from sfda_lightning.methods.checkpoints import AtomicCheckpoints

ONLY_WATCH = ("logger", "log_every_n_steps", "enable_progress_bar", "enable_model_summary", "profiler")
log = logging.getLogger(__name__)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Make SIGTERM exit with status 143. Lightning exits with 0 during a fit, and ignores it during a prediction."""
    earlier, received = signal.getsignal(signal.SIGTERM), False
    if threading.current_thread() is not threading.main_thread():  # Lightning sets no handler there either
        yield
        return

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal received
        received = True
        if callable(earlier):
            earlier(number, frame)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
        if received:  # the code that was interrupted may have swallowed the exit, or raised something else
            raise SystemExit(128 + signal.SIGTERM)


def as_list(option: Any) -> list[Any]:
    """The Trainer's `callbacks` or `plugins`, which may be None or a single one."""
    return list(option) if isinstance(option, list | tuple) else [option] if option else []


def guide_of(module: Method, settings: dict[str, Any]) -> Guide | None:
    """The user's callback, or else the method's own."""
    return next((it for it in (*settings["callbacks"], *vars(module).values()) if isinstance(it, Guide)), None)


def run_name(module: Method, data: DomainDataModule, settings: dict[str, Any]) -> str:
    """Names the checkpoint, so that only a call that would train the same model resumes it."""
    method = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    tensors = [*module.named_parameters(), *module.named_buffers()]
    model = (repr(module), module.model.describe(), [(name, it, it.requires_grad) for name, it in tensors])
    images = (data.fingerprint, data.batch_size, data.scoring_images.labels)  # a checkpoint holds accuracies too
    training = {name: value for name, value in settings.items() if name not in ONLY_WATCH}
    training["callbacks"] = [callback for callback in settings["callbacks"] if _steers_training(callback)]
    guide = (used := guide_of(module, settings)) and (used.model.describe() or used.model)
    return identity(type(module), dict(module.hparams), guide, method, model, images, training)


def _steers_training(callback: L.Callback) -> bool:
    """Whether the callback keeps state or takes part in the loss. Any other is taken only to watch."""
    base = State if isinstance(callback, State) else L.Callback
    hooks = [name for name in ("state_dict", "reset", "before_loss", "terms", "after_loss") if hasattr(base, name)]
    active = any(getattr(type(callback), name) is not getattr(base, name) for name in hooks)
    return isinstance(callback, GradientAccumulationScheduler) or (
        active and not isinstance(callback, Checkpoint | Timer)
    )


class ResumePoint(ModelCheckpoint):
    """A class of its own, because a Trainer refuses two ModelCheckpoints of one class and schedule."""


def resumable_trainer(checkpoint: Path, **options: Any) -> L.Trainer:
    """A Trainer that replaces `checkpoint` after each epoch."""
    plugins = as_list(options.pop("plugins", None))
    if any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        raise ValueError("Remove the CheckpointIO from `plugins`: this call writes and checks its own checkpoints.")
    saver = ResumePoint(checkpoint.parent, checkpoint.stem, enable_version_counter=False, save_on_train_epoch_end=True)
    callbacks = [*as_list(options.pop("callbacks", None)), saver]
    return L.Trainer(callbacks=callbacks, plugins=[*plugins, AtomicCheckpoints()], **options)


def fit_or_resume(trainer: L.Trainer, module: L.LightningModule, data: L.LightningDataModule, checkpoint: Path) -> None:
    """Go on from `checkpoint` if it is there. A damaged one is set aside, and the fit starts again."""
    if trainer.is_global_zero and checkpoint.exists() and not AtomicCheckpoints.is_intact(checkpoint):
        log.warning("%s is damaged, so training starts again.", checkpoint)
        checkpoint.replace(checkpoint.with_suffix(".damaged"))
    resumes = trainer.strategy.reduce_boolean_decision(checkpoint.exists())  # machines may not share the folder
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists")
        trainer.fit(module, data, ckpt_path=checkpoint if resumes else None)
