"""Taking a user's Dataset, DataLoader or LightningDataModule for one of our DataModules."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DataLoader

from sfda_lightning import internals
from sfda_lightning.data.base import DomainDataModule, Entry
from sfda_lightning.data.cache import Decoder, LabelledImages
from sfda_lightning.data.dataset import RANDOM, DatasetDataModule
from sfda_lightning.data.decoding import Resizing
from sfda_lightning.data.folder import ImageFolderDataModule
from sfda_lightning.options import check_choice

HOOKS = {
    "fit": "train_dataloader",
    "validate": "val_dataloader",
    "test": "test_dataloader",
    "predict": "predict_dataloader",
}
STAND_INS = ("predict", "test", "validate", "fit")  # for a loader that a LightningDataModule lacks, in this order


def as_datamodule(
    source: Any, stage: str | None = None, *, usual_batch_size: int = 64, **options: Any
) -> DomainDataModule:
    """One of our DataModules for `source`. One that is ours already is returned as it is.

    Args:
        source: A folder, a Dataset, a DataLoader, or a LightningDataModule, which is prepared and set up.
        stage: Which loader of a LightningDataModule to take: that of "fit" (None), "validate", "test" or "predict".
            If it lacks that one, the first that it has of predict, test, val and train. "predict" ignores labels.
        usual_batch_size: The batch size where neither `options` nor a DataLoader gives one.
        options: For `DatasetDataModule`, or for `ImageFolderDataModule`.
    """
    check_choice("stage", stage := stage or "fit", HOOKS)
    if isinstance(source, DomainDataModule):
        return source
    options = {"labels": stage != "predict"} | {name: value for name, value in options.items() if value is not None}
    if isinstance(source, str | os.PathLike):
        options.setdefault("batch_size", usual_batch_size)
        return ImageFolderDataModule(Path(source), **options)
    if _is_datamodule(source):
        stage = next((it for it in (stage, *STAND_INS) if _defines(source, it)), stage)
        source.prepare_data()
        source.setup(stage)
        source = _loader(source, stage)
    source = _only_one(source)
    if not (isinstance(source, DataLoader) and source.batch_size):
        options.setdefault("batch_size", usual_batch_size)
    if (data := DatasetDataModule(source, **options)).is_augmented:
        raise ValueError(RANDOM)
    return data


def expect_data(trainer: Trainer) -> None:
    """Get a Trainer that has just been given data ready for `adopted_data`."""
    source, validation = internals.data_sources(trainer)
    if _is_ours(source):
        return
    if source is not trainer.datamodule:  # type: ignore[attr-defined]
        trainer.datamodule = None  # type: ignore[attr-defined]  # an earlier run's, which Lightning would set up again
    if _is_datamodule(validation) and not _defines(validation, "validate"):  # the module, or a DataModule
        internals.set_validation_source(trainer, [])  # or Lightning warns that it will not validate


def adopted_data(trainer: Trainer) -> DomainDataModule:
    """The run's images. The first call, in `setup` on every process, puts ours in place of the user's loaders."""
    source, validation = internals.data_sources(trainer)
    theirs: Any = trainer.datamodule  # type: ignore[attr-defined]
    if isinstance(source, DomainDataModule):
        return source
    if _is_ours(source):
        if not isinstance(theirs, DomainDataModule):
            raise TypeError("Give the Trainer the images: a DataModule, a Dataset or a DataLoader.")
        return theirs
    stage = cast(Any, trainer.state.fn).value
    # Lightning has already prepared their DataModule and set it up.
    parts = [as_datamodule(_loader(theirs, stage) if source is theirs else source, stage)]
    if stage == "fit" and trainer.limit_val_batches:
        validation = _loader(theirs, "validate") if validation is theirs else validation
        if validation is not None and not (isinstance(validation, list) and not validation):
            parts.append(as_datamodule(validation, "validate"))
    internals.serve_batches(trainer, data := _Adopted(parts, theirs))
    data.setup(stage)
    return data


class _Adopted(DomainDataModule):
    """Stands in for a user's data during one run. It scores on a second part, if there is one."""

    def __init__(self, parts: list[DomainDataModule], theirs: LightningDataModule | None) -> None:
        super().__init__(batch_size=parts[0].batch_size, num_workers=parts[0].num_workers)
        self.parts, self.theirs = parts, theirs

    @property
    def numbered_classes(self) -> list[str] | None:
        return self.parts[0].numbered_classes

    def bind(self, model: Any, setting: str = "closed") -> None:
        for part in self.parts:
            part.trainer = self.trainer
            part.bind(model, setting)
        super().bind(model, setting)

    def list_images(self) -> list[Entry]:
        entries: list[Entry] = []
        for part, prefix in zip(self.parts, ("", "validation/"), strict=False):
            for entry in part._domain.entries:
                identity = entry.identity + part._digest(entry)
                entries.append(Entry(prefix + entry.path, entry.label, len(entries), identity, identity, bool(prefix)))
        return entries

    def reader(self) -> tuple[Decoder, int]:
        caches = [part._bound_cache for part in self.parts]
        return partial(_read_row, [(cache.read, source) for cache in caches for source in cache.sources]), 1

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if self.theirs is not None:
            cast(Any, self.trainer).datamodule = self.theirs
            self.theirs.teardown(stage)

    def on_exception(self, exception: BaseException) -> None:
        super().teardown("fit")
        if self.theirs is not None:
            cast(Any, self.trainer).datamodule = self.theirs
            self.theirs.on_exception(exception)


def _read_row(reads: Sequence[tuple[Decoder, Any]], row: int, preprocessing: Resizing) -> Tensor:
    read, source = reads[row]
    return read(source, preprocessing)


def _is_ours(source: Any) -> bool:
    """Whether the Trainer was given one of our DataModules, a loader from one, or nothing."""
    images = getattr(source, "dataset", getattr(source, "images", None))
    return isinstance(source, DomainDataModule | LightningModule | None) or isinstance(images, LabelledImages)


def _is_datamodule(source: Any) -> bool:
    """True too of one from `pytorch_lightning`, which is another class."""
    return all(hasattr(source, hook) for hook in ("prepare_data", "setup", *HOOKS.values()))


def _defines(datamodule: Any, stage: str) -> bool:
    return getattr(getattr(datamodule, HOOKS[stage]), "__qualname__", "") != f"DataHooks.{HOOKS[stage]}"


def _loader(datamodule: Any, stage: str) -> Any:
    if not _defines(datamodule, stage):
        raise TypeError(f"{type(datamodule).__name__} has no {HOOKS[stage]}(). Write it, or pass a DataLoader.")
    return getattr(datamodule, HOOKS[stage])()


def _only_one(source: Any) -> Any:
    """The loader in a list or a dict of one."""
    source = source.iterables if isinstance(source, CombinedLoader) else source
    named = dict(enumerate(source[:10])) if isinstance(source, list | tuple) else source
    if not (isinstance(named, Mapping) and any(isinstance(it, DataLoader) for it in named.values())):
        return source
    if len(named) > 1:
        raise ValueError(f"There are the loaders {list(named)}, but a run has one domain. Pass the one that you mean.")
    return next(iter(named.values()))
