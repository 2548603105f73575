from collections import Counter

import pytest
import torch
from torchvision.transforms import InterpolationMode, RandAugment
from torchvision.transforms.autoaugment import _apply_op

from sfda_lightning.views.randaugment import OPERATIONS, rand_augment


def varied_images(side, width=None):
    """Noise, a dark image, a pale one, one with a flat channel, and a flat one."""
    torch.manual_seed(0)
    images = torch.randint(256, (5, 3, side, width or side), dtype=torch.uint8)
    images[1] //= 4
    images[2] = images[2] // 3 + 150
    images[3, 1] = 70
    images[4] = 200
    return images.contiguous(memory_format=torch.channels_last)


def torchvision_outcomes(image, magnitude):
    """What torchvision's RandAugment can make of one image in one operation, by name and sign."""
    outcomes = {}
    for name, (values, signed) in RandAugment()._augmentation_space(31, image.shape[1:]).items():
        value = float(values[magnitude]) if values.ndim else 0.0
        for sign in (1, -1) if signed else (1,):
            outcomes[name, sign] = _apply_op(image, name, sign * value, InterpolationMode.NEAREST, None)
    return outcomes


@pytest.mark.parametrize("shape", [(2, 2), (8, 8), (33, 33), (112, 112), (40, 17)])
@pytest.mark.parametrize("magnitude", [0, 5, 9, 20, 30])  # 4 shears a row by exactly half a pixel: a tie
def test_each_operation_matches_torchvision(shape, magnitude):
    images = varied_images(*shape)
    outcomes = [torchvision_outcomes(image, magnitude) for image in images]
    assert set(OPERATIONS) == {name for name, _ in outcomes[0]}
    for name, sign in outcomes[0]:
        expected = torch.stack([outcome[name, sign] for outcome in outcomes])
        result = OPERATIONS[name](images.clone(), sign * magnitude / 30)
        assert (result.int() - expected.int()).abs().max() <= 1, (name, sign)


def test_each_image_draws_its_own_operation_and_sign():
    image = varied_images(16)[2]
    outcomes = torchvision_outcomes(image, 9)
    results = rand_augment(image.expand(4200, -1, -1, -1), 1, 9)
    distances = torch.cdist(results.flatten(1).float(), torch.stack(list(outcomes.values())).flatten(1).float())
    counts = Counter(list(outcomes)[nearest] for nearest in distances.argmin(1))
    for name, sign in outcomes:
        expected = 150 if (name, -1) in outcomes else 300
        assert abs(counts[name, sign] - expected) < 4 * expected**0.5, (name, sign)


def test_images_keep_their_places():
    images = varied_images(8)[:4].repeat(15, 1, 1, 1)
    for image, result in zip(images, rand_augment(images, 1, 9), strict=True):
        assert any((result.int() - other).abs().max() <= 1 for other in torchvision_outcomes(image, 9).values())


def test_operations_are_chained_and_drawn_afresh():
    images = varied_images(8).repeat(8, 1, 1, 1)
    torch.manual_seed(1)
    expected = rand_augment(rand_augment(images, 1, 9), 1, 9)
    torch.manual_seed(1)
    assert torch.equal(rand_augment(images, 2, 9), expected)
