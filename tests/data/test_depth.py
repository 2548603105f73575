"""16-bit files give their 8-bit twins' pixels, or an error. The writers are here because Pillow has none for most."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from sfda_lightning.data import DatasetDataModule, ImageFolderDataModule, UnreadableImageError, read_image
from tests.data.helpers import everything, greys, model, preprocessing

COLOUR = np.random.default_rng(0).integers(256, size=(4, 4, 3))
GREY = COLOUR[..., :1]


def widened(twin, bits):
    return np.rint(twin * (2**bits - 1) / 255).astype(np.uint16)


def png(values, significant=None):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = values.shape
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels]))
    header += chunk(b"sBIT", bytes([significant] * channels)) if significant else b""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff(values, order="<", deflate=False, planar=False, bits=16, tags=()):
    height, width, channels = values.shape
    planes = values.transpose(2, 0, 1) if planar else [values]
    strips = [plane.astype(f"{order}u{2 if bits == 16 else 1}").tobytes() for plane in planes]
    if bits == 12:
        strips = [bytes.fromhex("".join(f"{value:03x}" for value in values.flat))]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes, body = [len(strip) for strip in strips], b"".join(strips)
    fields = {256: [width], 257: [height], 258: [bits] * channels, 259: [8 if deflate else 1], 277: [channels]}
    fields |= {262: [1 if channels == 1 else 2], 273: np.cumsum([8, *sizes[:-1]]), 279: sizes, 284: [1 + planar]}
    fields |= dict(tags)
    directory = struct.pack(f"{order}H", len(fields))
    for tag, numbers in sorted(fields.items()):
        value = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(value) > 4:
            value, body = struct.pack(f"{order}I", 8 + len(body)), body + value
        directory += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), value)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + directory + bytes(4)


def pnm(values, maximum=65535):
    return f"P{5 if values.shape[2] == 1 else 6} 4 4 {maximum}\n".encode() + values.astype(">u2").tobytes()


@pytest.fixture
def read(tmp_path):
    def pixels(file, bits=None):
        (tmp_path / "a.png").write_bytes(file)
        return read_image(tmp_path / "a.png", preprocessing(), bits).permute(1, 2, 0).numpy()

    return pixels


WRITERS = {
    "png": png,
    "pnm": pnm,
    "tiff": tiff,
    "big-endian tiff": lambda values: tiff(values, ">"),
    "deflated tiff": lambda values: tiff(values, deflate=True),
    "deflated big-endian tiff": lambda values: tiff(values, ">", deflate=True),
    "planar tiff": lambda values: tiff(values, planar=values.shape[2] > 1),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("twin", [GREY, COLOUR], ids=["grey", "colour"])
def test_a_depth_that_the_file_does_not_give_is_asked_for(read, write, twin):
    assert (read(write(widened(twin, 16))) == twin).all()
    for bits in (10, 12, 14):
        values = widened(twin, bits)
        with pytest.raises(UnreadableImageError, match=rf"0\.\.{values.max():,}.*bits={bits}"):
            read(write(values))
        assert (read(write(values), bits) == twin).all()
        assert (read(write(twin << bits - 8), bits) == twin).all()
    with pytest.raises(UnreadableImageError, match="more than bits=10"):
        read(write(widened(twin, 12)), 10)


@pytest.mark.parametrize("twin", [GREY, COLOUR, GREY // 8], ids=["grey", "colour", "dark"])
def test_a_depth_that_the_file_gives_is_used(read, twin):
    values = widened(twin, 12)
    files = [tiff(values, tags={281: [4095]}), pnm(values, 4095), png(values << 4, 12)]
    for file in files + [png(values, 12)] * int(twin.max() > 32) + [tiff(values, bits=12)] * (twin.shape[2] == 1):
        assert abs(read(file) - twin).max() <= 1


def test_nothing_makes_a_dark_image_light(read):
    dark = widened(GREY // 20, 12) << 4
    for file in (png(dark, 12), tiff(dark, tags={281: [dark.max()]})):
        with pytest.raises(UnreadableImageError, match="bits=16"):
            read(file)
        assert (read(file, 16) == GREY // 20).all()
    assert (read(png(widened(GREY // 20, 16))) == GREY // 20).all()


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_alpha_says_nothing_of_the_depth(read, opaque):
    alpha = np.where(GREY > 128, opaque, 0)
    file = png(np.dstack([widened(COLOUR, 12), alpha]))
    with pytest.raises(UnreadableImageError, match="bits=12"):
        read(file)
    assert (read(file, 12) == np.where(alpha, COLOUR, 255)).all()


@pytest.mark.parametrize(
    ("write", "twin"),
    [
        (lambda values: tiff(values, deflate=True, planar=True), COLOUR),
        (lambda values: png(np.dstack([values, np.full_like(values, 65535)])), GREY),
    ],
)
def test_layouts_whose_low_bytes_are_out_of_reach(read, write, twin):
    assert (read(write(widened(twin, 16))) == twin).all()
    for bits in (None, 12):
        with pytest.raises(UnreadableImageError, match="16 bits"):
            read(write(widened(twin, 12)), bits)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(("stored", "used"), [(8, 8), (16, 16), (16, 12)])
def test_white_is_zero(read, order, deflate, stored, used):
    file = tiff(widened(255 - GREY, used), order, deflate, bits=stored, tags={262: [0]})
    assert (read(file, 12 if used == 12 else None) == GREY).all()


@pytest.mark.parametrize("twin", [GREY, COLOUR], ids=["grey", "colour"])
def test_sixteen_bits_are_turned_once(read, twin):
    assert (read(tiff(widened(np.rot90(twin), 16), tags={274: [6]})) == twin).all()


def test_jpeg_2000(read, tmp_path):
    Image.fromarray(widened(GREY[..., 0], 12)).save(tmp_path / "a.jp2")
    with pytest.raises(UnreadableImageError, match="bits=12"):
        read((tmp_path / "a.jp2").read_bytes())
    Image.fromarray(COLOUR.astype(np.uint8)).save(tmp_path / "a.jp2")
    assert (read((tmp_path / "a.jp2").read_bytes()) == COLOUR).all()


@pytest.fixture(params=["files", "opened images", "loaded images", "images in memory"])
def frames(request, tmp_path):
    def seen(levels, **options):
        for number, level in enumerate(levels):
            channels = 1 if request.param == "images in memory" else 3
            (tmp_path / f"{number}.png").write_bytes(png(np.full((4, 4, channels), level)))
        images = [Image.open(file) for file in sorted(tmp_path.iterdir())]
        for image in images if request.param == "loaded images" else ():
            image.load()
        images = [image.copy() for image in images] if request.param == "images in memory" else images
        files = request.param == "files"
        data = ImageFolderDataModule(tmp_path, **options) if files else DatasetDataModule(images, **options)
        data.bind(model("a"))
        return greys(everything(data))

    return seen


def test_a_twelve_bit_set_is_named_with_its_range(frames):
    with pytest.raises(ValueError, match=r"and 2 more.*16 bits.*0\.\.4,000.*bits=12"):
        frames([320, 0, 3200, 4000])
    assert frames([320, 0, 3200, 4000], bits=12) == [20, 0, 200, 250]


def test_one_light_frame_shows_that_the_others_are_dark(frames):
    assert frames([320, 4000, 51400]) == [1, 16, 200]


def test_bits_is_checked(tmp_path):
    with pytest.raises(ValueError, match="from 8 to 16"):
        ImageFolderDataModule(tmp_path, bits=4095)


@pytest.mark.parametrize("twin", [GREY, COLOUR], ids=["grey", "colour"])
def test_torchvisions_loader_is_refused_where_it_would_clip(tmp_path, twin):
    def pixels(**options):
        data = DatasetDataModule(Subset(ImageFolder(tmp_path, **options), [0]), bits=12)
        data.bind(model("a"))
        return everything(data).images[0].permute(1, 2, 0).numpy()

    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.png").write_bytes(png(widened(twin, 12)))
    with pytest.raises(ValueError, match=r"0\.png has 16 bits.*loader=PIL\.Image\.open"):
        pixels()
    assert (pixels(loader=Image.open) == twin).all()
