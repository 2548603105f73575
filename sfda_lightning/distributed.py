"""The two things that processes do together: gather a batch, and agree on state."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _alone() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor) -> Tensor:
        share = share.contiguous()
        shares = [torch.empty_like(share) for _ in range(dist.get_world_size())]
        dist.all_gather(shares, share)
        return torch.cat(shares)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every process computes the same loss, and DDP averages the shares' gradients where they should add up.
        processes = dist.get_world_size()
        return gradient.chunk(processes)[dist.get_rank()] * processes


def gather(share: Tensor) -> Tensor:
    """Every process's equally shaped share, in rank order, with gradients."""
    return share if _alone() else _Gather.apply(share)


def make_equal(tensors: Iterable[Tensor]) -> None:
    """Overwrite `tensors` with the first process's."""
    if not _alone():
        for tensor in tensors:
            dist.broadcast(tensor, src=0)
