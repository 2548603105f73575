"""Refusing a `collate_fn` that does more than gather items, since the DataModule makes its own batches."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate, default_convert

from sfda_lightning.data.items import image_and_label, rgb, seeded


def refuse_changes(loader: DataLoader, indices: Sequence[int]) -> None:
    """Raise if the loader's `collate_fn` changes the image or the label of one of these items."""
    collate: Any = loader.collate_fn
    if collate in (default_collate, default_convert):
        return
    size = loader.batch_size or 8
    for start in range(0, len(indices), size):
        with seeded(start):
            items = [loader.dataset[index] for index in indices[start : start + size]]
            before = _essentials(items)  # first, as it may work in place
            batch = [collate(item) for item in items] if loader.batch_sampler is None else collate(items)
        if before is None or all(_essentials(reading) != before for reading in _readings(batch)):
            raise ValueError(
                f"The DataLoader's collate_fn, {getattr(collate, '__name__', type(collate).__name__)}, changes images "
                "or labels, and the DataModule makes its own batches. Do that work in the Dataset, without "
                "normalising, or pass loader.dataset to go without it."
            )


def _readings(batch: Any) -> list[Any]:
    """The batch as a sequence of items, in each way that it could be meant."""
    batch = list(batch.values()) if isinstance(batch, Mapping) else batch
    readings = [batch]
    with suppress(TypeError, ValueError):
        readings.append(list(zip(*batch[:2], strict=True)))  # from columns
    return readings


def _essentials(items: Any) -> list[tuple[Any, ...]] | None:
    """Each item's pixels and label, or None if these are not items."""
    with suppress(TypeError, ValueError, RuntimeError):
        pairs = [(rgb(image, 16), label) for image, label in map(image_and_label, items)]
        return [(image.size, image.tobytes(), np.asarray(label).tolist()) for image, label in pairs]
    return None
