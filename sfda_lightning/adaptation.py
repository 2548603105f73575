"""The whole job in one call: a model and a folder in; a model, predictions and a report out."""

import hashlib
import logging
import re
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import safetensors.torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, WandbLogger
from torch import nn

from sfda_lightning.callbacks import CollapseGuard, Guide, LabelFreeScores, NonFiniteError
from sfda_lightning.callbacks.guide import DINOV2_SMALL
from sfda_lightning.data import DomainDataModule, ImageFolderDataModule
from sfda_lightning.data.names import match_names
from sfda_lightning.hardware import fast_precision
from sfda_lightning.methods import SHOT, Method
from sfda_lightning.methods.checkpoints import AtomicCheckpoints, plain
from sfda_lightning.models import Classifier
from sfda_lightning.options import check_positive
from sfda_lightning.outputs import Outputs
from sfda_lightning.reporting import Report, write_predictions

MODEL, PREDICTIONS, REPORT = RESULTS = ("model.safetensors", "predictions.csv", "report.html")
Images = str | Path | DomainDataModule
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


def adapt(
    model: Classifier | nn.Module | str | Path,
    images: Images,
    out: str | Path,
    *,
    method: Callable[..., Method] = SHOT,
    guide: Guide | str | None = DINOV2_SMALL,
    epochs: int = 5,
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
        method: A method's class.
        guide: The frozen encoder that pseudo-labels come from, or None for none. It is downloaded at its first use.
        epochs: Passes over the images.
        overwrite: Whether to replace an earlier result in `out`.
        logger: Any Lightning logger. A `WandbLogger` gets the report and the model too.
        upload_images: Whether W&B also gets thumbnails and file names.
        trainer_options: For the Trainer, which takes one device.
        options: For the method, such as `prior`, `views` or `lr`.
    """
    check_positive(epochs=epochs)
    out = Path(out).expanduser()
    _refuse_overwriting(out, model, overwrite)
    source = _classifier(model)
    module = method(source, **{"guide": guide, "optimizer": "relative", "seed": 0} | options)
    data = _datamodule(images, source)
    data.prepare_data()  # the images are counted before a Trainer would fetch them

    out.mkdir(parents=True, exist_ok=True)
    workshop, guard = out / ".unfinished", CollapseGuard()
    settings = {"max_epochs": epochs, "logger": logger or False} | (trainer_options or {})
    # Logging a step waits for the device, but a short run should still have a curve.
    settings.setdefault("log_every_n_steps", min(50, max(1, data.num_images // data.batch_size)))
    name = _run_name(module, data, settings)
    saver = ModelCheckpoint(workshop, name, enable_version_counter=False, save_on_train_epoch_end=True)
    trainer = _trainer(source, settings, [LabelFreeScores(), guard, saver])
    checkpoint = workshop / f"{name}.ckpt"
    before = _outputs(trainer, module, data)
    with suppress(NonFiniteError), warnings.catch_warnings():  # the guard has gone back to sound weights
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists|.*does not have many workers")
        warnings.filterwarnings("ignore", "Total length of `list`")  # unlabelled images have no validation
        trainer.fit(module, data, ckpt_path=checkpoint if checkpoint.exists() else None)
    after = _outputs(trainer, module, data)

    notes = _notes(guard)
    module.model.eval().save(workshop / MODEL)
    write_predictions(workshop / PREDICTIONS, *_by_path(data, after), source.classes, module.setting == "open")
    try:
        report = Report(module, data, before, after, notes)
        report.write(workshop / REPORT)
    except Exception:  # a fault in a figure must not cost the model
        _publish(workshop, out)
        raise
    _publish(workshop, out)
    for note in notes:
        log.warning(note)
    if isinstance(logger, WandbLogger):
        report.log(logger, upload_images)
    return Adaptation(module, data.paths, before, after, notes)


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

    With `open_set`, the least certain group of these images is unknown, as under `setting="open"`.
    """
    out = Path(out).expanduser()
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists. Choose another name, or pass overwrite=True.")
    module = Method(_classifier(model), setting="open" if open_set else "closed")
    data = images if isinstance(images, DomainDataModule) else ImageFolderDataModule(images, labels=False)
    trainer = _trainer(module.model, {"logger": False, "enable_checkpointing": False} | (trainer_options or {}), [])
    outputs = _outputs(trainer, module, data)
    write_predictions(out, *_by_path(data, outputs), module.model.classes, open_set)


def _refuse_overwriting(out: Path, model: object, overwrite: bool) -> None:
    earlier = [out / name for name in RESULTS if (out / name).exists()]
    if isinstance(model, str | Path) and any(path.samefile(Path(model).expanduser()) for path in earlier):
        raise FileExistsError(f"The result would replace {model}, the model to adapt. Choose another `out`.")
    if earlier and not overwrite:
        raise FileExistsError(f"{earlier[0]} exists. Choose another `out`, or pass overwrite=True.")


def _classifier(model: Classifier | nn.Module | str | Path) -> Classifier:
    if isinstance(model, str | Path):
        return Classifier.load(Path(model).expanduser())
    if isinstance(model, Classifier):
        return model
    try:
        return Classifier.wrap(model)
    except ValueError as error:
        raise ValueError(f"Call Classifier.wrap(model, classes, ...) first. {error}") from error


def _datamodule(images: Images, model: Classifier) -> DomainDataModule:
    """Sub-folders are labels, unless none is named after a class."""
    if isinstance(images, DomainDataModule):
        return images
    labelled = ImageFolderDataModule(images)
    return labelled if match_names(labelled.classes, model.classes) else ImageFolderDataModule(images, labels=False)


def _run_name(module: Method, data: DomainDataModule, settings: dict[str, Any]) -> str:
    """Names the checkpoint, so that only the very same call resumes it."""
    weights = safetensors.torch.save({name: value.contiguous().clone() for name, value in module.state_dict().items()})
    code = re.sub(r" at 0x\w+", "", repr((type(module), module.optimizer, module.views)))
    training = plain({name: value for name, value in settings.items() if name not in ("callbacks", "logger")})
    call = (code, dict(module.hparams), module.model.describe(), training, data.batch_size, data.fingerprint)
    return hashlib.sha256(weights + ascii(call).encode()).hexdigest()[:16]


def _publish(workshop: Path, out: Path) -> None:
    """Move the results in together, so that `out` does not mix two runs."""
    for result in RESULTS:
        if (workshop / result).exists():
            (workshop / result).replace(out / result)
        else:
            (out / result).unlink(missing_ok=True)
    shutil.rmtree(workshop)


def _trainer(model: Classifier, options: dict[str, Any], callbacks: list[L.Callback]) -> L.Trainer:
    precision = fast_precision(model.preprocessing.image_size, options.get("accelerator", "auto"))
    defaults = {"devices": 1, "precision": precision, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = defaults | options | {"callbacks": [*callbacks, *options.get("callbacks", [])]}
    options.setdefault("plugins", [AtomicCheckpoints()])
    trainer = L.Trainer(**options)
    if trainer.num_devices * trainer.num_nodes > 1:
        raise ValueError("adapt takes one device. For several, give the method and callbacks to your own Trainer.")
    return trainer


def _outputs(trainer: L.Trainer, module: Method, data: DomainDataModule) -> Outputs:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have many workers")  # images are decoded ahead, in threads
        batches: Any = trainer.predict(module, data)
    return Outputs.join(batches)


def _by_path(data: DomainDataModule, outputs: Outputs) -> tuple[list[str], Any]:
    paths = data.paths
    order = sorted(range(len(paths)), key=paths.__getitem__)
    return [paths[row] for row in order], outputs.logits[order]


def _notes(guard: CollapseGuard) -> list[str]:
    if guard.cause is None:
        return []
    kept = f"the model of step {guard.sound_step}, the last sound one" if guard.sound_step else "the source model"
    return [f"Adaptation collapsed: {guard.cause}. These results are from {kept}. A lower `lr` may help."]
