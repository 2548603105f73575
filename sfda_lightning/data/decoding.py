"""From a file, or an image in memory, to 8-bit RGB pixels at a model's size."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from sfda_lightning.data.depth import UnknownDepthError, checked_bits, common_bits, eight_bit
from sfda_lightning.data.display import in_srgb, upright
from sfda_lightning.data.samples import DEEP_FORMATS, Samples, read_samples
from sfda_lightning.models.preprocessing import Preprocessing

# pillow-heif, the extra "heic", is the newer of the two, but bundles a GPL encoder.
import_module("pillow_heif" if find_spec("pillow_heif") else "pi_heif").register_heif_opener()

MAX_PIXELS = 80_000_000
DRAFT_PIXELS = 1_000_000  # a larger JPEG is decoded at a reduced scale
LEAST_DRAFT = 512  # alike for the usual sizes, so that a model and a guide can share a decoding
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF", "AVIF", "JPEG2000", "PPM")
SUFFIXES = frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in (*FORMATS, "MPO"))
# Images that are refused by name, not skipped. Pillow would open a raw file's thumbnail as a TIFF.
REFUSED_SUFFIXES = frozenset({
    ".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw",
    ".dcm", ".eps", ".exr", ".hdr", ".ico", ".jxl", ".pcx", ".psd", ".qoi", ".svg", ".tga",
})  # fmt: skip


class UnreadableImageError(ValueError):
    """One or more images cannot be decoded. The message names each with its cause."""

    @classmethod
    def naming(cls, problems: Collection[str]) -> "UnreadableImageError":
        heading = f"{len(problems)} image(s) cannot be read. Replace or remove them:"
        return cls("\n  ".join([heading, *sorted(problems)]))


class Whole(NamedTuple):
    """Stands in for a model's preprocessing: all of the image in its own proportions, within `resize_shape`."""

    resize_shape: tuple[int, int]


class Unresized(NamedTuple):
    """Stands in for a model's preprocessing: the image as it is decoded for `resize_shape`, before it is resized."""

    resize_shape: tuple[int, int]


Resizing = Preprocessing | Whole | Unresized


def read_image(path: str | Path, preprocessing: Resizing, bits: int | None = None) -> Tensor:
    """The upright image in a file, as a uint8 tensor of 3 x `resize_shape`.

    `bits` is how many bits of a 16-bit image are in use, where the file does not say.
    """
    checked_bits(bits)
    try:
        return _decode(Path(path), preprocessing, bits)
    except UnidentifiedImageError as error:
        raise UnreadableImageError(f"{path}: is empty, damaged or not an image") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"{path}: has more than the limit of {MAX_PIXELS:,} pixels; shrink it") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UnreadableImageError(f"{path}: {error}") from error


def shared_bits(files: Iterable[str]) -> int | None:
    """The `bits` that these files show between them. Raises if some need it, and none shows it."""
    try:
        return common_bits((file, samples_in(file)) for file in files)
    except UnknownDepthError as error:
        raise UnreadableImageError(str(error)) from None


def samples_in(file: str) -> Samples | None:
    """None unless the file has 16 bits to a sample. Decoding reports a bad file later, along with all the others."""
    with suppress(Exception), Image.open(file, formats=DEEP_FORMATS) as image:
        return read_samples(image) if image.width * image.height <= MAX_PIXELS else None
    return None


def opens(file: str) -> bool:
    """Whether the file's header is that of an image that is read. Its pixels may still be damaged."""
    with suppress(Exception), _opened(Path(file)):
        return True
    return False


def draft_side(preprocessing: Resizing) -> int:
    """The least length that each side of a large JPEG keeps when it is decoded."""
    return max(LEAST_DRAFT, 2 * max(preprocessing.resize_shape))  # either side may be the longer once upright


def _decode(path: Path, preprocessing: Resizing, bits: int | None) -> Tensor:
    with _opened(path) as image:
        if image.width * image.height > DRAFT_PIXELS:
            image.draft(None, (draft_side(preprocessing),) * 2)
        return resized(upright_rgb(image, bits, image.info.get("icc_profile")), preprocessing)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in REFUSED_SUFFIXES:
        raise ValueError(f"{path.suffix} files are not read; convert it to JPEG or PNG")
    with Image.open(path, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format == "TIFF":
            _refuse_stack(image)
        yield image


def _refuse_stack(tiff: Any) -> None:
    """A smaller second page is a preview. Any other is a channel, a slice or a page that would be left out."""
    if tiff.is_animated:
        pixels = tiff.width * tiff.height
        tiff.seek(1)
        is_mask = tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 4
        if tiff.width * tiff.height >= pixels and not is_mask:
            raise ValueError(f"it is a stack of {tiff.n_frames} pages; save the one that you mean as a file of its own")
        tiff.seek(0)


def upright_rgb(image: Image.Image, bits: int | None = None, profile: bytes | None = None) -> Image.Image:
    """The image as a viewer shows it: turned by its EXIF orientation, in 8 bits, on white where it is transparent."""
    if samples := read_samples(image):
        image = eight_bit(samples, image.mode, bits)
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are signed or 32-bit numbers, which have no fixed white; save it in 8 or 16 bits")
    else:
        image = upright(image)
    image = in_srgb(image, profile)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resized(image: Image.Image, preprocessing: Resizing) -> Tensor:
    """An RGB image as a uint8 tensor of 3 x `resize_shape`."""
    size, box = preprocessing.resize_shape[::-1], None
    if isinstance(preprocessing, Whole):
        (image := image.copy()).thumbnail(size)
    if not isinstance(preprocessing, Preprocessing):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)
    if preprocessing.keep_aspect:
        # The pixels of "scale until it covers the size, then crop the centre", without ever scaling the rest.
        tight = int(size[1] * image.width > size[0] * image.height)
        scaled = np.array(image.size) * size[tight] // image.size[tight]
        corner = np.round((scaled - size) / 2)
        box = tuple((np.stack([corner, corner + size]) * image.size / scaled).flatten().tolist())
    image = image.resize(size, Image.Resampling[preprocessing.interpolation.upper()], box)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
