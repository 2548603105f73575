"""What an image viewer does before it shows a photo: it turns it upright, and converts its colours to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

ROUNDING = 2  # how far the many sRGB profiles stray from one another
_PROBE = Image.fromarray((np.indices((6, 6, 6), np.uint8) * 51).reshape(3, 6, 36).transpose(1, 2, 0))
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright(image: Image.Image) -> Image.Image:
    """Like `ImageOps.exif_transpose`, which fails on any mistyped tag because it writes them all again."""
    image.load()  # a TIFF or HEIC is turned as it loads, and loses its tag
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        turn = _TURNS[value[0] if isinstance(value, bytes) else int(value)]
    except Exception:  # no turn, or EXIF data that a viewer could not parse either
        return image
    return image.transpose(turn)


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """The colours that a viewer shows. A profile that is damaged, or is for other channels, is ignored."""
    if not profile or not isinstance(profile, bytes):
        return image
    if image.mode == "P" or image.has_transparency_data:
        image = image.convert("RGBA")
    transform = _transform(profile, image.mode)
    return image if transform is None else transform.apply(image)


@lru_cache(32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the pixels stay as they are."""
    if mode not in ("L", "RGB", "RGBA", "CMYK"):
        return None
    target = "RGBA" if mode == "RGBA" else "RGB"
    try:
        # Without its cache of the last pixel, a transform can serve several threads.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, target, flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    probe = _PROBE.convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert(target))
    return transform if np.abs(change).max() > ROUNDING else None
