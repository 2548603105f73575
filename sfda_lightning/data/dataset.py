"""A user's own Dataset or DataLoader."""

import hashlib
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset
from tqdm.auto import tqdm

from sfda_lightning.data.base import CACHE_GB, DomainDataModule, Entry, checked_classes
from sfda_lightning.data.batch import UNLABELLED
from sfda_lightning.data.cache import Decoder
from sfda_lightning.data.collation import refuse_changes
from sfda_lightning.data.contents import RELIST
from sfda_lightning.data.decoding import UnreadableImageError, resized
from sfda_lightning.data.depth import UnknownDepthError, common_bits
from sfda_lightning.data.items import image_and_label, rgb, seeded
from sfda_lightning.data.samplers import visited
from sfda_lightning.data.samples import Samples, read_samples
from sfda_lightning.models.preprocessing import Preprocessing

REDRAWS = 200  # an item that gives the same pixels this often has no random transform


class DatasetDataModule(DomainDataModule):
    """A map-style Dataset, or a DataLoader's, whose items are an image or `(image, label, ...)`.

    An image is a Pillow image, or a tensor or array of uint8 or of floats in 0..1: grey or RGB, of any size.
    A label is a name, None or -1 for no label, or a position in `classes`, else in `dataset.classes`, else in the
    model's classes. A random transform is drawn once for each item, from a fixed seed: methods make their own views.
    `batch_size` and `num_workers` default to the DataLoader's, or else to 64 and 0.
    """

    def __init__(
        self,
        dataset: Dataset | DataLoader,
        classes: list[str] | None = None,
        holdout: float = 0.0,
        batch_size: int | None = None,
        num_workers: int | None = None,
        cache_gb: float = CACHE_GB,
        bits: int | None = None,
    ) -> None:
        loader = dataset if isinstance(dataset, DataLoader) else None
        dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("Methods keep state for each image, so the dataset needs __len__ and __getitem__.")
        self._sampled: list[int] | None = None
        if loader is not None:
            batch_size = loader.batch_size if batch_size is None else batch_size
            num_workers = loader.num_workers if num_workers is None else num_workers
            indices = visited(loader)
            refuse_changes(loader, indices)
            if len(indices) < len(dataset):
                dataset, self._sampled = Subset(dataset, indices), indices
        super().__init__(None, holdout, 64 if batch_size is None else batch_size, num_workers or 0, cache_gb, bits)
        self.dataset: Any = dataset
        self._found_bits = bits
        self.label_names = checked_classes(_own_classes(dataset) if classes is None else classes)

    @property
    def classes(self) -> list[str]:
        """The names of the classes here. Empty if the labels are positions in the model's classes."""
        return list(self.label_names or super().classes)

    def reader(self) -> tuple[Decoder, int]:
        digests = [entry.identity for entry in self._domain.entries]
        return partial(_read, self.dataset, self._found_bits, digests), 1

    def list_images(self) -> list[Entry]:
        if not len(self.dataset):
            raise ValueError("The dataset is empty. Pass one that holds images.")
        try:
            return self._read_entries(self.bits)
        except UnknownDepthError:  # the other images may settle it
            items = ((f"Item {index}", _samples(self.dataset, index)) for index in range(len(self.dataset)))
            return self._read_entries(common_bits(items))

    def _read_entries(self, bits: int | None) -> list[Entry]:
        self._found_bits = bits
        silent = not (self.trainer and self.trainer.progress_bar_callback and self.trainer.is_global_zero)
        indices = tqdm(range(len(self.dataset)), "Reading", leave=False, disable=silent, delay=1)
        return [self._entry(index) for index in indices]

    def _entry(self, index: int) -> Entry:
        image, label = _item(self.dataset, index, self._found_bits)
        path, digest = str(self._sampled[index] if self._sampled else index), _digest(image)
        return Entry(path, self._label(label, index), index, identity=digest, version=digest)

    def _label(self, label: Any, index: int) -> str | int | None:
        if label is None or isinstance(label, str):
            return label
        try:
            number = operator.index(label)
        except TypeError:
            raise TypeError(f"Item {index} has the label {label!r}. A label is an integer, a name or None.") from None
        if number == UNLABELLED:
            return None
        if number < 0 or (self.label_names and number >= len(self.label_names)):
            raise ValueError(
                f"Item {index} has the label {number}, which is no position in the classes. "
                "Pass every name as classes=, in the order of the labels, and use -1 for no label."
            )
        return self.label_names[number] if self.label_names else number


def _own_classes(dataset: Any) -> list[str] | None:
    if isinstance(dataset, Subset):
        return _own_classes(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_own_classes, dataset.datasets)
        if any(other != first for other in others):
            raise ValueError("The parts of the ConcatDataset number their classes differently. Give them one order.")
        return first
    return checked_classes(getattr(dataset, "classes", None))


def _read(dataset: Any, bits: int | None, digests: Sequence[str], index: int, preprocessing: Preprocessing) -> Tensor:
    try:
        image = _item(dataset, index, bits)[0]
    except (IndexError, FileNotFoundError) as error:
        raise UnreadableImageError(f"Item {index} of the dataset: has gone ({error}) {RELIST}") from error
    if (digest := _digest(image)) != digests[index]:
        # A transform with a generator of its own gives other pixels each time, but of the same image.
        redrawn = (_digest(_item(dataset, index, bits)[0]) for _ in range(REDRAWS))
        if all(other == digest for other in redrawn):
            raise UnreadableImageError(f"Item {index} of the dataset: has changed {RELIST}")
    return resized(image, preprocessing)


def _item(dataset: Any, index: int, bits: int | None) -> tuple[Image.Image, Any]:
    with seeded(index):
        image, label = image_and_label(dataset[index])
    try:
        return rgb(image, bits), label
    except UnknownDepthError:
        raise
    except ValueError as error:
        raise ValueError(f"Item {index} of the dataset is not a usable image: {error}.") from error


def _samples(dataset: Any, index: int) -> Samples | None:
    with seeded(index):
        image = image_and_label(dataset[index])[0]
    return read_samples(image) if isinstance(image, Image.Image) else None


def _digest(image: Image.Image) -> str:
    return f"{image.size} {hashlib.sha256(image.tobytes()).hexdigest()}"
