"""How a classifier's layers are put together, as data from which they can be built again."""

import re
from dataclasses import dataclass, field
from typing import Any

import timm
from torch import nn

from sfda_lightning.models import layers

# A description may come from a stranger, and timm's other arguments can read files or reach a hub.
TIMM_OPTIONS = {"img_size", "num_classes", "global_pool", "drop_rate", "drop_path_rate"}


@dataclass(frozen=True)
class Architecture:
    """A library's network, followed by our bottleneck and head or split at its own last layer."""

    library: str  # "timm", "torchvision", "transformers", or "custom" for the user's own class
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False
    bottleneck: int | None = None  # its width
    wide_neck: bool = False
    head: str | None = None  # a wrapped network's name for its last linear layer


def check_timm_name(name: str) -> None:
    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        raise ValueError(
            f"timm {timm.__version__} has no model named {name!r}. timm.list_models(pretrained=True) lists the names."
        )


def timm_network(name: str, options: dict[str, Any], pretrained: bool = False) -> Any:
    check_timm_name(name)
    if unknown := options.keys() - TIMM_OPTIONS:
        raise ValueError(f"Unsupported timm options {sorted(unknown)}. The supported ones are {sorted(TIMM_OPTIONS)}.")
    return timm.create_model(name, pretrained=pretrained, **options)


def top(backbone: Any, width: int, classes: int, wide_neck: bool) -> tuple[nn.Module, nn.Module]:
    """A new bottleneck and head for a timm backbone."""
    return layers.bottleneck(backbone.head_hidden_size, width, wide_neck), layers.WeightNormLinear(width, classes)


def build(architecture: Architecture, classes: int, module: nn.Module | None) -> tuple[nn.Module, nn.Module, nn.Module]:
    """An untrained encoder, bottleneck and head."""
    assert architecture.bottleneck
    backbone = timm_network(architecture.name, architecture.options)
    return backbone, *top(backbone, architecture.bottleneck, classes, architecture.wide_neck)
