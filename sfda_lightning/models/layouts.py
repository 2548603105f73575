"""The memory layout of convolutions and their input. Channels-last is faster, but not safe everywhere."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sfda_lightning.models.headless import computed_tensors
from sfda_lightning.models.layers import convolutions


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def arrange(encoder: nn.Module, channels_last: bool) -> None:
    """Lay out the convolutions' weights as their inputs will be. Either one alone would decide their outputs'."""
    for convolution in convolutions(encoder):
        convolution.to(memory_format=memory_format(channels_last))


def allows_channels_last(device: torch.device, pads_average_pools: Callable[[], bool]) -> bool:
    """Whether gradients are right in channels-last, in every torch that we support.

    On CUDA they were silently wrong for a padded average pool, as in Inception. On MPS, BatchNorm's and the average
    pools' were wrong or crashed.
    """
    return not pads_average_pools() if device.type == "cuda" else device.type in ("cpu", "meta")


class _PoolWatcher(TorchFunctionMode):
    padded = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.avg_pool2d:
            self.padded |= bool(torch.tensor(args[3] if len(args) > 3 else kwargs.get("padding", 0)).any())
        return function(*args, **kwargs)


@torch.no_grad()
def pads_average_pools(encoder: nn.Module, images: Tensor) -> bool:
    """Only a run can tell, since networks call the function as often as the layer."""
    with _PoolWatcher() as watcher:
        copy.deepcopy(encoder, computed_tensors(encoder)).eval().forward(images)
    return watcher.padded
