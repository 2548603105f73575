"""Which items of its dataset a DataLoader visits."""

import copy
import operator
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

from sfda_lightning.data.items import seeded

TRIAL_EPOCHS = 5
MOST_VISITS = 100  # to an item in an epoch, on average; a sampler that goes on is taken to be endless


def visited(loader: DataLoader) -> list[int]:
    """The items' indices, in rising order. Raises if they differ from one epoch to the next."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is BatchSampler:  # whose `drop_last` is about the size of batches, not about these items
        sampler = sampler.sampler
    indices = _fixed_set(sampler, len(loader.dataset))  # type: ignore[arg-type]
    if indices is None:
        raise ValueError(
            f"The DataLoader's sampler, a {type(sampler).__name__}, does not visit one fixed set of indices in every "
            "epoch and process, and methods keep state for each image. Pass loader.dataset for all the images, or "
            "Subset(loader.dataset, indices) for some. The DataModule shuffles and shards them itself."
        )
    return sorted(indices)


def _fixed_set(sampler: Any, size: int) -> set[int] | None:
    if type(sampler) is DistributedSampler:
        processes = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        return set(range(len(sampler.dataset))) if sampler.num_replicas == processes else None  # type: ignore[arg-type]
    if type(sampler) is RandomSampler:
        pool = set(range(len(sampler.data_source)))
    elif type(sampler) is WeightedRandomSampler:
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
