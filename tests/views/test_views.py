from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.transforms import CenterCrop, v2

from sfda_lightning.views import Views, per_image

NAMES = ["test", "weak", "strong"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(count, side):
    return torch.randint(256, (count, 3, side, side), dtype=torch.uint8).contiguous(memory_format=torch.channels_last)


def ramps(count, side):
    """Images that brighten from left to right."""
    return torch.linspace(40, 140, side).to(torch.uint8).expand(count, 3, side, side)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("count", "side", "size"), [(40, 16, 14), (40, 8, 8), (1, 8, 8), (3, 40, 7)])
def test_a_view_is_a_new_channels_last_float_batch(name, count, side, size):
    images = noise(count, side)
    original = images.clone()
    view = getattr(Views(cutout=3), name)(images, size)
    assert view.shape == (count, 3, size, size)
    assert view.dtype == torch.float32
    assert view.is_contiguous(memory_format=torch.channels_last)
    assert 0 <= view.min() < view.max() <= 1
    view.zero_()
    assert torch.equal(images, original)


@pytest.mark.parametrize("name", ["weak", "strong"])
def test_the_seed_decides_a_view_whatever_the_memory_layout(name):
    def view(seed, images):
        torch.manual_seed(seed)
        return getattr(Views(cutout=3), name)(images, 14)

    images = noise(64, 16)[::2]
    first = view(1, images)
    assert torch.equal(first, view(1, images))
    assert torch.equal(first, view(1, images.contiguous()))
    assert not torch.equal(first, view(2, images))


@pytest.mark.parametrize("name", NAMES)
def test_a_view_depends_on_its_own_image_only(name):
    images, others = noise(60, 16), noise(60, 16) // 3
    others[::2] = images[::2]
    views = []
    for batch in (images, others):
        torch.manual_seed(1)
        views.append(getattr(Views(), name)(batch, 14)[::2])
    assert torch.equal(*views)


@pytest.mark.parametrize("side", [8, 9, 10, 11, 13])
def test_the_test_view_is_the_centre_crop(side):
    images = noise(2, side)
    assert torch.equal(Views().test(images, 8), CenterCrop(8)(images) / 255)


@pytest.mark.parametrize("flip", [True, False])
def test_weak_views_are_all_the_windows_equally_often(flip):
    images = noise(1800, 6)
    views = Views(flip=flip).weak(images, 4)
    counts = Counter()
    for top in range(3):
        for left in range(3):
            windows = images[:, :, top : top + 4, left : left + 4] / 255
            for mirrored in {False, flip}:
                same = views == (windows.flip(3) if mirrored else windows)
                counts[top, left, mirrored] = int(same.flatten(1).all(1).sum())
    assert counts.total() == 1800
    expected = 1800 / len(counts)
    assert all(abs(count - expected) < 4 * expected**0.5 for count in counts.values())


@pytest.mark.parametrize(("flip", "least", "most"), [(True, 160, 240), (False, 0, 0)])
def test_strong_views_are_mirrored_only_if_asked(flip, least, most):
    views = Views(flip=flip, operations=0).strong(ramps(400, 16), 14)
    assert least <= (views[:, 0, 0, 0] > views[:, 0, 0, -1]).sum() <= most


def test_copies_of_an_image_get_different_strong_views():
    views = Views().strong(noise(1, 32).expand(64, -1, -1, -1), 28)
    assert len(views.unique(dim=0)) == 64


def test_each_argument_strengthens_the_strong_view():
    images = noise(50, 12)
    mildest = {"flip": False, "min_area": 1.0, "operations": 0, "magnitude": 0, "cutout": 0}

    def change(**arguments):
        return (Views(**mildest | arguments).strong(images, 12) - images / 255).abs().mean()

    assert change(min_area=0.2) > 2 * change()
    assert change(cutout=10) > change() + 0.05
    assert change(operations=2, magnitude=30) > change(operations=2) + 0.05


@pytest.mark.parametrize("name", NAMES)
def test_the_host_never_waits_and_never_loops_over_images(name):
    """The meta device has no values, so anything that reads one, or takes a shape from one, fails on it."""

    class DeviceCalls(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            on_device = [value for value in tree_leaves((args, result)) if torch.is_tensor(value) and value.is_meta]
            if on_device:
                self.count += 1
                if function is torch.ops.aten._to_copy.default and not args[0].is_meta:
                    assert kwargs.get("non_blocking")
                if "index" in function.__name__:
                    assert all(value.dtype != torch.bool for value in on_device)
            return result

    counts = []
    for count in (400, 400, 800):  # enough images to draw every operation. The first call builds the warps' tables
        images = noise(count, 10).to("meta")
        with DeviceCalls() as calls:
            view = getattr(Views(cutout=3), name)(images, 8)
        assert view.is_meta
        assert view.shape == (count, 3, 8, 8)
        counts.append(calls.count)
    assert 0 < counts[1] == counts[2]


@pytest.mark.parametrize(
    "arguments",
    [
        {"flip": "no"},
        {"min_area": 0},
        {"min_area": 20},
        {"min_area": float("nan")},
        {"min_area": (0.2, 1.0)},
        {"operations": -1},
        {"operations": 1.5},
        {"magnitude": 31},
        {"magnitude": 0.3},
        {"cutout": True},
    ],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Views(**arguments)


@pytest.mark.parametrize("name", NAMES)
def test_bad_batches_are_refused(name):
    view, images = getattr(Views(), name), noise(2, 8)
    for bad in (images.float(), images[0], images[:, :1]):
        with pytest.raises(ValueError, match="uint8 images of B x 3 x H x W"):
            view(bad, 4)
    with pytest.raises(ValueError, match=r"Cannot crop 9 pixels from images of \(8, 8\)"):
        view(images, 9)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("full", "size"), [((18, 9), (16, 8)), ((6, 20), (6, 11)), ((9, 9), (4, 8)), ((12, 7), 7)])
def test_views_that_are_not_square(name, full, size):
    view = getattr(Views(flip=True, cutout=3), name)(noise(60, 20)[:, :, : full[0], : full[1]], size)
    assert view.shape == (60, 3, *((size, size) if isinstance(size, int) else size))
    assert view.is_contiguous(memory_format=torch.channels_last)


def test_tall_weak_views_are_all_the_windows():
    image = noise(1, 9)[:, :, :, :5]
    windows = [image[0, :, top : top + 6, left : left + 4] / 255 for top in range(4) for left in range(2)]
    views = Views().weak(image.expand(200, -1, -1, -1), (6, 4))
    assert torch.equal(views.unique(dim=0), torch.stack(windows).unique(dim=0))
    assert torch.equal(Views().test(image, (6, 4)), CenterCrop((6, 4))(image) / 255)


def test_a_cutout_may_not_hide_the_whole_view():
    with pytest.raises(ValueError, match="Lower cutout"):
        Views(cutout=16).strong(noise(2, 8), 8)


@pytest.mark.parametrize("scale", [v2.Identity(), v2.ToDtype(torch.float32, scale=True)])
def test_per_image_draws_for_each_image_and_returns_a_view(scale):
    images = ramps(200, 8)
    views = per_image(v2.Compose([v2.RandomHorizontalFlip(), scale]), images)
    assert views.is_contiguous(memory_format=torch.channels_last)
    mirrored = views[:, 0, 0, 0] > views[:, 0, 0, -1]
    assert 70 < mirrored.sum() < 130
    torch.testing.assert_close(views, torch.where(mirrored.view(-1, 1, 1, 1), images.flip(3), images) / 255)


def test_per_image_shields_the_batch_from_transforms_that_work_in_place():
    images = noise(4, 8)
    original = images.clone()
    assert not torch.equal(per_image(v2.RandomErasing(p=1, inplace=True), images), original / 255)
    assert torch.equal(images, original)
