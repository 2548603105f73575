"""What every DataModule shares: splits, labels by name, the cache and the loaders."""

import copy
import hashlib
import os
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from sfda_lightning.data.batch import UNLABELLED
from sfda_lightning.data.cache import Decoder, ImageCache, LabelledImages
from sfda_lightning.data.contents import THREADS, Content, FileVersion, read_contents, read_unchanged
from sfda_lightning.data.decoding import draft_side, opens, read_image, shared_bits
from sfda_lightning.data.depth import checked_bits
from sfda_lightning.data.loaders import TrainingLoader, ordered_loader
from sfda_lightning.data.names import examples, match_names
from sfda_lightning.distributed import gather_objects
from sfda_lightning.models import Preprocessing

CACHE_GB = 40.0


class Entry(NamedTuple):
    """One image of a domain."""

    path: str  # as people see it
    label: str | int | None  # a name, or a position in the model's classes
    source: str | int  # what the reader takes
    identity: str  # a file's name and size, or else a hash of the pixels; it holds no label and no folder
    version: Hashable  # changes whenever the pixels may have
    test_only: bool = False


class Domain(NamedTuple):
    """A domain's images, and which rows of them train and which score."""

    entries: list[Entry]
    training: np.ndarray
    scoring: np.ndarray

    def at(self, rows: np.ndarray) -> list[Entry]:
        return [self.entries[row] for row in rows.tolist()]


class DomainDataModule(LightningDataModule):
    """One domain's images, at the size and in the class order of the model that they are given to.

    It lists them at their first use, and keeps that listing until `relist`. A subclass writes `list_images`.

    Args:
        classes: Keep only the images of these classes.
        holdout: The share of the images that is kept out of training, to validate, test and predict on.
        batch_size: The global batch, which is split over the devices.
        num_workers: Loader processes for each device.
        cache_gb: The most disk space that decoded images take. The rest are decoded at each use.
        bits: How many bits of a 16-bit image are in use, where the file does not say: 12 for a 12-bit camera.
    """

    label_advice = ""  # a subclass adds this to the error about a label that the model lacks
    streams = False  # whether one process predicts without the cache, which only a second pass would need
    _guides_cache: ImageCache | None = None

    def __init__(
        self,
        classes: list[str] | None = None,
        holdout: float = 0.0,
        batch_size: int = 64,
        num_workers: int = 0,
        cache_gb: float = CACHE_GB,
        bits: int | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= holdout < 1:
            raise ValueError(f"holdout={holdout} must be a share of the images, from 0 up to but not including 1.")
        if batch_size < 1 or num_workers < 0 or cache_gb < 0:
            raise ValueError(f"{batch_size=} must be 1 or more, and {num_workers=} and {cache_gb=} 0 or more.")
        self.chosen_classes, self.bits = checked_classes(classes), checked_bits(bits)
        self.holdout, self.batch_size, self.num_workers, self.cache_gb = holdout, batch_size, num_workers, cache_gb
        self._hashed: dict[Any, Content] = {}  # kept by `relist`, so that an unchanged file is not hashed again
        self._labels: np.ndarray | None = None  # None until this listing is bound to a model
        self._cache: ImageCache | None = None
        self._cache_key: object = None

    def list_images(self) -> list[Entry]:
        """Every image, in an order that does not depend on labels. Raises if some are missing."""
        raise NotImplementedError

    def reader(self) -> tuple[Decoder, int]:
        """A picklable function from an entry's source to its pixels, and how many threads may call it at once."""
        return partial(read_image, bits=self.bits or shared_bits(self._domain_files)), THREADS

    def relist(self) -> None:
        """Forget the listing, so that the next use sees the images as they are by then. Not for use in mid-run."""
        self._labels = None
        for cached in ("_domain", "_contents"):
            vars(self).pop(cached, None)

    @property
    def classes(self) -> list[str]:
        """The names of the classes here. Needs no Trainer."""
        return list(self.chosen_classes or sorted(_names(self._domain.entries)))

    @property
    def numbered_classes(self) -> list[str] | None:
        """The names that numbers stand for as labels here. None if they are positions in the model's classes."""
        return None

    @property
    def num_images(self) -> int:
        """The number of training images."""
        return len(self._domain.training)

    @property
    def has_unlabelled(self) -> bool:
        """Whether some training image has no label."""
        return any(entry.label is None for entry in self._domain.at(self._domain.training))

    @property
    def scores_training_images(self) -> bool:
        """Whether prediction passes over the training images, in the order of `target_dataloader`."""
        return self._domain.scoring is self._domain.training

    @property
    def validates_on_training_images(self) -> bool:
        """Whether validation does too."""
        return self.scores_training_images and self._can_score

    @property
    def paths(self) -> list[str]:
        """The scoring images' paths below the root, in the order of prediction."""
        return [entry.path for entry in self._domain.at(self._domain.scoring)]

    @property
    def training_paths(self) -> list[str]:
        """The training images' paths below the root, in the order of `target_dataloader`."""
        return [entry.path for entry in self._domain.at(self._domain.training)]

    @property
    def files(self) -> list[Path]:
        """The files behind `paths`. Empty where the images are not files."""
        return [Path(entry.source) for entry in self._domain.at(self._domain.scoring) if isinstance(entry.source, str)]

    @property
    def fingerprint(self) -> str:
        """A hash of the training images' file names and bytes, in order. Folders are left out: they are labels."""
        lines = [entry.identity + self._digest(entry) for entry in self._domain.at(self._domain.training)]
        return _hash([*lines, f"{self.bits} bits"] if self.bits else lines)

    @property
    def listing_fingerprint(self) -> str:
        """Like `fingerprint`, but of names and sizes alone. Checkpoints and run records of format 1 hold this one."""
        return _hash(entry.identity for entry in self._domain.at(self._domain.training))

    @property
    def versions(self) -> list[Hashable]:
        """For each training image, something that changes whenever its pixels may have. A file's place is not in it."""
        entries = self._domain.at(self._domain.training)
        return [(self._digest(entry) or (entry.source, entry.version), self.bits) for entry in entries]

    @property
    def scoring_images(self) -> LabelledImages:
        """The images behind `predict_dataloader`. One rank alone may read them."""
        return self._images(self._domain.scoring)

    @property
    def training_images(self) -> tuple[LabelledImages, list[str]]:
        """The images behind `target_dataloader`, and their paths. One rank alone may read them."""
        return self._images(self._domain.training), self.training_paths

    def setup(self, stage: str) -> None:
        if self.trainer is None:
            self._domain  # noqa: B018 (reports missing images)
            return
        module: Any = self.trainer.lightning_module
        self.bind(module.model, module.setting)
        # A Dataset's pixels may be random, but its labels show a split that each process drew for itself.
        found = self.fingerprint if self._contents else cast(np.ndarray, self._labels).tobytes()
        if len(set(gather_objects(found, self.trainer))) > 1:
            raise RuntimeError(
                "The processes found different image files or items. Give each the same, let none change, "
                "and seed any random split."
            )
        # The ranks decode together, so if one of them must start afresh, all do.
        if self.trainer.strategy.reduce_boolean_decision(not self._bound_cache.checked.any(), all=False):
            self._cache = copy.copy(self._bound_cache)  # a copy starts empty

    def bind(self, model: Any, setting: str = "closed") -> None:
        """Take classes and preprocessing from `model`. A Trainer does this in `setup`."""
        self._labels = self._numbered_labels(model.classes, setting)
        entries = self._domain.entries
        key = model.preprocessing, self.bits, [(it.source, self._digest(it) or it.version) for it in entries]
        if key != self._cache_key:
            decode, threads = self.reader()
            sources, read = [it.source for it in entries], partial(read_unchanged, decode, self._contents)
            self._cache = ImageCache(sources, read, model.preprocessing, self.cache_gb * 1e9, threads)
            self._cache_key = key

    def train_dataloader(self) -> TrainingLoader:
        cache, wanted = self._bound_cache, getattr(self._trainer.lightning_module, "guide_preprocessing", None)
        reads_files = type(self).reader is DomainDataModule.reader
        if wanted and reads_files and draft_side(wanted) == draft_side(cache.preprocessing):
            self._guides_cache = self._guides_cache or cache.sibling(wanted)
        # The scoring images too, so that one error names every unreadable file before training starts.
        cache.fill(np.arange(len(self._domain.entries)), self._trainer, self._guides_cache)
        return TrainingLoader(self._decoded(self._domain.training), self.batch_size, self.num_workers, self._trainer)

    def target_dataloader(self, preprocessing: Preprocessing | None = None) -> DataLoader:
        """One ordered pass over all the training images: the model's, or those of a guide with this `preprocessing`."""
        if preprocessing is None:
            return self._ordered_loader(self._domain.training)
        cache, self._guides_cache = self._guides_cache, None  # it goes with the loader
        if cache is None or cache.preprocessing != preprocessing:
            cache = self._bound_cache.sibling(preprocessing)
        images = self._images(self._domain.training, cache)
        return ordered_loader(images, self.batch_size, self.num_workers, self._trainer)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._ordered_loader(self._domain.scoring) if self._can_score else []

    def test_dataloader(self) -> DataLoader:
        return self._ordered_loader(self._domain.scoring)

    def predict_dataloader(self) -> DataLoader:
        # Most bad files show in their header, and are then named before any work. Ranks must all raise together.
        if self.streams and self._trainer.world_size == 1 and all(map(opens, self._domain_files)):
            return ordered_loader(self.scoring_images, self.batch_size, self.num_workers, self._trainer)
        return self._ordered_loader(self._domain.scoring)

    def teardown(self, stage: str) -> None:
        self._guides_cache = None
        # Lightning ends a DataLoader's workers, but a TrainingLoader's would live as long as the Trainer.
        if self.trainer and isinstance(loader := self.trainer.train_dataloader, TrainingLoader):
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is not None:
            # List the images before the processes are spawned, so that later runs have the same listing.
            with suppress(Exception):  # the files may await `prepare_data`; if not, `setup` raises this again
                self._contents  # noqa: B018
        return self.__dict__ | {"trainer": None}  # a Trainer holds running loaders, and every run sets it again

    @property
    def _trainer(self) -> Trainer:
        if self.trainer is None:
            raise RuntimeError("Loaders need a Trainer. Without one, call bind(model) and read scoring_images.")
        return self.trainer

    @property
    def _bound_cache(self) -> ImageCache:
        if self._cache is None or self._labels is None:
            raise RuntimeError("Images are read at a model's size. Pass the data to a Trainer, or call bind(model).")
        return self._cache

    @property
    def _domain_files(self) -> list[str]:
        return [str(entry.source) for entry in self._domain.entries if isinstance(entry.version, FileVersion)]

    @cached_property
    def _contents(self) -> dict[Any, Content]:
        """What the listed files held when they were first read. Every later read is checked against it."""
        self._hashed = read_contents(self._domain_files, self._hashed)
        return self._hashed

    @property
    def _can_score(self) -> bool:
        return any(entry.label is not None for entry in self._domain.at(self._domain.scoring))

    def _digest(self, entry: Entry) -> str:
        """Empty where the image is not a file."""
        content = self._contents.get(entry.source)
        return content.digest if content else ""

    def _images(self, rows: np.ndarray, cache: ImageCache | None = None) -> LabelledImages:
        return LabelledImages(cache or self._bound_cache, rows, cast(np.ndarray, self._labels))

    def _decoded(self, rows: np.ndarray) -> LabelledImages:
        self._bound_cache.fill(rows, self._trainer)
        return self._images(rows)

    def _ordered_loader(self, rows: np.ndarray) -> DataLoader:
        return ordered_loader(self._decoded(rows), self.batch_size, self.num_workers, self._trainer)

    @cached_property
    def _domain(self) -> Domain:
        entries = self._of_chosen_classes(self.list_images())
        if self.holdout:  # the holdout replaces a test list, whose images are then not used
            entries = [entry for entry in entries if not entry.test_only]
            held_out = max(round(self.holdout * len(entries)), 1)
            # RandomState's stream is the same in every version of NumPy.
            scoring = np.random.RandomState(0).permutation(len(entries)) < held_out
        else:
            scoring = np.array([entry.test_only for entry in entries], bool)
        training = np.flatnonzero(~scoring)
        return Domain(entries, training, np.flatnonzero(scoring) if scoring.any() else training)

    def _of_chosen_classes(self, entries: list[Entry]) -> list[Entry]:
        if self.chosen_classes is None:
            return entries
        found = sorted(_names(entries))
        kept = match_names(found, self.chosen_classes)
        if absent := [name for at, name in enumerate(self.chosen_classes) if at not in kept.values()]:
            raise ValueError(
                f"classes= names {examples(absent)}, but no image has that label. "
                f"The labels here are: {examples(found, 20) or 'none'}."
            )
        return [entry for entry in entries if entry.label in kept]

    def _numbered_labels(self, classes: Sequence[str], setting: str) -> np.ndarray:
        entries = self._domain.entries
        numbers: dict[Any, int] = {None: UNLABELLED, **match_names(_names(entries), classes)}
        numbers |= {number: number for number in range(len(classes))}
        unknown = sorted({entry.label for entry in entries} - numbers.keys(), key=str)
        if unknown and setting != "open":
            raise ValueError(
                f"The model has no class for the label(s) {examples(unknown, 10)}. Its {len(classes)} classes are "
                f"{examples(classes, 10)}. Rename or leave out those labels, or pass setting='open' to the method to "
                f"treat their images as unknown.{self.label_advice}"
            )
        return np.array([numbers.get(entry.label, len(classes)) for entry in entries], np.int64)


def checked_classes(classes: Sequence[str] | None) -> list[str] | None:
    """A checked copy of a `classes` argument."""
    if classes is None:
        return None
    if isinstance(classes, str) or not len(classes) or len(set(classes)) < len(classes):
        raise ValueError(f"classes must be a list of distinct names, but is {classes!r}.")
    return [str(name) for name in classes]


def _hash(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()


def _names(entries: list[Entry]) -> set[str]:
    return {entry.label for entry in entries if isinstance(entry.label, str)}
