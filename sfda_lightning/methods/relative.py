"""Adam with a rate for each tensor, at the cost of Adam with one rate."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from sfda_lightning import internals

adam_step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))  # without the hooks, which our own step runs
OWN = ("params", "lr", "initial_lr", "lr_divisor")  # what may differ between groups that step together


class OneKernelAdam(torch.optim.Adam):
    """Adam launches its operators for each group, so many small groups are slow on a GPU.

    A step is proportional to its rate. So all groups step as one at the highest rate, and each tensor then goes back by
    the share that its own rate is lower.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        shared = [{name: it for name, it in group.items() if name not in OWN} for group in groups]
        rates = {weight: group["lr"] for group in groups for weight in group["params"] if weight.grad is not None}
        if not any(rates.values()) or any(it != shared[0] for it in shared):
            adam_step(self)
            return loss
        weights, highest = list(rates), max(rates.values())
        with torch.no_grad():
            before = internals.copies(weights)
            self.param_groups = [shared[0] | {"params": weights, "lr": highest}]
            try:
                adam_step(self)
            finally:
                self.param_groups = groups
            internals.move_towards(weights, before, [1 - rate / highest for rate in rates.values()])
        return loss
