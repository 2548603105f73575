"""How a classifier's layers are put together, as data from which they can be built again."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sfda_lightning.models import adapters, headless, layers, libraries

CUSTOM = "custom"
MERGED = "merged_adapters"  # a custom network's only option


@dataclass(frozen=True)
class Architecture:
    """A network that is either followed by our bottleneck and head, or split at its own last layer."""

    library: str  # "timm", "torchvision", "transformers", or "custom" for the user's own class
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False
    bottleneck: int | None = None  # its width
    wide_neck: bool = False
    head: str | None = None  # a wrapped network's name for its last linear layer

    def build(self, classes: int, module: nn.Module | None = None) -> tuple[nn.Module, nn.Module, nn.Module]:
        """An encoder, bottleneck and head whose weights are still to be filled."""
        if self.head is None:
            backbone = libraries.timm_network(self.name, self.options)
            return backbone, *self.top(backbone, classes)
        if module is not None:
            network = headless.private_copy(module)
            if self.library != CUSTOM or self.options.get(MERGED):  # older files hold their adapters unmerged
                network = adapters.merged(network)
        elif self.library == CUSTOM:
            raise ValueError(
                f"This model wraps a {self.name} that no library can build from a description. "
                "Build one as you did before, with any weights, and pass it: Classifier.load(path, module=network)."
            )
        else:
            network = libraries.create(self.library, self.name, self.options)
        encoder, head = headless.split(network, self.head)
        if module is None and head.out_features != classes:  # the user replaced it
            head = nn.Linear(head.in_features, classes)
        return encoder, nn.Identity(), head

    def top(self, backbone: Any, classes: int) -> tuple[nn.Module, nn.Module]:
        """A new bottleneck and head for a timm backbone."""
        if type(self.bottleneck) is not int or self.bottleneck < 1:
            raise ValueError(f"bottleneck is a width: a positive integer, not {self.bottleneck!r}.")
        bottleneck = layers.bottleneck(backbone.head_hidden_size, self.bottleneck, self.wide_neck)
        return bottleneck, layers.WeightNormLinear(self.bottleneck, classes)

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def arrange(self, encoder: nn.Module) -> None:
        """Lay out the convolutions' weights as their inputs will be."""
        for convolution in layers.convolutions(encoder):
            convolution.to(memory_format=self.memory_format)
