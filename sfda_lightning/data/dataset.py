"""A user's own Dataset or DataLoader."""

import logging
import math
import operator
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchvision.datasets.folder import DatasetFolder, default_loader, pil_loader
from tqdm.auto import tqdm

from sfda_lightning.data.augmentation import DRAWS, without_augmentation
from sfda_lightning.data.base import CACHE_GB, DomainDataModule, Entry, checked_classes
from sfda_lightning.data.batch import UNLABELLED
from sfda_lightning.data.cache import Decoder
from sfda_lightning.data.contents import RELIST
from sfda_lightning.data.decoding import Resizing, UnreadableImageError, resized, samples_in
from sfda_lightning.data.depth import SURELY_16_BITS, UnknownDepthError, common_bits
from sfda_lightning.data.items import Keys, digest_of, image_and_label, label_key, rgb, rgb_or_floats, seeded
from sfda_lightning.data.names import examples
from sfda_lightning.data.normalised import Floats, undone
from sfda_lightning.data.samples import read_samples
from sfda_lightning.data.transforms import crops, parts_of
from sfda_lightning.data.user_loader import visited
from sfda_lightning.models.preprocessing import Preprocessing

CONVERTING_LOADERS = (default_loader, pil_loader)
REDRAWS = 200  # an item that gives the same pixels this often has no random transform
KEEP_RANDOM = "If the images are meant to be random, DatasetDataModule(dataset, keep_random=True) takes one fixed draw."
RANDOM = (
    "Two reads of one item of the dataset differ, so the model would learn and predict distorted images. Remove the "
    f"random augmentation, or pass a dataset or loader that has none: methods make their own views. {KEEP_RANDOM}"
)
log = logging.getLogger(__name__)


class DatasetDataModule(DomainDataModule):
    """A map-style Dataset, or a DataLoader's, whose items are an image, `(image, label, ...)` or a dict.

    An image is a Pillow image, or a tensor or array of uint8 or of floats in 0..1: grey or RGB, of any size.
    Floats that were normalised with the model's own mean and std are turned back.
    A label is a name, None or -1 for no label, or a position in `classes`, else in `dataset.classes`, else in the
    model's classes. torchvision's and timm's random steps are left out of the transform, unless `keep_random`: methods
    make their own views. Whatever is still random is drawn once for each item, from a fixed seed.
    `batch_size` and `num_workers` default to the DataLoader's, or else to 64 and 0. `labels=False` ignores labels.
    `image_key` and `label_key` name the entries of a dict, if they are not "image", "label" or the like.
    """

    label_advice = " If the items hold no classes, use DatasetDataModule(dataset, labels=False)."

    def __init__(
        self,
        dataset: Dataset | DataLoader,
        classes: list[str] | None = None,
        holdout: float = 0.0,
        batch_size: int | None = None,
        num_workers: int | None = None,
        cache_gb: float = CACHE_GB,
        bits: int | None = None,
        *,
        labels: bool = True,
        image_key: str | None = None,
        label_key: str | None = None,
        keep_random: bool = False,
    ) -> None:
        keys = Keys(image_key, label_key)
        loader = dataset if isinstance(dataset, DataLoader) else None
        dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"Methods keep state for each image, so a dataset needs __len__ and __getitem__, and not to be a "
                f"stream. This is a {type(dataset).__name__}."
            )
        if isinstance(dataset, Mapping) and 0 not in dataset:
            raise TypeError(f"The dataset has the parts {examples(list(dataset))}. Pass the one that you mean.")
        self._sampled: list[int] | None = None
        if loader is not None:
            batch_size = loader.batch_size if batch_size is None else batch_size
            num_workers = loader.num_workers if num_workers is None else num_workers
            if len(indices := visited(loader, keys)) < len(dataset):
                dataset, self._sampled = Subset(dataset, indices), indices
        super().__init__(None, holdout, 64 if batch_size is None else batch_size, num_workers or 0, cache_gb, bits)
        left_out: list[str] = []
        dataset = dataset if keep_random else without_augmentation(dataset, left_out)
        if left_out:
            log.warning("The dataset is read without %s. %s", ", ".join(dict.fromkeys(left_out)), KEEP_RANDOM)
        self.dataset: Any = dataset
        self.keep_random = keep_random
        self.labels, self._items, self._floats = labels, _Items(dataset, keys, bits), Floats()
        self.label_names = checked_classes(_own_classes(dataset, keys) if classes is None and labels else classes)

    @property
    def classes(self) -> list[str]:
        """The names of the classes here. Empty if the labels are positions in the model's classes."""
        return list(self.label_names or super().classes)

    @property
    def numbered_classes(self) -> list[str] | None:
        return self.label_names

    @cached_property
    def is_augmented(self) -> bool:
        """Whether reads of one item still differ, though the user did not ask for that."""
        count, items = len(self.dataset), self._items._replace(bits=16)  # any depth will do to compare
        trials = enumerate(draw * count // DRAWS for draw in range(DRAWS if count and not self.keep_random else 0))
        return any(items.decoded(index)[1] != items.decoded(index, count + draw)[1] for draw, index in trials)

    def ignore_labels(self) -> None:
        """As if it had been given `labels=False`."""
        self.labels, self.label_names = False, None
        self.relist()

    def bind(self, model: Any, setting: str = "closed") -> None:
        self._domain  # noqa: B018 (the listing shows whether the images are normalised)
        if self._floats.samples:
            self._floats.check(self.dataset, model.preprocessing)
            self._items = self._items._replace(normalised_as=model.preprocessing)
        super().bind(model, setting)

    def reader(self) -> tuple[Decoder, int]:
        digests = [entry.identity for entry in self._domain.entries]
        return partial(self._items.read, digests), 1

    def list_images(self) -> list[Entry]:
        if not len(self.dataset):
            raise ValueError("The dataset is empty. Pass one that holds images.")
        _refuse_clipping(self.dataset)
        if self.is_augmented:
            log.warning(RANDOM)
        try:
            return self._read_entries(self.bits)
        except UnknownDepthError:  # one light image among the others would show that all 16 bits are in use
            images = ((index, self._items.raw(index)[0]) for index in range(len(self.dataset)))
            named = ((f"Item {index}", read_samples(it)) for index, it in images if isinstance(it, Image.Image))
            return self._read_entries(common_bits(named))

    def _read_entries(self, bits: int | None) -> list[Entry]:
        self._items, self._floats = _Items(self.dataset, self._items.keys, bits, crops(self.dataset)), Floats()
        silent = not (self.trainer and self.trainer.progress_bar_callback and self.trainer.is_global_zero)
        entries = []
        for index in tqdm(range(len(self.dataset)), "Reading", leave=False, disable=silent, delay=1):
            image, digest, label = self._items.decoded(index)
            if isinstance(image, Tensor):
                self._floats.add(index, image)
            path = str(self._sampled[index] if self._sampled else index)
            entries.append(Entry(path, self._label(label, index), index, identity=digest, version=digest))
        return entries

    def _label(self, label: Any, index: int) -> str | int | None:
        if not self.labels:
            return None
        if math.prod(getattr(label, "shape", [0])) == 1:
            label = label.item()
        if label is None or isinstance(label, str):
            return label
        if isinstance(label, float) and math.isnan(label):  # an empty cell, as pandas reads it
            return None
        try:  # a network with one logit is trained on 0.0 and 1.0
            number = int(label) if isinstance(label, float) and label.is_integer() else int(operator.index(label))
        except TypeError:
            raise TypeError(
                f"Item {index} has the label {label!r}. A label is an integer, a name or None.{self.label_advice}"
            ) from None
        if number == UNLABELLED:
            return None
        if number < 0 or (self.label_names and number >= len(self.label_names)):
            raise ValueError(
                f"Item {index} has the label {number}, which is no position in the classes. "
                "Pass every name as classes=, in the order of the labels, and use -1 for no label."
            )
        return self.label_names[number] if self.label_names else number


def _own_classes(dataset: Any, keys: Keys) -> list[str] | None:
    def names(part: Any) -> Any:
        features = getattr(part, "features", None)  # where Hugging Face keeps them
        label = features.get(label_key(features, keys)) if isinstance(features, Mapping) else None
        own = getattr(part, "classes", getattr(label, "names", None))
        if isinstance(own, Mapping):  # from each name to its number, or the reverse
            return sorted(own, key=own.__getitem__) if 0 in own.values() else [own[at] for at in sorted(own)]
        return own if isinstance(own, Sized) and len(own) else None  # it may be just a count

    first, *others = (checked_classes(names(part)) for part in parts_of(dataset))
    if any(other != first for other in others):
        raise ValueError("The parts of the ConcatDataset number their classes differently. Give them one order.")
    return first


def _refuse_clipping(dataset: Any) -> None:
    """torchvision's loader makes a 16-bit grey image white, and a colour one with 12 bits in use black."""
    folders = [it for it in parts_of(dataset) if isinstance(it, DatasetFolder) and it.loader in CONVERTING_LOADERS]
    for file in (file for folder in folders for file, _ in folder.samples):
        if (deep := samples_in(file)) and (deep.colour.shape[2] == 1 or deep.colour.max() < SURELY_16_BITS):
            raise ValueError(
                f"{file} has 16 bits, which torchvision's loader does not convert properly. "
                "Use ImageFolderDataModule, or give the dataset loader=PIL.Image.open."
            )


class _Items(NamedTuple):
    """How a Dataset's items are read."""

    dataset: Any
    keys: Keys
    bits: int | None
    cropped: bool = False
    normalised_as: Preprocessing | None = None

    def raw(self, index: int, seed: int | None = None) -> tuple[Any, Any]:
        with seeded(index if seed is None else seed):
            item = self.dataset[index]
        with _naming(index):
            return image_and_label(item, self.keys)

    def decoded(self, index: int, seed: int | None = None) -> tuple[Image.Image | Tensor, str, Any]:
        """An item's image in RGB or in floats, a hash of its pixels, and its label."""
        image, label = self.raw(index, seed)
        with _naming(index):
            image = rgb_or_floats(image, self.bits)
        return image, digest_of(image), label

    def read(self, digests: Sequence[str], index: int, preprocessing: Resizing) -> Tensor:
        try:
            image, digest, _ = self.decoded(index)
        except (IndexError, FileNotFoundError) as error:
            raise UnreadableImageError(f"Item {index} of the dataset: has gone ({error}) {RELIST}") from error
        # A transform with a generator of its own gives other pixels each time, but of the same image.
        if digest != digests[index] and all(self.decoded(index)[1] == digest for _ in range(REDRAWS)):
            raise UnreadableImageError(f"Item {index} of the dataset: has changed {RELIST}")
        prepared = self.cropped or isinstance(image, Tensor)  # floats of the model's size are already its input
        if isinstance(image, Tensor):
            image = rgb(undone(image, self.normalised_as) if self.normalised_as else image, None)
        if prepared and isinstance(preprocessing, Preprocessing) and image.size[::-1] == preprocessing.crop_shape:
            return _padded(image, preprocessing)
        return resized(image, preprocessing)


def _padded(crop: Image.Image, preprocessing: Preprocessing) -> Tensor:
    """A crop with a mirrored margin, so that the views' centre crop gives it back instead of zooming in again."""
    margins = np.subtract(preprocessing.resize_shape, preprocessing.crop_shape).tolist()
    widths = [(round(margin / 2), margin - round(margin / 2)) for margin in [*margins, 0]]
    return torch.from_numpy(np.pad(np.array(crop), widths, "reflect")).permute(2, 0, 1)


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except UnknownDepthError:
        raise
    except ValueError as error:
        raise ValueError(f"Item {index} of the dataset is not a usable image: {error}.") from error
