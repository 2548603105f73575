"""A user's own Dataset or DataLoader."""

import hashlib
import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset
from tqdm.auto import tqdm

from sfda_lightning.data.base import CACHE_GB, DomainDataModule, Entry, checked_classes
from sfda_lightning.data.batch import UNLABELLED
from sfda_lightning.data.cache import Decoder
from sfda_lightning.data.decoding import resized, upright_rgb
from sfda_lightning.models.preprocessing import Preprocessing

ROUNDING = 1e-3  # how far a resized float image may stray from 0..1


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
    ) -> None:
        if isinstance(dataset, DataLoader):
            batch_size = dataset.batch_size if batch_size is None else batch_size
            num_workers = dataset.num_workers if num_workers is None else num_workers
            dataset = _dataset_of(dataset)
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("Methods keep state for each image, so the dataset needs __len__ and __getitem__.")
        super().__init__(None, holdout, 64 if batch_size is None else batch_size, num_workers or 0, cache_gb)
        self.dataset: Any = dataset
        self.label_names = checked_classes(_own_classes(dataset) if classes is None else classes)

    @property
    def classes(self) -> list[str]:
        """The names of the classes here. Empty if the labels are positions in the model's classes."""
        return list(self.label_names or super().classes)

    def reader(self) -> tuple[Decoder, int]:
        return partial(_read, self.dataset), 1

    def list_images(self) -> list[Entry]:
        if not len(self.dataset):
            raise ValueError("The dataset is empty. Pass one that holds images.")
        silent = not (self.trainer and self.trainer.progress_bar_callback and self.trainer.is_global_zero)
        indices = range(len(self.dataset))
        with _random_state_kept():
            return [self._entry(index) for index in tqdm(indices, "Reading", leave=False, disable=silent, delay=1)]

    def _entry(self, index: int) -> Entry:
        image, label = _item(self.dataset, index)
        digest = f"{image.size} {hashlib.sha256(image.tobytes()).hexdigest()}"
        return Entry(str(index), self._label(label, index), index, identity=digest, version=digest)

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


def _dataset_of(loader: DataLoader) -> Dataset:
    """The items that a loader visits: its sampler may hold a split."""
    indices = getattr(getattr(loader.batch_sampler, "sampler", loader.sampler), "indices", None)
    return loader.dataset if indices is None else Subset(loader.dataset, sorted(map(int, indices)))


def _own_classes(dataset: Any) -> list[str] | None:
    if isinstance(dataset, Subset):
        return _own_classes(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_own_classes, dataset.datasets)
        if any(other != first for other in others):
            raise ValueError("The parts of the ConcatDataset number their classes differently. Give them one order.")
        return first
    return checked_classes(getattr(dataset, "classes", None))


@contextmanager
def _random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _read(dataset: Any, index: int, preprocessing: Preprocessing) -> Tensor:
    with _random_state_kept():
        return resized(_item(dataset, index)[0], preprocessing)


def _item(dataset: Any, index: int) -> tuple[Image.Image, Any]:
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(index)
    item = dataset[index]
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    try:
        return upright_rgb(image if isinstance(image, Image.Image) else _from_array(image)), label
    except ValueError as error:
        raise ValueError(f"Item {index} of the dataset is not a usable image: {error}.") from error


def _from_array(array: Any) -> Image.Image:
    if not isinstance(array, Tensor | np.ndarray):
        raise ValueError(f"it is a {type(array).__name__}; return a Pillow image, a tensor or an array")
    pixels = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
    if pixels.is_floating_point():
        low, high = pixels.min().item(), pixels.max().item()
        if not (low >= -ROUNDING and high <= 1 + ROUNDING):
            raise ValueError(
                f"its values run from {low:.3g} to {high:.3g}, and floats must lie in 0..1. "
                "The model normalises its own input, so remove Normalize from the transform"
            )
        pixels = pixels.float().mul(255).round().byte()
    if pixels.dtype != torch.uint8:
        raise ValueError(f"its type is {pixels.dtype}; use uint8, or floats in 0..1")
    if pixels.ndim == 3 and len(pixels) in (1, 3, 4) and (isinstance(array, Tensor) or pixels.shape[2] > 4):
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)):
        raise ValueError(f"its shape is {tuple(array.shape)}; use H x W, C x H x W or H x W x C, with 1, 3 or 4 for C")
    return Image.fromarray((pixels.squeeze(2) if pixels.ndim == 3 else pixels).numpy())
