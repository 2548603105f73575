"""What processes do together: gather, and agree on state.

These go by the Trainer, and not by whether a process group exists: one outlives the fit that made it.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from torch import Tensor

from sfda_lightning.internals import broadcast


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


def gather(share: Tensor, trainer: Trainer) -> Tensor:
    """Every process's equally shaped share, in rank order, with gradients."""
    return share if trainer.world_size == 1 else _Gather.apply(share)


def gather_objects(value: Any, trainer: Trainer) -> list[Any]:
    """Every process's value, in rank order."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(values, value)
    return values


def make_equal(tensors: Iterable[Tensor], trainer: Trainer) -> None:
    """Overwrite `tensors` with the first process's."""
    if trainer.world_size > 1 and (listed := list(tensors)):
        broadcast(listed)
