"""What training a source model and adapting one have in common."""

import copy
import inspect
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from sfda_lightning import internals
from sfda_lightning.callbacks import Evaluation, FiniteGuard, History, MemoryReuse, State
from sfda_lightning.data import Batch, DomainDataModule
from sfda_lightning.data.foreign import adopted_data, expect_data
from sfda_lightning.distributed import gather, make_equal
from sfda_lightning.fit import trainers
from sfda_lightning.fit.roles import cast
from sfda_lightning.functional.metrics import OpenSet, Rejection
from sfda_lightning.hardware import seeded
from sfda_lightning.methods import checkpoints, optimisers, released
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_choice
from sfda_lightning.outputs import Outputs
from sfda_lightning.target.description import Setting
from sfda_lightning.views import Views


class ClassifierModule(internals.HookedModule):
    """Trains and evaluates a copy of a classifier, which is `model`. Every method takes these arguments.

    Args:
        model: A classifier, which is never changed, or the path of its file.
        lr: The rate of the bottleneck and the head. None is 0.01, 0.03 for "relative", or a function's own.
        backbone_factor: The backbone's rate, as a multiple of `lr`.
        weight_decay: None keeps the optimiser's own, 0.001 for "sgd".
        optimizer: "sgd" (Nesterov, momentum 0.9), "adam", "relative" (Adam, scaled to each tensor), or a function
            from parameter groups to an optimiser.
        decay_power: Rates are multiplied by (1 + decay_rate t/T)^−decay_power, so 0 keeps them constant.
        decay_rate: See `decay_power`.
        views: How images are augmented.
        setting: Whether the images hold the model's classes, only some ("partial"), or others too ("open").
        rejection: How an open set's unknown images are told: "per-image" by each one's own entropy, or the papers'
            "two-means" on all the entropies, which always rejects some.
        seed: Decides shuffles, views and dropout. None takes torch's, which `seed_everything` sets.
    """

    default_epochs = 15  # when the Trainer has no limit

    def __init__(
        self,
        model: Classifier | str | Path,
        *,
        lr: float | None = None,
        backbone_factor: float = 0.1,
        weight_decay: float | None = None,
        optimizer: optimisers.OptimizerChoice = "sgd",
        decay_power: float = 0.75,
        decay_rate: float = 10.0,
        views: Views | None = None,
        setting: Setting = "closed",
        rejection: Rejection = "per-image",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("setting", setting, get_args(Setting))
        check_choice("rejection", rejection, get_args(Rejection))
        if isinstance(optimizer, str):
            check_choice("optimizer", optimizer, optimisers.NAMED)
        if isinstance(model, nn.Module):
            trainers.refuse_compiled_shells(model)
        if not isinstance(model, Classifier | str | Path):
            raise TypeError(f"Expected a Classifier, not a {type(model).__name__}. See `Classifier.wrap`.")
        self.save_hyperparameters(ignore="model", logger=False)  # loggers get `settings`
        # Only the outermost call can be repeated: a subclass may fix some arguments of its base.
        self._arguments = self.keep_arguments(inspect.currentframe(), checkpoints.plain)

        self.model = (copy.deepcopy(model) if isinstance(model, Classifier) else Classifier.load(model)).eval()
        self.lr, self.backbone_factor, self.weight_decay = lr, backbone_factor, weight_decay
        self.optimizer, self.decay_power, self.decay_rate = optimizer, decay_power, decay_rate
        self.views, self.setting, self.rejection = views or Views(), setting, rejection
        self.seed = torch.initial_seed() if seed is None else int(seed)
        self.evaluation, self.guard, self.history = Evaluation(), FiniteGuard(), History()
        self.memory = MemoryReuse()
        self.states: dict[str, State] = {}
        self._resolved: dict[str, Any] = {}  # the default that each setting took, or None where it was given
        self._identity = object()
        self.fitted_images: str | None = None

    @property
    def open_set(self) -> OpenSet:
        """The rule that rejects unknown images, or False where there are none."""
        return self.setting == "open" and self.rejection

    def defaults(self) -> dict[str, Any]:
        """What each attribute that was left at None stands for. It is asked once the Trainer's callbacks are known."""
        return optimisers.DEFAULTS[self.optimizer] if isinstance(self.optimizer, str) else {}

    def _resolve_defaults(self) -> None:
        for name, value in self.defaults().items():
            self._resolve(name, value)

    def _resolve(self, name: str, default: Any) -> None:
        open_to_default = getattr(self, name) in (None, self._resolved.get(name))  # an earlier run's may not hold
        self._resolved[name] = default if open_to_default else None
        if open_to_default:
            setattr(self, name, default)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments as the run uses them, which is what loggers, the report and records show."""
        settings = {
            **self.hparams,
            **{name: getattr(self, name) for name in (*self._resolved, "views", "setting", "seed")},
        }
        if type(self).configure_optimizers is not ClassifierModule.configure_optimizers and self.attached_trainer:
            for optimizer in self.trainer.optimizers:  # a subclass's own
                own = {name: optimizer.param_groups[-1].get(name) for name in ("lr", "initial_lr", "weight_decay")}
                settings |= {"optimizer": type(optimizer).__name__, "lr": own["initial_lr"] or own["lr"]}
                settings["weight_decay"] = own["weight_decay"]
        for state in self.states.values():
            settings |= state.settings()
        return checkpoints.plain(settings)

    # The run

    def on_data_attached(self) -> None:
        expect_data(self.trainer)

    def on_fit_called(self) -> None:
        trainers.begin_fit(self.trainer, self._identity, self.default_epochs)

    @property
    def data(self) -> DomainDataModule:
        return adopted_data(self.trainer)

    @property
    def steps_per_epoch(self) -> int:
        return -(-int(self.trainer.num_training_batches) // self.trainer.accumulate_grad_batches)

    @property
    def total_steps(self) -> int:
        return max(1, int(self.trainer.estimated_stepping_batches))

    @property
    def progress(self) -> float:
        """t/T: the share of the run's optimiser steps that are done."""
        return self.global_step / self.total_steps

    def configure_callbacks(self) -> list[State]:
        self.states = cast(self, self.attached_trainer)
        return list(self.states.values())

    def setup(self, stage: str) -> None:
        trainers.refuse_unsupported(self.trainer, self.model)
        self.data  # noqa: B018 (takes over any other source of batches)
        self._resolve_defaults()
        if stage != "fit":
            return
        self.seed = self.trainer.strategy.broadcast(self.seed)
        if self.trainer.world_size > 1:
            trainers.freeze_unused(self.model)
        self.train()
        images = self.data.fingerprint
        if self.global_step and images != self.fitted_images:
            internals.start_over(self.trainer)
        self.fitted_images = images
        if self.global_step == 0:
            self._reset_states()

    def _reset_states(self) -> None:
        for state in self.states.values():
            state.reset(self)

    def on_train_end(self) -> None:
        make_equal(self.model.buffers(), self.trainer)

    def on_fit_end(self) -> None:
        self.eval()

    def lr_factor(self) -> float:
        """What the schedule multiplies the rates by at this step."""
        return optimisers.decay(self.progress, self.decay_power, self.decay_rate)

    def configure_optimizers(self) -> Any:
        fused = optimisers.can_fuse(self.trainer)
        settings = (self.optimizer, self.lr, self.weight_decay, self.backbone_factor, fused)
        optimizer = optimisers.build_optimizer(self, self.model.encoder, *settings)
        for name in ("lr", "weight_decay"):
            if getattr(self, name) is None:  # a function's own
                self._resolve(name, optimizer.defaults.get(name))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: self.lr_factor())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    # Training

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        """The terms whose sum is this batch's loss."""
        raise NotImplementedError

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        with self._seeded(batch_idx):
            terms = self.terms(batch)
        self.guard.watch(terms, self.global_step)
        loss = torch.stack(list(terms.values())).sum()
        summaries = {name: value for state in self.states.values() for name, value in state.summary().items()}
        for name, value in ({"loss": loss} | terms | summaries).items():
            # Values are equal on all processes. Only the epoch's are synchronised, which Lightning insists on.
            self.log(f"train/{name}", value, batch_size=1)
            self.log(f"epoch/{name}", value, batch_size=1, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def _seeded(self, batch_idx: int) -> AbstractContextManager[None]:
        """A step's random draws depend on its place in the run alone, so there is no random state to resume."""
        place = [self.seed, self.global_step, batch_idx % self.trainer.accumulate_grad_batches, self.global_rank]
        return seeded(int(np.random.SeedSequence(place).generate_state(1)[0]), self.device)

    def in_fp32(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=False)

    def view(self, name: str, images: Tensor) -> Tensor:
        """Draw a view. A number after its name, as in "strong2", tells two draws of one kind apart."""
        with self.in_fp32():
            return getattr(self.views, name.rstrip("0123456789"))(images, self.model.preprocessing.image_size)

    def gathered(self, model: Classifier, views: dict[str, Tensor], indices: Tensor) -> dict[str, Outputs]:
        """Run the views through `model` as one batch, and gather each one's outputs to match the global `indices`."""
        features = model.features(torch.cat(list(views.values())) if len(views) > 1 else next(iter(views.values())))
        columns = (features, model.classify(features))
        by_view = (gather(torch.stack(column.chunk(len(views)), dim=1), self.trainer).unbind(1) for column in columns)
        return {name: Outputs(indices, *pair) for name, *pair in zip(views, *by_view, strict=True)}

    # Evaluation

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def evaluate(self, batch: Batch) -> tuple[Outputs, Tensor]:
        """The global batch's outputs on the test view, and its labels, without the repeats that pad it."""
        indices, labels = gather(batch.indices, self.trainer), gather(batch.labels, self.trainer)
        outputs = self.gathered(self.model, {"test": self.view("test", batch.images)}, indices)["test"]
        real = slice(len(indices.unique()) if self.trainer.world_size > 1 else None)
        return outputs.rows(real), labels[real]

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        outputs, labels = self.evaluate(batch)
        return {"outputs": outputs, "labels": labels}

    def test_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int) -> Outputs:
        """Every process returns the whole global batch, so `Outputs.join` of the result has each image once."""
        return self.evaluate(batch)[0]

    # Checkpoints

    def _run_description(self) -> dict[str, Any]:
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "method": type(self).__name__,
            "classifier": self.model.describe(),
            "arguments": self._arguments,
            "images": self.fitted_images,
            "roles": sorted(it.role for it in vars(self).values() if isinstance(it, State) and not it.optional),
            "seed": self.seed,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.guard.check(self)
        checkpoint[checkpoints.KEY] = self._run_description()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoints.entry(checkpoint)
        if self.attached_trainer is not None and self.trainer.state.fn == "fit":
            if saved["format_version"] == 1:
                saved = checkpoints.as_format_2(checkpoint, self.model.absent, self.data)
                self._warn_of_new_defaults(released.unsaid(type(self), checkpoint["hyper_parameters"]))
            checkpoints.refuse_other_run(saved, self._run_description())
            self._reset_states()  # this Trainer may hold what a later step left, and the callbacks are restored next
        self.seed, self.fitted_images = saved["seed"], saved["images"]

    def _warn_of_new_defaults(self, old: dict[str, Any]) -> None:
        settings = self.settings
        if changed := {name: value for name, value in old.items() if settings.get(name) != value}:
            rank_zero_warn(
                f"This run began with {changed}. It keeps its rates, and takes this method's other settings. "
                f"To keep them all, make the method with `{type(self).__name__}.load_from_checkpoint(path)`."
            )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = "cpu", *, module: nn.Module | None = None, **options: Any
    ) -> Self:
        """The module as it was saved. `options` override its arguments, and `module` is as in `Classifier.load`."""
        options.pop("weights_only", None)  # it always is
        checkpoint = torch.load(checkpoint_path, map_location, weights_only=True)
        saved = checkpoints.entry(checkpoint)
        stored = checkpoint["hyper_parameters"]
        arguments = checkpoints.revived(
            {name: stored[name] for name in saved["arguments"] if name in stored.keys() - options}
        )
        if saved["format_version"] == 1 and inspect.getfullargspec(cls).varkw:  # a subclass may pass none on
            arguments |= released.unsaid(cls, stored)
        if "model" not in options:
            options["model"] = Classifier.from_description(saved["classifier"], module)
        loaded = cls(**arguments | options)
        if saved["format_version"] == 1:  # the run had that release's defaults
            if stored.get("views") is None and "views" not in options:
                loaded.views = Views(flip=True)
            loaded.rejection = options.get("rejection", "two-means")
            loaded.hparams.update(checkpoints.plain({"views": loaded.views, "rejection": loaded.rejection}))
        loaded.on_load_checkpoint(checkpoint)
        loaded.load_state_dict(checkpoint["state_dict"])
        return loaded
