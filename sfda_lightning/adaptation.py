"""The whole job in one call: a model and a folder in; a model, predictions and a report out."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, cast

import lightning as L
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.utils.data import DataLoader, Dataset

from sfda_lightning.callbacks import CollapseGuard, GivenLabels, Guide, LabelFreeScores, State
from sfda_lightning.data import DatasetDataModule, DomainDataModule, ImageFolderDataModule, Label, as_datamodule
from sfda_lightning.data.names import match_names
from sfda_lightning.files import claimed
from sfda_lightning.hardware import fast_precision
from sfda_lightning.jobs import Adaptation, AdaptJob, PredictJob
from sfda_lightning.methods import SHOT, Consensus, Method
from sfda_lightning.methods.consensus import epochs_for
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_positive, check_spelling
from sfda_lightning.resuming import as_list, exit_on_sigterm, guide_of, resumable_trainer, run_name
from sfda_lightning.rounds import Labels, Read, all_rounds, reader, that_teach
from sfda_lightning.target.guides import SIGLIP2, GuideModel
from sfda_lightning.workshop import RESULTS, UNFINISHED, Workshop, refuse_replacing

Images = str | Path | Dataset | DataLoader | L.LightningDataModule
C = TypeVar("C", bound=L.Callback)
SKIP_IMAGES = {"limit_predict_batches": 1.0, "fast_dev_run": False}  # Trainer options, unless they have these values
TO_CHECK = " To check that result against these labels, with no training, call `check(out, labels)`."
log = logging.getLogger(__name__)


@exit_on_sigterm()
def adapt(
    model: Classifier | nn.Module | str | Path,
    images: Images,
    out: str | Path,
    *,
    labels: Labels | None = None,
    method: Callable[..., Method] | None = None,
    guide: Guide | GuideModel | str | None = SIGLIP2,
    epochs: int | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    overwrite: bool = False,
    logger: Logger | None = None,
    upload_images: bool = False,
    trainer_options: dict[str, Any] | None = None,
    **options: Any,
) -> Adaptation:
    """Adapt a copy of `model` to `images`, and write it, predictions.csv, to_label.csv and report.html into `out`.

    The same call takes up an interrupted one. If the run collapses, the result is the last sound model.

    Args:
        model: A Classifier, its file, or a network that `Classifier.wrap` needs no arguments for.
        images: A folder, a Dataset, a DataLoader or a DataModule. Their own labels only measure, and never train.
        out: The folder for the results.
        labels: A filled to_label.csv, any list of images and classes, a mapping from path to class, or several of
            these. They teach, except those whose use is "check", on which the verdict rests.
        method: A method's class. None is `Consensus`, or `SHOT` if there is neither a guide nor a label that teaches.
        guide: The frozen model that helps decide the labels, or None for none. It is downloaded at its first use.
            A method without pseudo-labels does not use it. Given by name, its embeddings are kept for the next call.
        epochs: Passes over the images. None is 5 at most, and for `Consensus` more where one has under 24 steps.
        batch_size: Over all the devices. None is the DataModule's or DataLoader's, or else 32 for `Consensus` and 64.
        num_workers: Loader processes for each device. None is the DataModule's or DataLoader's, or else 0.
        overwrite: Whether to replace an earlier result in `out`.
        logger: Any Lightning logger. A `WandbLogger` gets the report and the model too.
        upload_images: Whether W&B also gets thumbnails and file names.
        trainer_options: For the Trainer. It takes one device, unless `devices` or `num_nodes` say otherwise.
        options: For the method, such as `descriptions`, `prior`, `views` or `lr`.
    """
    check_positive(epochs=epochs)
    out = Path(out).expanduser()
    results = [out / name for name in RESULTS]
    _refuse_replacing_source(model, results)
    # Where there is unfinished work, the files may be this call's own. The workshop can tell.
    refuse_replacing(results, overwrite or (out / UNFINISHED).exists(), TO_CHECK * (labels is not None))
    source, given = _classifier(model), trainer_options or {}
    data, callbacks = _datamodule(images, source, batch_size, num_workers), as_list(given.get("callbacks"))
    # Files are read once, as this very run may replace them. A method may bring a setting of its own.
    found = _labels(labels, reader(data, source.classes, method is not None or options.get("setting") == "open"))
    guide = Guide(guide, cache=True) if isinstance(guide, str | Path) else guide
    teaches = bool(that_teach(found))
    kind = method or (Consensus if teaches or guide is not None else SHOT)
    check_spelling(options, kind, beside=adapt, elsewhere={"trainer_options": L.Trainer})
    module = _method(kind, source, guide, options, callbacks)
    if teaches and not any(it.requires_grad for it in module.model.head.parameters()):
        # A fixed head would keep the classes where the source model put them.
        module = _method(kind, source, guide, {"train_head": True} | options, callbacks)
    alone = kind in (Consensus, SHOT) and not (logger or callbacks or given.get("logger"))
    data.bind(module.model, module.setting)
    if found:
        callbacks.append(teaching := GivenLabels(found))
        teaching.bind(module, data)
    if batch_size is None and not isinstance(images, DataLoader | L.LightningDataModule):
        data.batch_size = module.default_batch_size

    steps = max(1, data.num_images // data.batch_size)
    epochs = epochs or (epochs_for(steps) if isinstance(module, Consensus) else min(5, module.default_epochs))
    # Logging a step waits for the device, but a short run should still have a curve.
    defaults = {"max_epochs": epochs, "logger": logger or False, "log_every_n_steps": min(50, steps)}
    settings = _trainer_settings(module.model, defaults | given | {"callbacks": callbacks})
    _callback(settings, LabelFreeScores)
    guard = _callback(settings, CollapseGuard)
    workshop = Workshop(out, run_name(module, data, settings), overwrite)
    trainer = resumable_trainer(workshop.checkpoint, **settings)
    with _claims(results, trainer):
        if trainer.world_size > 1 and (used := guide_of(module, settings)) and not workshop.checkpoint.exists():
            used.model.preprocessing  # noqa: B018 (a guide that cannot be had says so once, and not in each process)
        result = AdaptJob(trainer, module, data, workshop, guard, logger, upload_images, alone).launch()
    for note in result.notes if trainer.is_global_zero else ():
        log.warning(note)
    return result


@exit_on_sigterm()
def predict(
    model: Classifier | nn.Module | str | Path,
    images: Images,
    out: str | Path,
    *,
    open_set: bool = False,
    batch_size: int | None = None,
    num_workers: int | None = None,
    overwrite: bool = False,
    trainer_options: dict[str, Any] | None = None,
) -> None:
    """Write the file `out`, with each image's path, class and confidence. Nothing is trained.

    With `open_set`, an image that the model is unsure of is unknown, as under `setting="open"`.
    The other arguments are as in `adapt`.
    """
    out = Path(out).expanduser()
    _refuse_replacing_source(model, [out])
    refuse_replacing([out], overwrite)
    module = Method(_classifier(model), setting="open" if open_set else "closed")
    data = _datamodule(images, None, batch_size, num_workers)
    defaults = {"logger": False, "enable_checkpointing": False}
    trainer = L.Trainer(**_trainer_settings(module.model, defaults | (trainer_options or {})))
    with _claims([out], trainer):
        PredictJob(trainer, module, data, out, overwrite).launch()


def folder_images(folder: str | Path, model: Classifier | None, **options: Any) -> ImageFolderDataModule:
    """A folder as `adapt` reads it: its sub-folders are labels if one is named after a class of `model`."""
    if model is not None and match_names((labelled := ImageFolderDataModule(folder, **options)).classes, model.classes):
        return labelled
    return ImageFolderDataModule(folder, labels=False, **options)


@contextmanager
def _claims(files: list[Path], trainer: L.Trainer) -> Iterator[None]:
    """Only the first process writes, so it alone claims the files."""
    with ExitStack() as claims:
        for file in files if trainer.is_global_zero else ():
            claims.enter_context(claimed(file))
        yield


def _labels(labels: Labels | None, read: Read) -> dict[str, Label]:
    def read_or_warn(some: Any) -> dict[str, Label]:
        if not (found := read(some)) and isinstance(some, str | PathLike):
            log.warning("%s has no class filled in. The report saves its own copy among your downloads.", some)
        return found

    return {} if labels is None else all_rounds(labels, read_or_warn)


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
    make: Callable[..., Method], model: Classifier, guide: Any, options: dict[str, Any], callbacks: list[Any]
) -> Method:
    options = {"optimizer": "relative", "seed": 0, **options}
    module = make(model, guide=guide, **options)
    labelled = any(isinstance(part, State) and part.role == "labels" for part in (*vars(module).values(), *callbacks))
    return module if labelled or guide is None else make(model, guide=None, **options)


def _datamodule(
    images: Images, model: Classifier | None, batch_size: int | None, num_workers: int | None
) -> DomainDataModule:
    """The images as they are now."""
    check_positive(batch_size=batch_size)
    given: dict[str, Any] = {
        name: it for name, it in {"batch_size": batch_size, "num_workers": num_workers}.items() if it is not None
    }
    if isinstance(images, str | PathLike):
        return folder_images(Path(images), model, **given)
    if not isinstance(images, DomainDataModule):
        data = as_datamodule(images, "predict" if model is None else "fit", **given)
        if model is not None and data.classes and not match_names(data.classes, model.classes):  # as with sub-folders
            cast(DatasetDataModule, data).ignore_labels()
        return data
    images.prepare_data()  # the images are listed before a Trainer would fetch them
    images.relist()
    if given:
        vars(images := copy.copy(images)).update(given)
    return images


def _trainer_settings(model: Classifier, options: dict[str, Any]) -> dict[str, Any]:
    check_spelling(options, L.Trainer)
    for name, harmless in SKIP_IMAGES.items():
        value = options.get(name)
        if value not in (None, harmless) or (value and isinstance(value, int)):  # 1 is one batch, and 1.0 is all
            raise ValueError(f"Remove {name} from trainer_options: the results would lack some of the images.")
    defaults: dict[str, Any] = {"devices": 1, "enable_model_summary": False, "num_sanity_val_steps": 0}
    if not any(isinstance(plugin, Precision) for plugin in as_list(options.get("plugins"))):
        defaults["precision"] = fast_precision(model, options.get("accelerator", "auto"), options.get("devices", 1))
    return defaults | options | {"callbacks": as_list(options.get("callbacks"))}


def _callback(settings: dict[str, Any], kind: type[C]) -> C:
    """The user's callback of this class, or else a new one, which is added to the `settings`."""
    if not any(isinstance(callback, kind) for callback in settings["callbacks"]):
        settings["callbacks"].append(kind())
    return next(callback for callback in settings["callbacks"] if isinstance(callback, kind))
