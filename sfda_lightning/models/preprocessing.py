"""What a model expects of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

MAX_SIDE = 4096
INTERPOLATIONS = tuple(resampling.name.lower() for resampling in Image.Resampling)


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized to a square of side `resize`, cropped to `image_size`, and normalised by the model.

    With `keep_aspect` the shorter side is scaled to `resize` and the centre is kept; otherwise the image is squeezed.
    """

    image_size: int
    resize: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"  # the lower-case name of one of Pillow's filters
    keep_aspect: bool = False

    def __post_init__(self) -> None:
        _check_side("image_size", self.image_size)
        _check_side("resize", self.resize)
        if self.resize < self.image_size:
            raise ValueError(
                f"resize={self.resize} must be at least the crop that follows, image_size={self.image_size}."
            )
        for name in ("mean", "std"):
            object.__setattr__(self, name, per_channel(name, getattr(self, name)))
        if min(self.std) <= 0:
            raise ValueError(f"std must be positive, not {self.std}.")
        if self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {self.interpolation!r}.")


def resize_for(image_size: int) -> int:
    """The side to resize to before a crop, in the usual ratio of 256 to 224."""
    _check_side("image_size", image_size)
    return round(image_size * 8 / 7)


def _check_side(name: str, side: int) -> None:
    if type(side) is not int or not 1 <= side <= MAX_SIDE:
        raise ValueError(f"{name} is the side of a square: one integer from 1 to {MAX_SIDE}, not {side!r}.")


def per_channel(name: str, values: Sequence[float]) -> tuple[float, ...]:
    numbers = tuple(map(float, values)) if hasattr(values, "__len__") else ()
    if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must be three numbers, for red, green and blue, not {values!r}.")
    if name == "mean" and max(numbers) > 1:
        raise ValueError(f"mean={values!r} must be for pixels in 0..1. Divide mean and std by 255.")
    return numbers
