"""Getting what was drawn on the host to the pixels, without waiting for the device."""

from collections.abc import Callable

import torch
from torch import Tensor


def send(values: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of a host tensor to `device`."""
    if device.type == "cuda":
        values = values.pin_memory()  # a copy from pageable memory may wait for the stream
    return values.to(device, non_blocking=True)


def apply_to_(images: Tensor, chosen: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    """Change, in place, the images that the host-side mask `chosen` marks."""
    rows = chosen.nonzero().flatten()
    if len(rows):
        rows = send(rows, images.device)
        pixels = images.permute(0, 2, 3, 1)  # channels-last images are then copied as whole blocks
        changed = change(pixels.index_select(0, rows).permute(0, 3, 1, 2))
        pixels.index_copy_(0, rows, changed.permute(0, 2, 3, 1))
