"""Which images each process gets, and in which order."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from lightning import Trainer
from torch.utils.data import DataLoader, DistributedSampler

from sfda_lightning.data.batch import Batch
from sfda_lightning.data.cache import LabelledImages
from sfda_lightning.internals import batches_done

SMALLEST_SHARE = 2  # BatchNorm cannot train on one image


class TrainingLoader:
    """Full, shuffled batches. Batch n of a run depends on the module's seed and n alone, so a resumed run carries on.

    Each shuffle leaves out the images that do not fill a last batch. A set smaller than a batch is one batch.
    """

    def __init__(self, images: LabelledImages, batch_size: int, num_workers: int, trainer: Trainer) -> None:
        processes = trainer.world_size
        if batch_size % processes:
            raise ValueError(
                f"batch_size={batch_size} is the global batch and does not divide among {processes} devices. "
                f"Choose a multiple of {processes}."
            )
        self.share = min(batch_size, len(images)) // processes
        if self.share < SMALLEST_SHARE:
            raise ValueError(
                f"Training needs {SMALLEST_SHARE} images per device in a batch, but has {len(images)} image(s), "
                f"batch_size={batch_size} and {processes} device(s). Add images, raise batch_size or use fewer devices."
            )
        self.images, self.num_workers, self.trainer = images, num_workers, trainer
        self._stream: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return len(self.images) // (self.share * self.trainer.world_size)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, because Lightning calls iter() before it has restored the run's progress.
        if self._stream is None:
            start = batches_done(self.trainer)
            self._stream = iter(_loader(self.images, self._shares(start), self.num_workers, self.trainer))
        for _ in range(len(self)):  # a local reference to the stream would keep its workers alive after `close`
            yield next(self._stream)

    def _shares(self, start: int) -> Iterator[list[int]]:
        trainer, shape = self.trainer, (len(self), self.trainer.world_size, self.share)
        first_shuffle, skip = divmod(start, len(self))
        module: Any = trainer.lightning_module
        for shuffle in count(first_shuffle):
            order = np.random.default_rng([module.seed, shuffle]).permutation(len(self.images))
            yield from order[: np.prod(shape)].reshape(shape)[skip:, trainer.global_rank].tolist()
            skip = 0

    def close(self) -> None:
        """End the workers."""
        self._stream = None

    # The position comes from the Trainer, so there is nothing to store; these tell Lightning that the loader resumes.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()


class _OrderedShares(DistributedSampler):
    """Every image in order. Shares have equal sizes: the last batch is padded with repeats of the last image.

    Being a DistributedSampler keeps Lightning from sharding it again.
    """

    def __init__(self, size: int, batch_size: int, rank: int, processes: int) -> None:
        self.size, self.rank, self.processes = size, rank, processes
        self.batch_size = max(batch_size // processes, 1) * processes

    def __len__(self) -> int:
        return -(-self.size // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        for start in range(0, self.size, self.batch_size):
            share = -(-min(self.batch_size, self.size - start) // self.processes)
            first = start + self.rank * share
            yield [min(index, self.size - 1) for index in range(first, first + share)]


def ordered_loader(images: LabelledImages, batch_size: int, num_workers: int, trainer: Trainer) -> DataLoader:
    """One sharded pass over `images`, for evaluation."""
    shares = _OrderedShares(len(images), batch_size, trainer.global_rank, trainer.world_size)
    return _loader(images, shares, num_workers, trainer)


def _loader(images: Any, shares: Any, num_workers: int, trainer: Trainer) -> DataLoader:
    num_workers = num_workers if images.suit_workers else 0
    return DataLoader(
        images,
        batch_size=None,
        sampler=shares,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        pin_memory=trainer.strategy.root_device.type == "cuda",
    )
