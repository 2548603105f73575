"""The samples of a 16-bit image, and what its file says about them. Pillow keeps only the high byte of colour."""

import io
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from sfda_lightning.data.display import upright

DEEP_FORMATS = ("PNG", "TIFF", "PPM", "JPEG2000")
_COLOUR = re.compile(r"(RGB[AX]?|CMYK);16([BLN])")
_PLAIN_BITS = {2**bits - 1: bits for bits in range(8, 16)}

# Pillow opens a 16-bit WhiteIsZero TIFF only if it is little-endian, and never inverts one.
TiffImagePlugin.OPEN_INFO.setdefault((TiffImagePlugin.MM, 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


class Samples(NamedTuple):
    """An upright image in 16-bit numbers."""

    colour: np.ndarray  # height x width x channels
    alpha: np.ndarray | None
    bits: int | None  # how many of them are in use, if the file says
    white_is_zero: bool
    exact: bool  # False if the low bytes could not be read, and repeat the high ones


def read_samples(image: Any) -> Samples | None:
    """None unless the image has 16 bits to a sample. It is left unloaded, so a second call gives the same."""
    image = _reopened(image) or image
    if not _is_deep(image):
        return None
    file = _file_of(image)
    values, exact = _values(image, file)
    colour, alpha = (values[..., :3], values[..., 3]) if image.mode == "RGBA" else (values, None)
    if "transparency" in image.info and exact:
        clear = (colour == image.info["transparency"]).all(2)
        colour, alpha = np.where(clear[..., None], 0, colour), np.where(clear, 0, 65535)
    white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return Samples(colour, alpha, _declared_bits(image, file, colour) if exact else None, white_is_zero, exact)


def _reopened(image: Any) -> Image.Image | None:
    """A loaded image has lost its low bytes and its header. Its file has them, if it still holds this picture."""
    if image.format not in DEEP_FORMATS or getattr(image, "tile", True) or not image.filename:
        return None
    with suppress(OSError), Image.open(image.filename, formats=DEEP_FORMATS) as original:
        if _is_deep(original) and original.tobytes() == image.tobytes():
            return Image.open(io.BytesIO(Path(image.filename).read_bytes()), formats=DEEP_FORMATS)
    return None


def _is_deep(image: Any) -> bool:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return True
    if image.format not in DEEP_FORMATS or image.mode not in ("RGB", "RGBA", "CMYK") or not image.tile:
        return False
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "JPEG2000":
        return _jpeg2000_bits(_file_of(image)) == 16
    return _pnm_maximum(image) == 65535 if image.format == "PPM" else ";16" in image.tile[0].args


def _file_of(image: Any) -> bytes:
    """Empty once the image is loaded, as its pixels may have been changed since."""
    if not getattr(image, "tile", None) or image.fp is None:
        return b""
    image.fp.seek(0)
    return image.fp.read()


def _values(image: Any, file: bytes) -> tuple[np.ndarray, bool]:
    """The samples, and whether they are exact."""

    def decoded(tiles: list[Any] | None = None) -> np.ndarray:
        copy: Any = image
        if file:
            copy = Image.open(io.BytesIO(file), formats=DEEP_FORMATS)
            copy.seek(image.tell())
            copy.tile = tiles or copy.tile
        return np.atleast_3d(np.asarray(upright(copy))).astype(np.uint16)

    if image.mode.startswith("I"):
        return decoded(), True
    if not (unpacking := _unpacking(image)):
        return decoded() * 257, False
    # Pillow keeps the high byte, so decoding again in the other byte order gives the low one.
    tiles, order = unpacking
    high, low = (decoded([_in_order(tile, each) for tile in tiles]) for each in (order, "L" if order == "B" else "B"))
    return high << 8 | low, True


def _unpacking(image: Any) -> tuple[list[Any], str] | None:
    """The tiles to decode, and the file's byte order. None if Pillow cannot be told the byte order of this layout."""
    first = image.tile[0]
    if image.format == "PPM":
        return ([first._replace(codec_name="raw", args=("RGB", 0, 1))], "B") if first.codec_name == "ppm" else None
    if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        # Left to itself, Pillow takes uncompressed planes for 8-bit ones.
        order = "L" if image.tag_v2.prefix == TiffImagePlugin.II else "B"
        return (image.tile, order) if first.codec_name == "raw" else None
    if match := _COLOUR.fullmatch(first.args if isinstance(first.args, str) else first.args[0]):
        return image.tile, sys.byteorder[0].upper() if match[2] == "N" else match[2]
    return None


def _in_order(tile: Any, order: str) -> Any:
    rawmode, *others = (tile.args,) if isinstance(tile.args, str) else tile.args
    return tile._replace(args=(f"{rawmode.partition(';')[0]};16{order}", *others))


def _declared_bits(image: Any, file: bytes, colour: np.ndarray) -> int | None:
    if image.format == "TIFF":
        if 12 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ()):
            return 12
        # Some programs write the image's own peak here, so only values such as 1,023 and 4,095 count.
        maximum = np.max(image.tag_v2.get(ExifTags.Base.MaxSampleValue, 0))
        return _PLAIN_BITS.get(maximum) if colour.max() <= maximum else None
    if not file:
        return None
    if image.format == "PNG":
        return _png_bits(file, colour)
    scaled_by_pillow = _pnm_maximum(image) < 65535 if image.format == "PPM" else _jpeg2000_bits(file) < 16
    return 16 if scaled_by_pillow else None


def _png_bits(file: bytes, colour: np.ndarray) -> int | None:
    """By the standard, samples are scaled up to 16 bits whatever sBIT says. Cameras often leave them as they were."""
    chunk = re.search(rb"\0\0\0[\1-\4]sBIT([\x08-\x0f])", file.partition(b"IDAT")[0])
    if not chunk:
        return None
    bits = ord(chunk[1])
    if colour.max() >= 2**bits:
        return 16
    could_be_scaled = (colour % 2 ** (16 - bits) <= 1).all()
    return None if could_be_scaled else bits


def _pnm_maximum(image: Any) -> int:
    arguments = image.tile[0].args
    return {"I;16B": 65535}.get(arguments, 255) if isinstance(arguments, str) else arguments[1]


def _jpeg2000_bits(file: bytes) -> int:
    """The first component's precision, from the SIZ segment."""
    return (file[file.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1
