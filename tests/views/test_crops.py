import pytest
import torch
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as tv

from sfda_lightning.views.crops import random_boxes, random_cutout, resized_crop


@pytest.mark.parametrize(
    ("shape", "size"), [((32, 32), (28, 28)), ((8, 8), (8, 8)), ((50, 9), (7, 8)), ((3, 20), (1, 18))]
)
def test_resized_crop_matches_torchvision(shape, size):
    torch.manual_seed(0)
    images = torch.randint(256, (40, 3, *shape), dtype=torch.uint8)
    corners, extents = random_boxes(40, shape, 0.01)
    results = resized_crop(images, corners, extents, size)
    for image, box, result in zip(images, torch.cat([corners, extents]).T.tolist(), results, strict=True):
        expected = tv.resized_crop(image.float(), *box, list(size), antialias=True)
        assert (result - expected).abs().max() < 0.51


@pytest.mark.parametrize("min_area", [0.08, 0.2, 1.0])
def test_boxes_are_distributed_as_torchvisions(min_area):
    torch.manual_seed(0)
    image = torch.empty(3, 64, 64)
    theirs = torch.tensor([RandomResizedCrop.get_params(image, (min_area, 1), (3 / 4, 4 / 3)) for _ in range(3000)]).T
    corners, extents = random_boxes(30_000, 64, min_area)
    assert corners.min() == 0
    assert (corners + extents).max() == 64

    def statistics(top, left, height, width):
        return top, left, height, width, height * width, height / width, top + height, top - left

    for ours, expected in zip(statistics(*corners, *extents), statistics(*theirs), strict=True):
        cuts = expected.unique()
        gap = (ours[:, None] <= cuts).float().mean(0) - (expected[:, None] <= cuts).float().mean(0)
        assert gap.abs().max() < 0.04  # Kolmogorov-Smirnov, at about p = 0.0003


def test_boxes_in_a_tall_image_are_about_as_tall():
    torch.manual_seed(0)
    corners, extents = random_boxes(3000, (200, 50), 0.2)
    assert (corners + extents).amax(1).tolist() == [200, 50]
    assert ((extents[0] / extents[1] / 4).log().abs() < 0.32).all()  # log(4 / 3), and rounding


def test_cutout_is_one_black_square_on_half_of_the_images():
    torch.manual_seed(0)
    results = random_cutout(torch.full((1000, 3, 6, 6), 200, dtype=torch.uint8), 4)
    assert results.unique().tolist() == [0, 200]
    holes = results[(results == 0).flatten(1).any(1)] == 0
    assert 440 < len(holes) < 560
    squares = torch.zeros(9, 3, 6, 6, dtype=torch.bool)
    for place, square in enumerate(squares):
        square[:, place // 3 : place // 3 + 4, place % 3 : place % 3 + 4] = True
    assert torch.equal(holes.unique(dim=0), squares.unique(dim=0))
