"""The optimiser and its schedule."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from sfda_lightning.models import Classifier

OptimizerChoice = Literal["sgd", "adam"] | Callable[[Iterable], Optimizer]
NAMED: dict[Any, Callable[..., Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=1e-2, momentum=0.9, nesterov=True, weight_decay=1e-3, fused=True),
    "adam": partial(torch.optim.Adam, lr=1e-2),
}


def decay(progress: float, power: float = 0.75, rate: float = 10.0) -> float:
    """(1 + rate × progress)^−power, where progress goes from 0 to 1 over the run."""
    return (1 + rate * progress) ** -power


def build_optimizer(
    model: Classifier, choice: OptimizerChoice, lr: float | None, weight_decay: float | None, backbone_factor: float
) -> Optimizer:
    """Two groups, the backbone first, at `backbone_factor` times the rate of the rest. None keeps the choice's own."""
    backbone = [parameter for parameter in model.encoder.parameters() if parameter.requires_grad]
    rest = [p for part in (model.bottleneck, model.head) for p in part.parameters() if p.requires_grad]
    given = {name: value for name, value in {"lr": lr, "weight_decay": weight_decay}.items() if value is not None}
    factory = NAMED[choice] if isinstance(choice, str) else choice
    optimizer = factory([{"params": backbone, **given}, {"params": rest, **given}])
    optimizer.param_groups[0]["lr"] *= backbone_factor
    return optimizer
