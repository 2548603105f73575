"""How a classifier's layers are put together, as data from which they can be built again."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from sfda_lightning.models import adapters, headless, heads, layers, libraries
from sfda_lightning.models.endings import ENDINGS, Key

CUSTOM = "custom"
MERGED = "merged_adapters"  # a custom network's only option


@dataclass(frozen=True)
class Architecture:
    """A network that is either followed by our bottleneck and head, or split at its own last layers."""

    library: str  # "timm", "torchvision", "transformers", or "custom" for the user's own class
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False
    bottleneck: int | None = None  # its width
    wide_neck: bool = False
    head: str | list[str] | None = None  # a wrapped network's name for its last layer, or a list if it has an `ending`
    # Version 1 of the model file has none of the following.
    ending: str | None = None  # what follows the last layers, unless the network returns one linear layer's output
    scales: list[float] | None = None  # their factors in the logits, or None if the logits are no such sum
    grey: bool = False  # whether the network takes one channel
    outputs: int | None = None  # those of the last layers, if they are not one for each class
    output_key: Key = None
    kept: heads.Groups | None = None
    batch_norm: bool = True  # in our bottleneck
    weight_norm: bool = True  # in our head

    def __post_init__(self) -> None:
        if self.ending not in (None, *ENDINGS):
            raise ValueError(f"The model names the unknown ending {self.ending!r}. Upgrade sfda_lightning.")

    @property
    def last_layers(self) -> list[str]:
        return [self.head] if isinstance(self.head, str) else self.head or []

    @property
    def is_linear(self) -> bool:
        """Whether the last layers' weights say all about the logits."""
        return self.ending is None or self.scales is not None

    @property
    def bias_factors(self) -> list[float]:
        """What to add to each last layer's bias to raise a logit by 1."""
        scales = self.scales or [1.0] * len(self.last_layers)
        return [scale / sum(each**2 for each in scales) for scale in scales]

    def groups(self, classes: int) -> heads.Groups:
        """For each class, the logits that it stands for."""
        return self.kept or [[index] for index in range(classes)]

    def build(self, classes: int, module: nn.Module | None = None) -> tuple[nn.Module, nn.Module, nn.Module]:
        """An encoder, bottleneck and head whose weights are still to be filled."""
        outputs = self.outputs or classes
        if self.head is None:
            encoder = libraries.timm_network(self.name, self.options)
            bottleneck, head = self.top(encoder, outputs)
        else:
            bottleneck, (encoder, head) = nn.Identity(), self.split(self._network(outputs, module))
        return encoder, bottleneck, heads.Kept(head, self.kept) if self.kept else head

    def _network(self, outputs: int, module: nn.Module | None) -> nn.Module:
        if module is not None:
            network = headless.private_copy(module)
            had_no_adapters = self.library == CUSTOM and not self.options.get(MERGED)
            return network if had_no_adapters else adapters.merged(network)  # older files hold them unmerged
        if self.library == CUSTOM:
            raise ValueError(
                f"This model wraps a {self.name} that no library can build from a description. "
                "Build one as you did before, with any weights, and pass it: Classifier.load(path, module=network)."
            )
        network = libraries.create(self.library, self.name, self.options)
        for name in self.last_layers:
            layer = headless.last_layer(network, name)
            if isinstance(layer, nn.Linear) and layer.out_features != outputs:  # the user replaced it
                headless.substitute(network, name, nn.Linear(layer.in_features, outputs))
        return network

    def split(self, network: nn.Module) -> tuple[headless.Headless, Any]:
        """The encoder and the head. `network` is used up."""
        last = [headless.last_layer(network, name) for name in self.last_layers]
        encoder = headless.Headless(network, self.last_layers, self.ending, self.is_linear, self.grey, self.output_key)
        if not self.is_linear:
            return encoder, heads.PassedOn(last)
        head = last[0] if self.scales is None else heads.Joined(last, self.scales)
        if set(head.parameters()) & set(encoder.parameters()):
            raise ValueError(
                f"The last layer, {self.head!r}, shares weights with an earlier one, so it cannot stay fixed while the "
                "others adapt. Give it a copy of its own."
            )
        return encoder, head

    def top(self, backbone: Any, classes: int) -> tuple[nn.Module, nn.Module]:
        """A new bottleneck and head for a timm backbone."""
        if type(self.bottleneck) is not int or self.bottleneck < 1:
            raise ValueError(f"bottleneck is a width: a positive integer, not {self.bottleneck!r}.")
        bottleneck = layers.bottleneck(backbone.head_hidden_size, self.bottleneck, self.wide_neck, self.batch_norm)
        return bottleneck, (layers.WeightNormLinear if self.weight_norm else nn.Linear)(self.bottleneck, classes)
