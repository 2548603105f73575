"""Crops, flips and cutouts of uint8 batches. Each image gets its own draw, and results are channels-last."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from sfda_lightning.models.preprocessing import Size, shape_of
from sfda_lightning.views.transfer import apply_drawn, send

MAX_RATIO = 4 / 3
ATTEMPTS = 10


def random_crop(images: Tensor, size: Size) -> Tensor:
    """A window of each image, in new memory."""
    (count, channels, full_height, full_width), (height, width) = images.shape, shape_of(size)
    top, left = _random_corners(count, full_height - height, full_width - width)
    rows = torch.arange(count)[:, None] * full_height + top + torch.arange(height)
    starts = send((rows * full_width + left).flatten(), images.device)
    # Every run of `width` pixels, as a view: each row of a crop is then one block copy.
    runs = images.permute(0, 2, 3, 1).flatten().unfold(0, width * channels, channels)
    return runs.index_select(0, starts).view(count, height, width, channels).permute(0, 3, 1, 2)


def _random_corners(count: int, max_top: int, max_left: int) -> tuple[Tensor, Tensor]:
    return torch.randint(max_top + 1, (count, 1)), torch.randint(max_left + 1, (count, 1))


def random_flip(images: Tensor) -> Tensor:
    """Mirror each image with probability one half."""
    return apply_drawn([lambda kept: kept, lambda mirrored: mirrored.flip(3)], torch.randint(2, (len(images),)), images)


def random_boxes(count: int, size: Size, min_area: float) -> tuple[Tensor, Tensor]:
    """Corners (top, left) and extents (height, width), each 2 x count, distributed as RandomResizedCrop's.

    Their shapes vary about the image's own, so that a tall image is distorted no more than a square one.
    """
    height, width = shape_of(size)
    sides = torch.tensor([height, width]).view(2, 1, 1)
    area = torch.empty(count, ATTEMPTS).uniform_(min_area, 1) * sides**2
    ratio = torch.empty(count, ATTEMPTS).uniform_(-math.log(MAX_RATIO), math.log(MAX_RATIO)).exp()
    attempts = torch.stack([area[0] / ratio, area[1] * ratio]).sqrt().round().long()
    attempts = torch.cat([attempts, sides.expand(2, count, 1)], dim=2)  # failing all, the whole image
    fits = ((attempts > 0) & (attempts <= sides)).all(0)
    extents = attempts[:, torch.arange(count), fits.byte().argmax(1)]
    corners = (torch.rand(2, count, dtype=torch.float64) * (sides[:, 0] - extents + 1)).long()
    return corners, extents


def resized_crop(images: Tensor, corners: Tensor, extents: Tensor, size: Size) -> Tensor:
    """Each image's own box, resized with an antialiased bilinear filter."""
    (count, channels, full_height, full_width), (height, width) = images.shape, shape_of(size)
    lines = images.permute(0, 2, 3, 1).reshape(count, full_height, full_width * channels).float()
    lines = _resample(lines, corners[0], extents[0], height)
    lines = lines.transpose(1, 2).reshape(count, full_width, channels * height)  # the columns' turn
    lines = _resample(lines, corners[1], extents[1], width)
    pixels = lines.round_().to(torch.uint8).view(count, width * channels, height).transpose(1, 2).contiguous()
    return pixels.view(count, height, width, channels).permute(0, 3, 1, 2)


def _resample(lines: Tensor, start: Tensor, extent: Tensor, size: int) -> Tensor:
    """Turn lines start..start + extent of each image into `size` lines, each a weighted sum of its neighbours."""
    count, side, length = lines.shape
    extent = extent.view(count, 1, 1)
    step = extent / size
    radius = step.clamp(min=1)
    centres = (torch.arange(size)[:, None] + 0.5) * step - 0.5
    taps = (centres - radius).floor().long() + 1 + torch.arange(math.ceil(2 * side / size))
    weights = (1 - (taps - centres).abs() / radius).clamp(min=0) * ((taps >= 0) & (taps < extent))
    weights /= weights.sum(2, keepdim=True)
    taps = taps.clamp(min=0).minimum(extent - 1) + (torch.arange(count) * side + start).view(count, 1, 1)
    summed = embedding_bag(
        send(taps.flatten(0, 1), lines.device),
        lines.flatten(0, 1),
        per_sample_weights=send(weights.flatten(0, 1).float(), lines.device),
        mode="sum",
    )
    return summed.view(count, size, length)


def random_cutout(images: Tensor, side: int) -> Tensor:
    """Black out a side x side square of each image, with probability one half."""
    count, channels, height, width = images.shape
    top, left = _random_corners(count, height - side, width - side)
    offsets = torch.cat([torch.arange(height) - top, torch.arange(width) - left], dim=1)
    kept = (offsets < 0) | (offsets >= side) | (torch.rand(count, 1) < 0.5)
    rows, columns = send(kept.byte(), images.device).split([height, width], dim=1)
    columns = columns[:, None, :, None].repeat(1, 1, 1, channels)
    return images * (rows[:, :, None, None] | columns).permute(0, 3, 1, 2)
