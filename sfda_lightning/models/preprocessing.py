"""What a model expects of an image."""

from dataclasses import dataclass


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
