"""What a model expects of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

Size = int | tuple[int, int]  # the side of a square, or (height, width)

MAX_SIDE = 4096
INTERPOLATIONS = tuple(resampling.name.lower() for resampling in Image.Resampling)


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized to `resize`, cropped to `image_size`, and normalised by the model.

    Each size is the side of a square, or (height, width). With `keep_aspect` the image is scaled until it just covers
    `resize`, and the centre is kept; otherwise it is squeezed.
    """

    image_size: Size
    resize: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"  # the lower-case name of one of Pillow's filters
    keep_aspect: bool = False

    def __post_init__(self) -> None:
        for name in ("image_size", "resize"):
            object.__setattr__(self, name, checked_size(name, getattr(self, name)))
        if any(side < crop for side, crop in zip(self.resize_shape, self.crop_shape, strict=True)):
            raise ValueError(
                f"resize={self.resize} must be at least the crop that follows, image_size={self.image_size}."
            )
        for name in ("mean", "std"):
            object.__setattr__(self, name, per_channel(name, getattr(self, name)))
        if min(self.std) <= 0:
            raise ValueError(f"std must be positive, not {self.std}.")
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {self.interpolation!r}.")

    @property
    def crop_shape(self) -> tuple[int, int]:
        """The height and width that the network sees."""
        return shape_of(self.image_size)

    @property
    def resize_shape(self) -> tuple[int, int]:
        """The height and width before the crop."""
        return shape_of(self.resize)


def shape_of(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def checked_size(name: str, size: int | Sequence[int]) -> Size:
    """One integer for a square, and otherwise a tuple, so that equal sizes are stored alike."""
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(type(side) is int and 1 <= side <= MAX_SIDE for side in sides):
        raise ValueError(f"{name} is one integer or (height, width), each from 1 to {MAX_SIDE}, not {size!r}.")
    height, width = sides
    return height if height == width else (height, width)


def resize_for(image_size: Size) -> Size:
    """The size to resize to before a crop, in the usual ratio of 256 to 224."""
    height, width = (round(side * 8 / 7) for side in shape_of(checked_size("image_size", image_size)))
    return height if height == width else (height, width)


def per_channel(name: str, values: float | Sequence[float]) -> tuple[float, ...]:
    """Three numbers. One, as for grey images, stands for all three."""
    try:
        numbers = tuple(np.broadcast_to(np.asarray(values, float).ravel(), 3).tolist())
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must be one number, or three numbers for red, green and blue, not {values!r}.")
    if name == "mean" and max(numbers) > 1:
        raise ValueError(f"mean={values!r} must be for pixels in 0..1. Divide mean and std by 255.")
    return numbers
