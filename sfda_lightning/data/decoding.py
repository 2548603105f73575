"""From a file, or an image in memory, to 8-bit RGB pixels at a model's size."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener
from torch import Tensor

from sfda_lightning.models.preprocessing import Preprocessing

register_heif_opener()

MAX_PIXELS = 80_000_000
DRAFT_PIXELS = 1_000_000  # a larger JPEG is decoded at a reduced scale
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF", "AVIF", "JPEG2000", "PPM")
SUFFIXES = frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in (*FORMATS, "MPO"))
# Pictures all the same, so they are named and not skipped. Pillow would open a raw file's thumbnail as a TIFF.
REFUSED_SUFFIXES = frozenset({
    ".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw",
    ".dcm", ".eps", ".exr", ".hdr", ".ico", ".jxl", ".pcx", ".psd", ".qoi", ".svg", ".tga",
})  # fmt: skip


class UnreadableImageError(ValueError):
    """One or more images cannot be decoded. The message names each with its cause."""

    @classmethod
    def naming(cls, problems: Collection[str]) -> "UnreadableImageError":
        return cls(f"{len(problems)} image(s) cannot be read:\n  " + "\n  ".join(sorted(problems)))


def read_image(path: str | Path, preprocessing: Preprocessing) -> Tensor:
    """The upright image in a file, as a uint8 tensor of 3 x resize x resize."""
    try:
        return _decode(Path(path), preprocessing)
    except UnidentifiedImageError as error:
        raise UnreadableImageError(f"{path}: is empty, damaged or not an image") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"{path}: has more than the limit of {MAX_PIXELS:,} pixels; shrink it") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableImageError(f"{path}: {error}") from error


def _decode(path: Path, preprocessing: Preprocessing) -> Tensor:
    if path.suffix.lower() in REFUSED_SUFFIXES:
        raise ValueError(f"{path.suffix} files are not read; convert it to JPEG or PNG")
    with Image.open(path, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.width * image.height > DRAFT_PIXELS:
            image.draft(None, (2 * preprocessing.resize, 2 * preprocessing.resize))
        return resized(upright_rgb(image), preprocessing)


def upright_rgb(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: turned by its EXIF orientation, in 8 bits, on white where it is transparent."""
    sixteen_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    image = ImageOps.exif_transpose(image)
    if sixteen_bit:
        grey = np.asarray(image)
        transparent = grey == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(transparent, 255, np.rint(grey / np.float32(257))).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are signed or 32-bit numbers, which have no fixed white; save it in 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resized(image: Image.Image, preprocessing: Preprocessing) -> Tensor:
    """An RGB image as a uint8 tensor of 3 x resize x resize."""
    side, box = preprocessing.resize, None
    if preprocessing.keep_aspect:
        # The pixels of "scale the shorter side, then crop the centre", without ever scaling the rest.
        width, height = (side * length // min(image.size) for length in image.size)
        left, top = round((width - side) / 2), round((height - side) / 2)
        box = (
            left * image.width / width,
            top * image.height / height,
            (left + side) * image.width / width,
            (top + side) * image.height / height,
        )
    image = image.resize((side, side), Image.Resampling[preprocessing.interpolation.upper()], box)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
