"""Which items a user's DataLoader gives. The DataModule makes its own batches of those."""

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils import data as torch_data

from sfda_lightning.data.items import Keys, digest_of, image_and_label, rgb_or_floats, seeded

TRIAL_EPOCHS = 5
MOST_VISITS = 100  # a sampler that visits the average item this often in one epoch is taken to be endless


def visited(loader: torch_data.DataLoader, keys: Keys) -> list[int]:
    """The items' indices, in rising order. Raises if they differ between epochs, or if `collate_fn` changes one."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:  # its `drop_last` is not meant to choose items
        sampler = sampler.sampler
    indices = _fixed_set(sampler, len(loader.dataset))  # type: ignore[arg-type]
    if indices is None:
        raise ValueError(
            f"The DataLoader's sampler, a {type(sampler).__name__}, does not visit one fixed set of indices in every "
            "epoch and process, and methods keep state for each image. Pass loader.dataset for all the images, or "
            "Subset(loader.dataset, indices) for some. The DataModule shuffles and shards them itself."
        )
    _refuse_changes(loader, sorted(indices), keys)
    return sorted(indices)


def _fixed_set(sampler: Any, size: int) -> set[int] | None:
    if type(sampler) is torch_data.DistributedSampler:
        processes = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        return set(range(len(sampler.dataset))) if sampler.num_replicas == processes else None  # type: ignore[arg-type]
    if type(sampler) is torch_data.RandomSampler:
        pool = set(range(len(sampler.data_source)))
    elif type(sampler) is torch_data.WeightedRandomSampler:
        pool = set(sampler.weights.nonzero().flatten().tolist())
    else:
        first, *others = (_epoch(sampler, epoch, size) for epoch in range(TRIAL_EPOCHS))
        return first if all(other == first for other in others) else None
    return pool if sampler.num_samples >= len(pool) else None


def _epoch(sampler: Any, epoch: int, size: int) -> set[int] | None:
    if hasattr(sampler, "set_epoch"):
        sampler = copy.copy(sampler)
        sampler.set_epoch(epoch)
    most = MOST_VISITS * max(size, 1000)
    with seeded(epoch):
        indices = list(islice(_flattened(sampler), most))
    if outside := [index for index in indices if not -size <= index < size]:
        raise ValueError(f"The DataLoader's sampler visits item {outside[0]}, but its dataset has {size} items.")
    return {index % size for index in indices} if len(indices) < most else None


def _flattened(sampler: Any) -> Iterator[int]:
    for drawn in sampler:
        is_batch = isinstance(drawn, list | tuple | range) or getattr(drawn, "ndim", 0) > 0
        try:
            yield from map(operator.index, drawn if is_batch else [drawn])
        except TypeError:
            raise TypeError(f"The DataLoader's sampler must give integers, but gave {drawn!r}.") from None


def _refuse_changes(loader: torch_data.DataLoader, indices: Sequence[int], keys: Keys) -> None:
    """Raise if the loader's `collate_fn` changes the image or the label of one of these items."""
    collate: Any = loader.collate_fn
    if collate in (torch_data.default_collate, torch_data.default_convert):
        return
    size = loader.batch_size or 8
    for start in range(0, len(indices), size):
        with seeded(start):
            items = [loader.dataset[index] for index in indices[start : start + size]]
            before = _essentials(items, keys)  # taken first, since collate_fn may change the items in place
            batch = [collate(item) for item in items] if loader.batch_sampler is None else collate(items)
        if before is None or all(_essentials(reading, keys) != before for reading in _readings(batch, keys)):
            raise ValueError(
                f"The DataLoader's collate_fn, {getattr(collate, '__name__', type(collate).__name__)}, changes images "
                "or labels, and the DataModule makes its own batches. Do that work in the Dataset, without "
                "normalising, or pass loader.dataset to go without it."
            )


def _readings(batch: Any, keys: Keys) -> list[Any]:
    """The batch as a sequence of items, in each way that it could be meant."""
    readings = []
    if isinstance(batch, Mapping):
        with suppress(TypeError, ValueError):
            images, labels = image_and_label(batch, keys)
            readings.append(list(images if labels is None else zip(images, labels, strict=True)))
        batch = list(batch.values())
    readings.append(batch)
    with suppress(TypeError, ValueError):
        readings.append(list(zip(*batch[:2], strict=True)))  # from columns
    return readings


def _essentials(items: Any, keys: Keys) -> list[tuple[Any, ...]] | None:
    """Each item's pixels and label, or None if these are not items."""
    with suppress(TypeError, ValueError, RuntimeError):
        pairs = (image_and_label(item, keys) for item in items)
        return [(digest_of(rgb_or_floats(image, 16)), np.asarray(label).tolist()) for image, label in pairs]
    return None
