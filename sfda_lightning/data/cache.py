"""Decoded images, shared by the workers and ranks of one machine."""

import math
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import context, reduction
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from sfda_lightning.data.batch import Batch
from sfda_lightning.data.decoding import Resizing, UnreadableImageError, Unresized, Whole, resized
from sfda_lightning.distributed import gather_objects
from sfda_lightning.models.preprocessing import Preprocessing

Decoder = Callable[[Any, Resizing], Tensor]
_SEEKING = threading.Lock()


class ImageCache:
    """Row n holds `read(sources[n], preprocessing)`. A row that is not stored is decoded whenever it is asked for.

    The rows live in a temporary file that loses its name before a pixel is written, so nothing outlives the processes.
    The system keeps as much of it in memory as fits. It is not memory-mapped, so a full disk is an error we can catch.
    """

    def __init__(
        self, sources: Sequence[Any], read: Decoder, preprocessing: Preprocessing, budget: float, threads: int = 1
    ) -> None:
        self.sources, self.read, self.preprocessing = sources, read, preprocessing
        self.budget, self.threads = budget, threads
        self.row_bytes = 3 * math.prod(preprocessing.resize_shape)
        self.checked = np.zeros(len(sources), bool)
        self.stored = np.zeros(len(sources), bool)
        self._descriptor = -1
        self._capacity = 0

    def __getitem__(self, rows: Sequence[int]) -> Tensor:
        images = np.empty((len(rows), *self.preprocessing.resize_shape, 3), np.uint8)
        if missing := [at for at, row in enumerate(rows) if not self.stored[row]]:
            images[missing] = self._decode_now([rows[at] for at in missing])
        for image, row in zip(images, rows, strict=True):
            if self.stored[row]:
                _read_at(self._descriptor, image, row * self.row_bytes)
        return torch.from_numpy(images).permute(0, 3, 1, 2)

    def sibling(self, preprocessing: Preprocessing) -> "ImageCache":
        """An empty cache of the same images at another size."""
        return ImageCache(self.sources, self.read, preprocessing, self.budget, self.threads)

    def fill(self, rows: np.ndarray, trainer: Trainer, sibling: "ImageCache | None" = None) -> None:
        """Decode the rows that are new. Every rank calls this, and every rank raises if one image is unreadable.

        A new `sibling` gets its rows from the same decoding, in the room that this cache leaves.
        """
        rows = rows[~self.checked[rows]]
        if not len(rows):
            return
        machine = (socket.gethostname(), trainer.node_rank)
        neighbours = [rank for rank, other in enumerate(gather_objects(machine, trainer)) if other == machine]
        caches, taken = [self, sibling] if sibling else [self], 0
        for cache in caches:
            if cache._descriptor < 0 and cache.budget:
                cache._open(trainer, neighbours[0], taken)
            taken += len(cache.sources) * cache.row_bytes

        share = rows[neighbours.index(trainer.global_rank) :: len(neighbours)]
        silent = trainer.progress_bar_callback is None or not trainer.is_global_zero
        with self.mapping() as each:
            outcomes = each(partial(self._store, caches), share.tolist())
            bar = tqdm(outcomes, "Decoding", len(share), leave=False, unit="image", disable=silent)
            problems = [problem for problem in bar if problem]

        reports = gather_objects((problems, [share[cache.stored[share]] for cache in caches]), trainer)
        if unreadable := {problem for found, _ in reports for problem in found}:
            raise UnreadableImageError.naming(unreadable)
        for rank in neighbours:
            for cache, stored in zip(caches, reports[rank][1], strict=True):
                cache.stored[stored] = True
        self.checked[rows] = True

    @contextmanager
    def mapping(self) -> Iterator[Callable[..., Iterator[Any]]]:
        """A `map` over as many threads as may decode at once."""
        pool = ThreadPoolExecutor(self.threads)
        try:
            yield pool.map if self.threads > 1 else map
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest

    def _open(self, trainer: Trainer, owner: int, taken: int) -> None:
        with tempfile.NamedTemporaryFile(prefix="sfda-lightning-") as file:
            room = min(self.budget, shutil.disk_usage(file.name).free / 2) - taken
            name, self._capacity = gather_objects((file.name, int(room // self.row_bytes)), trainer)[owner]
            self._descriptor = os.open(name, os.O_RDWR | getattr(os, "O_TEMPORARY", 0) | getattr(os, "O_BINARY", 0))
            trainer.strategy.barrier()

    def _decode(self, row: int, caches: Sequence["ImageCache"]) -> list[np.ndarray]:
        """The row's pixels at each cache's size. This one is the first."""
        if len(caches) == 1:
            return [_channels_last(self.read(self.sources[row], self.preprocessing))]
        decoded = self.read(self.sources[row], Unresized(self.preprocessing.resize_shape))
        image = Image.fromarray(_channels_last(decoded))
        return [_channels_last(resized(image, cache.preprocessing)) for cache in caches]

    def _decode_now(self, rows: list[int]) -> list[np.ndarray]:
        with self.mapping() as each:
            try:
                return [pixels for (pixels,) in each(partial(self._decode, caches=[self]), rows)]
            except UnreadableImageError as error:
                if self.checked.all():
                    raise
                # One error names the others too.
                others = filter(None, each(partial(self._store, [self]), np.flatnonzero(~self.checked).tolist()))
                raise UnreadableImageError.naming({str(error), *others}) from None

    def _store(self, caches: Sequence["ImageCache"], row: int) -> str | None:
        try:
            sizes = self._decode(row, caches)
        except UnreadableImageError as error:
            return str(error)
        for cache, pixels in zip(caches, sizes, strict=True):
            if row < cache._capacity:
                with suppress(OSError):  # something else has filled the disk
                    cache.stored[row] = _write_at(cache._descriptor, pixels, row * pixels.nbytes) == pixels.nbytes
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started inherits the open file, where it can. Any other copy starts empty."""
        arguments = (self.sources, self.read, self.preprocessing, self.budget, self.threads)
        if self._descriptor < 0 or not _can_share() or context.get_spawning_popen() is None:
            return ImageCache, arguments
        return ImageCache, arguments, (reduction.DupFd(self._descriptor), self.stored)

    def __setstate__(self, state: tuple[Any, np.ndarray]) -> None:
        self._descriptor, self.stored = state[0].detach(), state[1]

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone when Python exits
        if self._descriptor >= 0:
            close(self._descriptor)


class LabelledImages:
    """Some rows of a cache, numbered from 0. `images[[0, 5]]` is a `Batch`, and `images.labels` has every label."""

    def __init__(self, cache: ImageCache, rows: np.ndarray, labels: np.ndarray) -> None:
        self._cache, self._rows, self._labels = cache, rows, labels[rows]

    @property
    def labels(self) -> Tensor:
        return torch.tensor(self._labels)

    @property
    def suit_workers(self) -> bool:
        """False if loader workers would only decode again what this process can read from the cache."""
        return _can_share() or not self._cache.stored[self._rows].all()

    def picture(self, at: int, side: int) -> Image.Image:
        """All of an image for people to look at, at most `side` long. If its file has changed, the model's pixels."""
        row = int(self._rows[at])
        try:
            pixels = self._cache.read(self._cache.sources[row], Whole((side, side)))
        except UnreadableImageError:
            pixels = self._cache[[row]][0]
        picture = Image.fromarray(_channels_last(pixels))
        picture.thumbnail((side, side))
        return picture

    def pictures(self, indices: Sequence[int], side: int) -> list[Image.Image]:
        """Each `picture`, decoded on all cores."""
        with self._cache.mapping() as each:
            return list(each(partial(self.picture, side=side), indices))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, indices: list[int], /) -> Batch:
        at = np.array(indices, np.int64)
        return Batch(self._cache[self._rows[at].tolist()], torch.from_numpy(at), torch.from_numpy(self._labels[at]))


def _channels_last(pixels: Tensor) -> np.ndarray:
    return pixels.permute(1, 2, 0).numpy()


def _can_share() -> bool:
    """Processes that share an open file share its position, so they must read without one. Windows cannot."""
    return hasattr(os, "preadv")


def _read_at(descriptor: int, pixels: np.ndarray, offset: int) -> None:
    if _can_share():
        os.preadv(descriptor, [pixels.data], offset)
        return
    with _SEEKING:
        os.lseek(descriptor, offset, os.SEEK_SET)
        pixels.data.cast("B")[:] = os.read(descriptor, pixels.nbytes)


def _write_at(descriptor: int, pixels: np.ndarray, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, pixels.tobytes(), offset)
    with _SEEKING:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, pixels.tobytes())
