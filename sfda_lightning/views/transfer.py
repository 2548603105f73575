"""Getting what was drawn on the host to the pixels, without waiting for the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def send(values: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of a host tensor to `device`."""
    if device.type == "cuda":
        values = values.pin_memory()  # a copy from pageable memory may wait for the stream
    return values.to(device, non_blocking=device.type != "mps")  # there it can race with the host's next write


def apply_drawn(changes: Sequence[Callable[[Tensor], Tensor]], drawn: Tensor, images: Tensor) -> Tensor:
    """Give image i `changes[drawn[i]]`, calling each change once, on all the images that drew it on the host."""
    order = drawn.argsort(stable=True)
    order, back = send(torch.stack([order, order.argsort()]), images.device)
    counts = drawn.bincount(minlength=len(changes)).tolist()
    pixels = images.permute(0, 2, 3, 1).index_select(0, order)  # channels-last images move as whole blocks
    for change, group in zip(changes, pixels.permute(0, 3, 1, 2).split(counts), strict=True):
        if len(group):
            group.copy_(change(group))
    return pixels.index_select(0, back).permute(0, 3, 1, 2)
