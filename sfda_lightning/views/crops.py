"""Crops, flips and cutouts of uint8 batches. Each image gets its own draw, and results are channels-last."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from sfda_lightning.views.transfer import apply_drawn, send

MAX_RATIO = 4 / 3
ATTEMPTS = 10


def random_crop(images: Tensor, size: int) -> Tensor:
    """A size x size window of each image, in new memory."""
    count, channels, side, _ = images.shape
    top, left = torch.randint(side - size + 1, (2, count, 1))
    rows = torch.arange(count)[:, None] * side + top + torch.arange(size)
    starts = send((rows * side + left).flatten(), images.device)
    # Every run of `size` pixels, as a view: each row of a crop is then one block copy.
    runs = images.permute(0, 2, 3, 1).flatten().unfold(0, size * channels, channels)
    return runs.index_select(0, starts).view(count, size, size, channels).permute(0, 3, 1, 2)


def random_flip(images: Tensor) -> Tensor:
    """Mirror each image with probability one half."""
    return apply_drawn([lambda kept: kept, lambda mirrored: mirrored.flip(3)], torch.randint(2, (len(images),)), images)


def random_boxes(count: int, side: int, min_area: float) -> tuple[Tensor, Tensor]:
    """Corners (top, left) and extents (height, width), each 2 x count, distributed as RandomResizedCrop's."""
    area = torch.empty(count, ATTEMPTS).uniform_(min_area, 1) * side**2
    ratio = torch.empty(count, ATTEMPTS).uniform_(-math.log(MAX_RATIO), math.log(MAX_RATIO)).exp()
    attempts = torch.stack([area / ratio, area * ratio]).sqrt().round().long()
    attempts = torch.cat([attempts, torch.full((2, count, 1), side)], dim=2)  # failing all, the whole image
    fits = ((attempts > 0) & (attempts <= side)).all(0)
    extents = attempts[:, torch.arange(count), fits.byte().argmax(1)]
    corners = (torch.rand(2, count, dtype=torch.float64) * (side - extents + 1)).long()
    return corners, extents


def resized_crop(images: Tensor, corners: Tensor, extents: Tensor, size: int) -> Tensor:
    """Each image's own box, resized to size x size with an antialiased bilinear filter."""
    count, channels, side, _ = images.shape
    lines = images.permute(0, 2, 3, 1).reshape(count, side, side * channels).float()
    lines = _resample(lines, corners[0], extents[0], size)
    lines = lines.transpose(1, 2).reshape(count, side, channels * size)  # the columns' turn
    lines = _resample(lines, corners[1], extents[1], size)
    pixels = lines.round_().to(torch.uint8).view(count, size * channels, size).transpose(1, 2).contiguous()
    return pixels.view(count, size, size, channels).permute(0, 3, 1, 2)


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
    count, channels, size, _ = images.shape
    offsets = torch.arange(size) - torch.randint(size - side + 1, (2, count, 1))
    kept = (offsets < 0) | (offsets >= side) | (torch.rand(count, 1) < 0.5)
    rows, columns = send(kept.byte(), images.device)
    columns = columns[:, None, :, None].repeat(1, 1, 1, channels)
    return images * (rows[:, :, None, None] | columns).permute(0, 3, 1, 2)
