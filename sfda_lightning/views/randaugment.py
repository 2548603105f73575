"""torchvision's RandAugment, with the operations and their signs drawn for each image of a uint8 batch."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as tv

from sfda_lightning.views.transfer import apply_drawn, send

MAX_MAGNITUDE = 30

# An operation takes `images` and a `level`: the magnitude over MAX_MAGNITUDE, negated half of the time if it is signed.
Operation = Callable[..., Tensor]


def moves_pixels(warp: Operation) -> Operation:
    """Run a nearest-neighbour warp once, on the pixels' own numbers, and from then on only look pixels up."""

    @lru_cache(maxsize=16)
    def lookup(height: int, width: int, level: float, device: torch.device) -> tuple[Tensor, Tensor]:
        numbers = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
        sources = warp(numbers, level).long().view(-1, 1)
        positions, inside = (sources - 1).clamp(min=0) * 3 + torch.arange(3), (sources > 0).expand(-1, 3)
        return send(positions.flatten(), device), send(inside.flatten(), device)

    def operation(images: Tensor, level: float) -> Tensor:
        count, channels, height, width = images.shape
        sources, inside = lookup(height, width, level, images.device)
        moved = images.permute(0, 2, 3, 1).flatten(1).gather(1, sources.expand(count, -1)).mul_(inside)
        return moved.view(count, height, width, channels).permute(0, 3, 1, 2)

    return operation


def shear(images: Tensor, x: float, y: float) -> Tensor:
    angles = [math.degrees(math.atan(0.3 * level)) for level in (x, y)]
    return tv.affine(images, angle=0, translate=[0, 0], scale=1, shear=angles, center=[0, 0])


def translate(images: Tensor, x: float, y: float) -> Tensor:
    pixels = [int(150 / 331 * side * level) for level, side in ((x, images.shape[-1]), (y, images.shape[-2]))]
    return tv.affine(images, angle=0, translate=pixels, scale=1, shear=[0, 0])


def sharpness(images: Tensor, level: float) -> Tensor:
    # torchvision's builds its kernel on the device, which waits for it.
    values = images.float()
    rows = values[:, :, :-2] + values[:, :, 1:-1] + values[:, :, 2:]
    inner = values[:, :, 1:-1, 1:-1]
    blurred = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).add_(inner, alpha=4).div_(13).round_()
    inner.lerp_(blurred, -0.9 * level)
    return values.clamp_(0, 255).to(torch.uint8)


def autocontrast(images: Tensor) -> Tensor:
    # torchvision's indexes with a mask on the device, and is slow in channels-last.
    values = images.to(torch.float32, memory_format=torch.contiguous_format)
    low, high = values.amin((2, 3), keepdim=True), values.amax((2, 3), keepdim=True)
    varies = high > low
    return values.sub_(low * varies).mul_(255).div_(torch.where(varies, high - low, 255)).to(torch.uint8)


SIGNED: dict[str, Operation] = {
    "ShearX": moves_pixels(lambda images, level: shear(images, level, 0)),
    "ShearY": moves_pixels(lambda images, level: shear(images, 0, level)),
    "TranslateX": moves_pixels(lambda images, level: translate(images, level, 0)),
    "TranslateY": moves_pixels(lambda images, level: translate(images, 0, level)),
    "Rotate": moves_pixels(lambda images, level: tv.rotate(images, 30 * level)),
    "Brightness": lambda images, level: tv.adjust_brightness(images, 1 + 0.9 * level),
    "Color": lambda images, level: tv.adjust_saturation(images, 1 + 0.9 * level),
    "Contrast": lambda images, level: tv.adjust_contrast(images, 1 + 0.9 * level),
    "Sharpness": sharpness,
}
UNSIGNED: dict[str, Operation] = {
    "Identity": lambda images, level: images,
    "Posterize": lambda images, level: tv.posterize(images, 8 - round(4 * level)),
    "Solarize": lambda images, level: tv.solarize(images, 255 * (1 - level)),
    "AutoContrast": lambda images, level: autocontrast(images),
    "Equalize": lambda images, level: tv.equalize(images),
}
OPERATIONS = SIGNED | UNSIGNED


def rand_augment(images: Tensor, operations: int, magnitude: int) -> Tensor:
    """Apply `operations` random operations to each image."""
    level = magnitude / MAX_MAGNITUDE
    changes = [partial(operation, level=level) for operation in OPERATIONS.values()]
    changes += [partial(operation, level=-level) for operation in SIGNED.values()]
    for _ in range(operations):
        drawn = torch.randint(len(OPERATIONS), (len(images),))
        negated = (torch.rand(len(images)) < 0.5) & (drawn < len(SIGNED))
        images = apply_drawn(changes, drawn + negated * len(OPERATIONS), images)
    return images
