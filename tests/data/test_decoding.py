import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torchvision.transforms.v2 import functional as F

from sfda_lightning.data import UnreadableImageError, read_image
from tests.data.helpers import preprocessing


def gradient(width=48, height=32):
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.stack([x, y, (x + y) / 2], -1).astype(np.uint8))


def distance(path, clean, side=16):
    expected = F.pil_to_tensor(clean.convert("RGB").resize((side, side), Image.Resampling.BILINEAR))
    return (read_image(path, preprocessing(side)).float() - expected).abs().mean()


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tif", "a.JPG", "a.jpeg", "a.webp", "a.gif", "a.avif"])
def test_every_format_gives_the_same_picture(tmp_path, name):
    gradient().save(tmp_path / name)
    assert distance(tmp_path / name, gradient()) <= (0 if name[2:] in ("png", "bmp", "tif") else 4)


@pytest.mark.parametrize(("mode", "format"), [("L", "PNG"), ("P", "PNG"), ("1", "PNG"), ("CMYK", "JPEG")])
def test_modes_are_read_as_rgb_whatever_the_suffix(tmp_path, mode, format):
    image = gradient().convert(mode)
    image.save(tmp_path / "a.jpg", format)
    assert distance(tmp_path / "a.jpg", image) < 2


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.png"])
def test_a_photo_is_turned_upright(tmp_path, name):
    exif = Image.Exif()
    exif[274] = 6
    gradient().transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif.tobytes())
    assert distance(tmp_path / name, gradient()) < 4


def test_heic_is_read_upright_and_whole(tmp_path):
    stored = Path(__file__).with_name("turned.heic")  # `gradient` on its side; the default install cannot write HEIC
    assert distance(stored, gradient()) < 4
    (tmp_path / "a.heic").write_bytes(stored.read_bytes()[:-50])
    with pytest.raises(UnreadableImageError, match=r"a\.heic"):
        read_image(tmp_path / "a.heic", preprocessing())


def test_a_large_jpeg_is_decoded_small_to_the_same_picture(tmp_path):
    gradient(1400, 1000).save(tmp_path / "a.jpg")
    assert distance(tmp_path / "a.jpg", gradient(1400, 1000)) < 2


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_dark_drawing_on_transparency_is_on_white(tmp_path, mode):
    drawing, clean = Image.new("RGBA", (16, 16)), Image.new("RGB", (16, 16), "white")
    for image in (drawing, clean):
        image.paste("black", (4, 4, 8, 12))
    drawing.convert(mode).save(tmp_path / "a.png")
    assert distance(tmp_path / "a.png", clean) == 0


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bit_grey_is_scaled(tmp_path, name):
    clean = gradient().convert("L")
    Image.fromarray(np.asarray(clean).astype(np.uint16) * 257).save(tmp_path / name)
    assert distance(tmp_path / name, clean) == 0


@pytest.mark.parametrize("size", [(50, 31), (31, 50), (16, 16), (7, 40)])
def test_keeping_the_aspect_equals_torchvisions_resize_and_crop(tmp_path, size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    image.save(tmp_path / "a.png")
    expected = F.pil_to_tensor(F.center_crop(F.resize(image, 16, Image.Resampling.HAMMING), 16))
    actual = read_image(tmp_path / "a.png", preprocessing(16, interpolation="hamming", keep_aspect=True))
    torch.testing.assert_close(actual, expected, atol=1, rtol=0)


@pytest.mark.parametrize(
    ("shape", "scaled"), [((24, 12), (24, 36)), ((12, 24), (16, 24)), ((12, 16), (12, 18)), ((16, 24), (16, 24))]
)
def test_a_size_that_is_not_square_is_squeezed_to_or_covered(tmp_path, shape, scaled):
    gradient().save(tmp_path / "a.png")
    squeezed, covered = (read_image(tmp_path / "a.png", preprocessing(shape, keep_aspect=it)) for it in (False, True))
    assert torch.equal(squeezed, F.pil_to_tensor(F.resize(gradient(), shape)))
    torch.testing.assert_close(
        covered, F.pil_to_tensor(F.center_crop(F.resize(gradient(), scaled), shape)), atol=1, rtol=0
    )


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("share", [0, 0.8])
def test_empty_and_truncated_files_are_named(tmp_path, name, share):
    gradient(200, 200).save(file := tmp_path / name)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(UnreadableImageError, match=name):
        read_image(file, preprocessing())


def test_a_raw_files_thumbnail_is_not_taken_for_the_photo(tmp_path):
    gradient().save(tmp_path / "a.NEF", "TIFF")
    with pytest.raises(UnreadableImageError, match=r"a\.NEF.*convert"):
        read_image(tmp_path / "a.NEF", preprocessing())


def test_floats_have_no_white(tmp_path):
    gradient().convert("F").save(tmp_path / "a.tif")
    with pytest.raises(UnreadableImageError, match="8 or 16 bits"):
        read_image(tmp_path / "a.tif", preprocessing())


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_the_pixel_limit_is_read_from_the_header(tmp_path, side):
    gradient().save(file := tmp_path / "a.png")
    png = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    file.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(UnreadableImageError, match="80,000,000 pixels"):
        read_image(file, preprocessing())


def exif_with(*tags):
    """Each tag is its number, type, count and four bytes of value."""
    fields = b"".join(struct.pack("<HHI4s", *tag) for tag in sorted(tags))
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + fields + bytes(4)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    "tags",
    [
        [(274, 3, 1, b"\6"), (282, 2, 3, b"72")],
        [(274, 3, 1, b"\6"), (271, 11, 1, b"\0\0\x80?")],
        [(274, 3, 1, b"\6"), (34665, 2, 3, b"ab")],
        [(274, 2, 2, b"6")],
        [(274, 1, 1, b"\6")],
    ],
)
def test_a_mistyped_exif_tag_does_no_harm(tmp_path, name, tags):
    gradient().transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif_with(*tags))
    assert distance(tmp_path / name, gradient()) < 4


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_exif_data_that_is_rubbish_is_ignored(tmp_path, name):
    gradient().save(tmp_path / name, exif=b"Exif\0\0rubbish, and more")
    assert distance(tmp_path / name, gradient()) < 4


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied_unless_it_is_srgb_or_damaged(tmp_path, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image = gradient().convert(mode)
    for profile in (srgb, b"damaged"):
        image.save(tmp_path / "a.png", icc_profile=profile)
        assert distance(tmp_path / "a.png", image) == 0
    image.save(tmp_path / "a.png", icc_profile=red_for_blue)
    assert distance(tmp_path / "a.png", Image.merge("RGB", image.convert("RGB").split()[::-1])) < 1


def test_a_tiff_may_hold_a_preview_but_no_stack(tmp_path):
    gradient().save(tmp_path / "a.tif", append_images=[gradient(6, 4)])
    assert distance(tmp_path / "a.tif", gradient()) == 0
    gradient().save(tmp_path / "a.tif", append_images=[gradient()] * 2)
    with pytest.raises(UnreadableImageError, match="stack of 3 pages"):
        read_image(tmp_path / "a.tif", preprocessing())
