"""Which value is white in a 16-bit image. Cameras often fill only 10, 12 or 14 of the bits."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from sfda_lightning.data.samples import Samples

SURELY_16_BITS = 2**14  # beyond the reach of such a camera


class UnknownDepthError(ValueError):
    """An image could be a dark one of 16 bits, or a light one of fewer."""


def checked_bits(bits: int | None) -> int | None:
    if bits is not None and (not isinstance(bits, int) or not 8 <= bits <= 16):
        raise ValueError(f"bits={bits!r} must be how many of a 16-bit image's bits are in use, from 8 to 16.")
    return bits


def common_bits(images: Iterable[tuple[str, Samples | None]]) -> int | None:
    """16 if one of these named images uses all 16 bits, so that the others are just dark. Raises if in doubt."""
    peak, doubtful = 0, []
    for name, samples in images:
        if samples is None:
            continue
        if samples.colour.max() >= SURELY_16_BITS:
            return 16
        if not (samples.bits or _evident_bits(samples)):
            peak = max(peak, int(samples.colour.max()))
            doubtful.append(name)
    if doubtful:
        others = f" and {len(doubtful) - 1:,} more" if doubtful[1:] else ""
        raise UnknownDepthError(f"{doubtful[0]}{others}: {_doubt(peak)}.")
    return None


def eight_bit(samples: Samples, mode: str, bits: int | None) -> Image.Image:
    """An 8-bit image of that Pillow `mode`. The file's own depth wins over `bits`. Contrast is not stretched."""
    peak = int(samples.colour.max())
    bits = samples.bits or bits or _evident_bits(samples)
    if bits is None:
        raise UnknownDepthError(_doubt(peak))
    if peak >= 2**bits:
        raise ValueError(f"its values reach {peak:,}, more than bits={bits} can hold")
    if bits < 16 and not samples.exact:
        raise ValueError(f"only the top 8 of its 16 bits can be read; for bits={bits}, save it as an RGB or grey PNG")
    colour = _narrowed(samples.colour, bits)
    colour = 255 - colour if samples.white_is_zero else colour
    mode = "L" if colour.shape[2] == 1 else mode.removesuffix("A")
    image = Image.frombytes(mode, colour.shape[1::-1], colour.tobytes())
    if samples.alpha is not None:
        image.putalpha(Image.fromarray(_narrowed(samples.alpha, bits if samples.alpha.max() < 2**bits else 16)))
    return image


def _evident_bits(samples: Samples) -> int | None:
    """16 if the values themselves show that all the bits are in use."""
    widened_from_8_bits = samples.exact and not (samples.colour % 257).any()
    return 16 if widened_from_8_bits or samples.colour.max() >= SURELY_16_BITS else None


def _narrowed(values: np.ndarray, bits: int) -> np.ndarray:
    return (np.rint(values / np.float32(257)) if bits == 16 else values >> (bits - 8)).astype(np.uint8)


def _doubt(peak: int) -> str:
    likely = next(bits for bits in (8, 10, 12, 14) if peak < 2**bits)
    return (
        f"the values are stored in 16 bits but lie in 0..{peak:,}, so it is not clear which is white. Pass the "
        f"camera's bit depth to the DataModule, as in ImageFolderDataModule(root, bits={likely}), or bits=16 for "
        "images that are truly dark"
    )
