"""From a Dataset's item to an image and a label."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import Tensor

from sfda_lightning.data.decoding import upright_rgb

ROUNDING = 1e-3  # how far a resized float image may stray from 0..1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, and put them back afterwards."""
    with isolate_rng(include_cuda=False):
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        yield


def image_and_label(item: Any) -> tuple[Any, Any]:
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    return image, label


def rgb(image: Any, bits: int | None) -> Image.Image:
    """A Pillow image, a tensor or an array in upright 8-bit RGB."""
    return upright_rgb(image if isinstance(image, Image.Image) else _from_array(image), bits)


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
