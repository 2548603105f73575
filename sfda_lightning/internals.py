"""Every use of a private part of Lightning or torch. Check this file first when either has a new version."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.utilities import _reset_progress
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities import AttributeDict
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "tree_leaves"]
BUCKET_BYTES = 2**24


def batch_norms(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


def layers_with_statistics(model: nn.Module) -> list[Any]:
    """The BatchNorm layers that keep running statistics."""
    return [layer for layer in batch_norms(model) if layer.track_running_stats]


def compiled_inside(module: nn.Module) -> nn.Module | None:
    """The module inside a shell from `torch.compile`."""
    return getattr(module, "_orig_mod", None)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def broadcast(tensors: list[Tensor]) -> None:
    """One message for a network's hundreds of buffers, as DDP sends its own."""
    dist._broadcast_coalesced(dist.group.WORLD, tensors, BUCKET_BYTES, 0)  # type: ignore[arg-type]


def copies(tensors: list[Tensor]) -> list[Tensor]:
    """In one operator for all of them."""
    return list(torch._foreach_mul(tensors, 1.0))


def move_towards(tensors: list[Tensor], ends: list[Tensor], shares: list[float]) -> None:
    """Move each tensor a share of the way to its end, in three operators for all of them. It overwrites `ends`."""
    torch._foreach_sub_(ends, tensors)
    torch._foreach_mul_(ends, shares)
    torch._foreach_add_(tensors, ends)


def callbacks(trainer: Trainer) -> list[Callback]:
    """The Trainer's own list, which may be changed in place."""
    return vars(trainer)["callbacks"]


def batches_done(trainer: Trainer) -> int:
    """How many training batches have begun, over all epochs."""
    return trainer.fit_loop.total_batch_idx + 1


def data_sources(trainer: Trainer) -> tuple[Any, Any]:
    """What the Trainer was given for this run, and for a fit's validation. The module stands for nothing."""
    loops: dict[Any, Any] = {
        "validate": trainer.validate_loop,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }
    loop = loops.get(trainer.state.fn and trainer.state.fn.value, trainer.fit_loop)
    return loop._data_source.instance, trainer.fit_loop.epoch_loop.val_loop._data_source.instance


def set_validation_source(trainer: Trainer, source: Any) -> None:
    trainer.fit_loop.epoch_loop.val_loop._data_source.instance = source


def serve_batches(trainer: Trainer, data: Any) -> None:
    """Make every loop take its loaders, and its hooks on batches, from `data`."""
    trainer._data_connector.attach_datamodule(trainer.lightning_module, data)


def syncs_batch_norm(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def set_max_epochs(trainer: Trainer, epochs: int) -> None:
    trainer.fit_loop.max_epochs = epochs


def start_over(trainer: Trainer) -> None:
    """Make the Trainer forget its last fit."""
    _reset_progress(trainer.fit_loop)
    for stopper in trainer.early_stopping_callbacks:
        stopper.wait_count, stopper.best_score = 0, torch.tensor(torch.inf if stopper.mode == "min" else -torch.inf)
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):  # or it would rank the two fits together and delete the first's files
            saver.best_k_models, saver.best_model_score, saver._last_global_step_saved = {}, None, 0
            saver.best_model_path = saver.kth_best_model_path = saver.last_model_path = ""


def take_spawner(trainer: Trainer) -> Any:
    """The launcher of a strategy that spawns or forks, or None. The Trainer then stays in the process that it is in."""
    if not isinstance(launcher := trainer.strategy.launcher, _MultiProcessingLauncher):
        return None
    trainer.strategy._launcher = None
    return launcher


class Movable(nn.Module):
    """A module that is told when it has gone to another device or dtype, even as part of a larger one."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self.on_moved()
        return self

    def on_moved(self) -> None:
        """Runs before DDP and the optimiser see the weights."""


class HookedModule(LightningModule):
    """A LightningModule with the hooks that Lightning lacks."""

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        self._trainer = trainer
        if trainer is not None and trainer.state.fn is not None:
            self.on_data_attached()
        if trainer is not None and trainer.state.fn == "fit":
            self.on_fit_called()

    @property
    def attached_trainer(self) -> Trainer | None:
        return self._trainer

    def on_data_attached(self) -> None:
        """Runs as any run starts, before Lightning checks its loaders and sets up its DataModule."""

    def on_fit_called(self) -> None:
        """Runs before Lightning turns a missing limit into 1,000 epochs."""

    def keep_arguments(self, frame: Any, plain: Callable[[dict[str, Any]], dict[str, Any]]) -> list[str]:
        """Make `hparams` plain data, and return the names of the arguments of the outermost constructor."""
        self._hparams = AttributeDict(plain(dict(self.hparams)))
        self._hparams_initial = copy.deepcopy(self._hparams)
        return sorted(collect_init_args(frame, [], classes=(HookedModule,))[-1])


def is_stopping(trainer: Trainer) -> bool:
    """Whether something has asked the fit to stop, and `min_epochs` and `min_steps` let it."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early
