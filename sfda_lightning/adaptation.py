"""The whole job in one call: a model and a folder in; a model, predictions and a report out."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint, GradientAccumulationScheduler, Timer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins import Precision
from torch import nn

from sfda_lightning.callbacks import CollapseGuard, Guide, LabelFreeScores, NonFiniteError, State
from sfda_lightning.data import DomainDataModule, ImageFolderDataModule
from sfda_lightning.data.names import match_names
from sfda_lightning.files import claimed
from sfda_lightning.hardware import fast_precision
from sfda_lightning.identity import identity
from sfda_lightning.methods import SHOT, Consensus, Method
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_positive
from sfda_lightning.outputs import Outputs
from sfda_lightning.reporting import Report, write_predictions
from sfda_lightning.resuming import as_list, exit_on_sigterm, fit_or_resume, resumable_trainer
from sfda_lightning.target.guides import SIGLIP2, GuideModel
from sfda_lightning.workshop import MODEL, PREDICTIONS, REPORT, RESULTS, UNFINISHED, Workshop, refuse_replacing

Images = str | Path | DomainDataModule
C = TypeVar("C", bound=L.Callback)
SKIP_IMAGES = {"limit_predict_batches": 1.0, "fast_dev_run": False}  # Trainer options, unless they have these values
ONLY_WATCH = ("logger", "log_every_n_steps", "enable_progress_bar", "enable_model_summary", "profiler")
FEWEST_STEPS = 30  # that Consensus needs to learn its labels
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` returns. `before` and `after` are in the order of `paths`, and `notes` head the report too."""

    method: Method
    paths: list[str]
    before: Outputs
    after: Outputs
    notes: list[str]

    @property
    def model(self) -> Classifier:
        return self.method.model


@exit_on_sigterm()
def adapt(
    model: Classifier | nn.Module | str | Path,
    images: Images,
    out: str | Path,
    *,
    method: Callable[..., Method] | None = None,
    guide: Guide | GuideModel | str | None = SIGLIP2,
    epochs: int | None = None,
    overwrite: bool = False,
    logger: Logger | None = None,
    upload_images: bool = False,
    trainer_options: dict[str, Any] | None = None,
    **options: Any,
) -> Adaptation:
    """Adapt a copy of `model` to `images`, and write model.safetensors, predictions.csv and report.html into `out`.

    The same call takes up an interrupted one. If the run collapses, the result is the last sound model.

    Args:
        model: A Classifier, its file, or a network that `Classifier.wrap` needs no arguments for.
        images: A folder, or a DataModule. Sub-folders named after classes give the report its accuracies.
        out: The folder for the results.
        method: A method's class. None is `Consensus`, or `SHOT` if there is no guide.
        guide: The frozen model that helps decide the labels, or None for none. It is downloaded at its first use.
            A method without pseudo-labels does not use it.
        epochs: Passes over the images. None is 5, or for `Consensus` 10, and more on a small set.
        overwrite: Whether to replace an earlier result in `out`.
        logger: Any Lightning logger. A `WandbLogger` gets the report and the model too.
        upload_images: Whether W&B also gets thumbnails and file names.
        trainer_options: For the Trainer, which takes one device.
        options: For the method, such as `descriptions`, `prior`, `views` or `lr`.
    """
    check_positive(epochs=epochs)
    out = Path(out).expanduser()
    results = [out / name for name in RESULTS]
    with ExitStack() as claims:
        for file in results:
            claims.enter_context(claimed(file))
        _refuse_replacing_source(model, results)
        # Where there is unfinished work, the files may be this call's own. The workshop can tell.
        refuse_replacing(results, overwrite or (out / UNFINISHED).exists())
        module = _method(method, _classifier(model), guide, options, as_list((trainer_options or {}).get("callbacks")))
        data = _datamodule(images, module.model, 32 if isinstance(module, Consensus) else 64)
        data.bind(module.model, module.setting)

        steps = max(1, data.num_images // data.batch_size)
        epochs = epochs or (max(10, -(-FEWEST_STEPS // steps)) if isinstance(module, Consensus) else 5)
        # Logging a step waits for the device, but a short run should still have a curve.
        defaults = {"max_epochs": epochs, "logger": logger or False, "log_every_n_steps": min(50, steps)}
        settings = _trainer_settings(module.model, defaults | (trainer_options or {}))
        _callback(settings, LabelFreeScores)
        guard = _callback(settings, CollapseGuard)
        workshop = Workshop(out, _run_name(module, data, settings), overwrite)
        trainer = resumable_trainer(workshop.checkpoint, **settings)
        if (used := _guide(module, settings)) and not workshop.checkpoint.exists():
            used.model.preprocessing  # noqa: B018 (a guide that cannot be had says so before any work)
        before = _outputs(trainer, module, data)
        with suppress(NonFiniteError), warnings.catch_warnings():  # the guard has gone back to sound weights
            warnings.filterwarnings("ignore", ".*does not have many workers")
            warnings.filterwarnings("ignore", "Total length of `list`")  # unlabelled images have no validation
            fit_or_resume(trainer, module, data, workshop.checkpoint)
        after = _outputs(trainer, module, data)

        report = cache(lambda: Report(module, data, before, after, _notes(guard)))  # made last, once the model is safe
        workshop.deliver(
            {
                MODEL: module.model.eval().save,
                PREDICTIONS: lambda file: _write_predictions(file, module, data, after),
                REPORT: lambda file: report().write(file),
            }
        )
    for note in (notes := report().notes):
        log.warning(note)
    if isinstance(logger, WandbLogger):
        report().log(logger, upload_images)
    return Adaptation(module, data.paths, before, after, notes)


@exit_on_sigterm()
def predict(
    model: Classifier | str | Path,
    images: Images,
    out: str | Path,
    *,
    open_set: bool = False,
    overwrite: bool = False,
    trainer_options: dict[str, Any] | None = None,
) -> None:
    """Write the file `out`, like `adapt`'s predictions.csv, for any images. Nothing is trained.

    With `open_set`, an image that the model is unsure of is unknown, as under `setting="open"`.
    """
    out = Path(out).expanduser()
    with claimed(out):
        _refuse_replacing_source(model, [out])
        refuse_replacing([out], overwrite)
        module = Method(_classifier(model), setting="open" if open_set else "closed")
        data = _datamodule(images)
        defaults = {"logger": False, "enable_checkpointing": False}
        trainer = L.Trainer(**_trainer_settings(module.model, defaults | (trainer_options or {})))
        outputs = _outputs(trainer, module, data)
        refuse_replacing([out], overwrite)  # it may have appeared meanwhile
        _write_predictions(out, module, data, outputs)


def _refuse_replacing_source(model: object, results: list[Path]) -> None:
    if isinstance(model, str | Path) and any(it.exists() and it.samefile(Path(model).expanduser()) for it in results):
        raise FileExistsError(f"The result would replace {model}, the model to adapt. Choose another `out`.")


def _classifier(model: Classifier | nn.Module | str | Path) -> Classifier:
    if isinstance(model, str | Path):
        return Classifier.load(Path(model).expanduser())
    if isinstance(model, Classifier):
        return model
    try:
        return Classifier.wrap(model)
    except ValueError as error:
        raise ValueError(f"Call Classifier.wrap(model, classes, ...) first. {error}") from error


def _method(
    kind: Callable[..., Method] | None, model: Classifier, guide: Any, options: dict[str, Any], callbacks: list[Any]
) -> Method:
    make: Callable[..., Method] = kind or (SHOT if guide is None else Consensus)
    options = {"optimizer": "relative", "seed": 0, **options}
    module = make(model, guide=guide, **options)
    labelled = any(isinstance(part, State) and part.role == "labels" for part in (*vars(module).values(), *callbacks))
    return module if labelled or guide is None else make(model, guide=None, **options)


def _datamodule(images: Images, model: Classifier | None = None, batch_size: int = 64) -> DomainDataModule:
    """The images as they are now. Sub-folders are labels if one is named after a class of `model`."""
    if isinstance(images, DomainDataModule):
        images.prepare_data()  # the images are listed before a Trainer would fetch them
        images.relist()
        return images
    if model is not None and match_names(
        (labelled := ImageFolderDataModule(images, batch_size=batch_size)).classes, model.classes
    ):
        return labelled
    return ImageFolderDataModule(images, labels=False, batch_size=batch_size)


def _trainer_settings(model: Classifier, options: dict[str, Any]) -> dict[str, Any]:
    for name, harmless in SKIP_IMAGES.items():
        if options.get(name) not in (None, harmless):
            raise ValueError(f"Remove {name} from trainer_options: the results would lack some of the images.")
    defaults: dict[str, Any] = {"devices": 1, "enable_model_summary": False, "num_sanity_val_steps": 0}
    if not any(isinstance(plugin, Precision) for plugin in as_list(options.get("plugins"))):
        defaults["precision"] = fast_precision(model, options.get("accelerator", "auto"))
    return defaults | options | {"callbacks": as_list(options.get("callbacks"))}


def _callback(settings: dict[str, Any], kind: type[C]) -> C:
    """The user's callback of this class, or else a new one, which is added to the `settings`."""
    if not any(isinstance(callback, kind) for callback in settings["callbacks"]):
        settings["callbacks"].append(kind())
    return next(callback for callback in settings["callbacks"] if isinstance(callback, kind))


def _guide(module: Method, settings: dict[str, Any]) -> Guide | None:
    """The user's callback, or else the method's own."""
    return next((it for it in (*settings["callbacks"], *vars(module).values()) if isinstance(it, Guide)), None)


def _run_name(module: Method, data: DomainDataModule, settings: dict[str, Any]) -> str:
    """Names the checkpoint, so that only a call that would train the same model resumes it."""
    method = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    tensors = [*module.named_parameters(), *module.named_buffers()]
    model = (repr(module), module.model.describe(), [(name, it, it.requires_grad) for name, it in tensors])
    images = (data.fingerprint, data.batch_size, data.scoring_images.labels)  # a checkpoint holds accuracies too
    training = {name: value for name, value in settings.items() if name not in ONLY_WATCH}
    training["callbacks"] = [callback for callback in settings["callbacks"] if _steers_training(callback)]
    guide = (used := _guide(module, settings)) and (used.model.describe() or used.model)
    return identity(type(module), dict(module.hparams), guide, method, model, images, training)


def _steers_training(callback: L.Callback) -> bool:
    """Whether the callback keeps state or takes part in the loss. Any other is taken only to watch."""
    base = State if isinstance(callback, State) else L.Callback
    hooks = [name for name in ("state_dict", "reset", "before_loss", "after_loss") if hasattr(base, name)]
    active = any(getattr(type(callback), name) is not getattr(base, name) for name in hooks)
    return isinstance(callback, GradientAccumulationScheduler) or (
        active and not isinstance(callback, Checkpoint | Timer)
    )


def _outputs(trainer: L.Trainer, module: Method, data: DomainDataModule) -> Outputs:
    if trainer.num_devices * trainer.num_nodes > 1:
        raise ValueError("adapt takes one device. For several, give the method and callbacks to your own Trainer.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have many workers")  # images are decoded ahead, in threads
        batches: Any = trainer.predict(module, data)
    if not batches or not (outputs := Outputs.join(batches)).indices.equal(torch.arange(len(data.paths))):
        raise ValueError("The Trainer did not predict every image. Check trainer_options and their callbacks.")
    return outputs


def _write_predictions(file: Path, module: Method, data: DomainDataModule, outputs: Outputs) -> None:
    paths = data.paths
    order = sorted(range(len(paths)), key=paths.__getitem__)
    write_predictions(file, sorted(paths), outputs.logits[order], module.model.classes, module.open_set)


def _notes(guard: CollapseGuard) -> list[str]:
    if guard.cause is None:
        return []
    kept = f"the model of step {guard.sound_step}, the last sound one" if guard.sound_step else "the source model"
    return [f"Adaptation collapsed: {guard.cause}. These results are from {kept}. A lower `lr` may help."]
