"""From a Dataset's item to an image and a label."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import Tensor

from sfda_lightning.data.decoding import upright_rgb
from sfda_lightning.data.names import examples

ROUNDING = 1e-3  # how far a resized float image may stray from 0..1
IMAGE_KEYS = ("image", "img", "images", "pixel_values", "x")
LABEL_KEYS = ("label", "labels", "target", "y")


class Keys(NamedTuple):
    """The keys of dict items that the user named."""

    image: str | None = None
    label: str | None = None


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, and put them back afterwards."""
    with isolate_rng(include_cuda=False):
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        yield


def image_and_label(item: Any, keys: Keys) -> tuple[Any, Any]:
    if not isinstance(item, Mapping):
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return image, label
    # Beside its pixels, an item may keep its file's name or bytes under "image".
    images = [item[key] for key in ([keys.image] if keys.image else IMAGE_KEYS) if key in item]
    images = [image for image in images if not isinstance(image, str | bytes | Mapping)] or images
    if not images or (keys.label and keys.label not in item):
        raise ValueError(
            f"it is a dict with the keys {examples(list(item), 20)}; "
            "say which to use with DatasetDataModule(dataset, image_key=..., label_key=...)"
        )
    return images[0], item.get(label_key(item, keys))


def label_key(names: Mapping[str, Any], keys: Keys) -> str | None:
    return keys.label or next((key for key in LABEL_KEYS if key in names), None)


def rgb_or_floats(image: Any, bits: int | None) -> Image.Image | Tensor:
    """An item's image in RGB. Floats stay as they are, with the channels last, since they may be normalised."""
    image = image if isinstance(image, Image.Image) else _pixels(image)
    return image if isinstance(image, Tensor) and image.is_floating_point() else rgb(image, bits)


def digest_of(image: Image.Image | Tensor) -> str:
    """The same for all forms of one image."""
    if isinstance(image, Tensor) and not is_plain(image):
        return f"{tuple(image.shape)} {hashlib.sha256(image.numpy().tobytes()).hexdigest()}"
    picture = rgb(image, None) if isinstance(image, Tensor) else image
    return f"{picture.size} {hashlib.sha256(picture.tobytes()).hexdigest()}"


def rgb(image: Any, bits: int | None) -> Image.Image:
    """A Pillow image, or a tensor with the channels last and any floats in 0..1, in upright 8-bit RGB."""
    if isinstance(image, Tensor):
        image = image.mul(255).round().clamp(0, 255).byte() if image.is_floating_point() else image
        image = Image.fromarray(image.squeeze(2).numpy())
    return upright_rgb(image, bits)


def _pixels(array: Any) -> Tensor:
    """A tensor or an array as height x width x channels, in uint8 or float32."""
    if isinstance(array, list) and array and isinstance(array[0], list):  # as Hugging Face stores a tensor
        array = torch.tensor(array)
    if not isinstance(array, Tensor | np.ndarray):
        raise ValueError(f"it is a {type(array).__name__}; return a Pillow image, a tensor or an array")
    pixels = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
    if pixels.is_floating_point():
        if not (pixels := pixels.float()).isfinite().all():
            raise ValueError("it holds nan or infinite values")
    elif pixels.dtype != torch.uint8:
        raise ValueError(f"its type is {pixels.dtype}; use uint8, or floats in 0..1")
    if pixels.ndim == 4:  # an image processor returns a batch of one
        pixels = pixels.squeeze(0)
    if pixels.ndim == 3 and len(pixels) in (1, 3, 4) and (isinstance(array, Tensor) or pixels.shape[2] > 4):
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)):
        raise ValueError(f"its shape is {tuple(array.shape)}; use H x W, C x H x W or H x W x C, with 1, 3 or 4 for C")
    return torch.atleast_3d(pixels)


def is_plain(pixels: Tensor) -> bool:
    """Whether these floats lie in 0..1."""
    return bool(pixels.min() >= -ROUNDING and pixels.max() <= 1 + ROUNDING)
