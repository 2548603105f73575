"""The optimiser and its schedule."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import torch
from lightning import Trainer
from torch import nn
from torch.optim import Optimizer

from sfda_lightning.methods.relative import OneKernelAdam

OptimizerChoice = Literal["sgd", "adam", "relative"] | Callable[[Iterable], Optimizer]
NAMED: dict[Any, Callable[..., Optimizer]] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "adam": torch.optim.Adam,
    "relative": OneKernelAdam,
}
DEFAULTS = {
    "sgd": {"lr": 1e-2, "weight_decay": 1e-3},
    "adam": {"lr": 1e-2, "weight_decay": 0.0},
    "relative": {"lr": 3e-2, "weight_decay": 0.0},
}
SMALLEST_SCALE = 1e-2  # so that a tensor of zeros still moves


def decay(progress: float, power: float = 0.75, rate: float = 10.0) -> float:
    """(1 + rate × progress)^−power, where progress goes from 0 to 1 over the run."""
    return (1 + rate * progress) ** -power


def build_optimizer(
    module: nn.Module,
    backbone: nn.Module,
    choice: OptimizerChoice,
    lr: float | None,
    weight_decay: float | None,
    backbone_factor: float,
    fused: bool = True,
) -> Optimizer:
    """Over all that `module` trains. The backbone comes first, at `backbone_factor` times the rate of the rest.

    None keeps the choice's own value.
    "relative" is Adam with each tensor's rate times its root mean square. Training recipes leave weights at scales
    that differ tenfold, and a rate that moves one model well then hardly moves another.
    """
    slow = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    taken = set(slow)
    rest = [parameter for parameter in module.parameters() if parameter.requires_grad and parameter not in taken]
    given = {name: value for name, value in {"lr": lr, "weight_decay": weight_decay}.items() if value is not None}
    factory = partial(NAMED[choice], **DEFAULTS[choice], fused=fused or None) if isinstance(choice, str) else choice
    groups = [(slow, backbone_factor), (rest, 1.0)]
    if choice == "relative":
        groups = [([weight], factor * _scale(weight)) for weights, factor in groups for weight in weights]
    optimizer = factory([{"params": weights, **given} for weights, _ in groups])
    for group, (_, factor) in zip(optimizer.param_groups, groups, strict=True):
        group["lr"] *= factor
    if isinstance(choice, str):
        _fit_state_to_weights(optimizer)
        optimizer.register_load_state_dict_pre_hook(_keep_own_kernel)
        optimizer.register_load_state_dict_post_hook(_fit_state_to_weights)
    return optimizer


def can_fuse(trainer: Trainer) -> bool:
    """A fused step also spares fp16's loss scaler its wait for the device. Lightning won't clip gradients for one."""
    scaled_on_a_mac = trainer.precision == "16-mixed" and trainer.strategy.root_device.type == "mps"
    return not (trainer.gradient_clip_val or scaled_on_a_mac)


def _keep_own_kernel(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Whether a step is fused depends on this Trainer, and not on the one that wrote the checkpoint."""
    return saved | {"param_groups": [it | {"fused": optimizer.defaults["fused"]} for it in saved["param_groups"]]}


def _fit_state_to_weights(optimizer: Optimizer) -> None:
    """A fused step takes its state to be laid out like the weight, and if it is skipped leaves new momentum unset."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            state = optimizer.state[weight]
            if "momentum" in group and state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(weight)
            for name, value in state.items():
                if value.dim() and value.stride() != weight.stride():
                    state[name] = torch.empty_like(weight).copy_(value)


def _scale(weight: torch.Tensor) -> float:
    return max(float(weight.detach().square().mean().sqrt()), SMALLEST_SCALE)
