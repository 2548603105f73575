"""Taking a network from elsewhere apart at its last layers."""

import copy
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import GoogLeNet, Inception3

from sfda_lightning.internals import compiled_inside, tree_leaves
from sfda_lightning.models.endings import ENDINGS, Key, main_output
from sfda_lightning.models.heads import widths
from sfda_lightning.models.layers import WeightNormLinear
from sfda_lightning.models.tracing import can_be_last

AUXILIARY_HEADS = {GoogLeNet: ("aux1", "aux2"), Inception3: ("AuxLogits",)}
LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in Pillow's grey
_tapped = threading.local()  # so that threads can share a model


class Tap(nn.Module):
    """Takes a last layer's place and its input. Unless the layer `runs`, what follows in the network gets zeros."""

    def __init__(self, key: str, layer: nn.Module, runs: bool) -> None:
        super().__init__()
        self.key, self.outputs, self.axis = key, widths(layer)[0], 1 if isinstance(layer, nn.Conv2d) else -1
        self.layer = layer if runs else None

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs.movedim(self.axis, -1)
        setattr(_tapped, self.key, features)
        if self.layer is not None:
            return self.layer(inputs)
        return features.new_zeros(*features.shape[:-1], self.outputs).movedim(-1, self.axis).contiguous()


class Headless(nn.Module):
    """A network that takes normalised RGB images, and returns what its last layers see, averaged over positions.

    Args:
        network: It is used up.
        last_layers: Their names.
        ending: None if the network returns the output of one linear layer, which then gives way to an identity.
        linear: Whether the logits follow from the features. If not, they are appended to them.
        grey: Whether the network takes one channel.
        key: Where its logits are, among what it returns.
    """

    def __init__(
        self, network: nn.Module, last_layers: Sequence[str], ending: str | None, linear: bool, grey: bool, key: Key
    ) -> None:
        super().__init__()
        self.network, self.key = network, key
        self.last_layers, self.ending, self.linear, self.grey = list(last_layers), ending, linear, grey
        for name in last_layers:
            stand_in = nn.Identity() if ending is None else Tap(name, network.get_submodule(name), runs=not linear)
            substitute(network, name, stand_in)
        # These would run in train mode for nothing, and Inception's fails on small images.
        self.auxiliary = nn.ModuleDict()
        for name in AUXILIARY_HEADS.get(type(network), ()):
            if getattr(network, name) is not None:
                self.auxiliary[name] = getattr(network, name)
                setattr(network, name, None)

    def forward(self, images: Tensor) -> Tensor:
        count = images.shape[0]
        output = self.network(grey(images) if self.grey else images)
        if self.ending is None:
            return main_output(output, self.key).reshape(count, -1)
        parts = []
        for name in self.last_layers:
            if (features := getattr(_tapped, name, None)) is None:
                raise ValueError(f"The network's head {name!r} did not run. Make it run in train mode as in eval mode.")
            setattr(_tapped, name, None)
            parts.append(features.reshape(count, -1, features.shape[-1]).mean(1))
        if not self.linear:
            parts.append(ENDINGS[self.ending].undo(main_output(output, self.key).reshape(count, -1).float()))
        return torch.cat(parts, 1)

    def joined(self, layers: Sequence[nn.Module]) -> nn.Module:
        """A copy of the whole network, with copies of these last layers."""
        encoder, layers = copy.deepcopy((self, layers), computed_tensors(nn.ModuleList([self, *layers])))
        for name, layer in zip(self.last_layers, layers, strict=True):
            if not isinstance(layer.bias, nn.Parameter):
                del layer.bias
                layer.register_parameter("bias", None)
            substitute(encoder.network, name, layer)
        for name, auxiliary in encoder.auxiliary.items():
            setattr(encoder.network, name, auxiliary)
        return private_copy(encoder.network)


def grey(images: Tensor) -> Tensor:
    """One channel. It is written around green, so that a grey image keeps its exact values."""
    red, green, blue = images.split(1, dim=1)
    return green + LUMA[0] * (red - green) + LUMA[2] * (blue - green)


def substitute(network: nn.Module, name: str, new: nn.Module) -> None:
    """Replace a layer under each of its names."""
    old = network.get_submodule(name)
    for alias in [alias for alias, layer in network.named_modules(remove_duplicate=False) if layer is old]:
        network.set_submodule(alias, new)


def last_layer(network: nn.Module, name: str) -> Any:
    """The layer, made fit to serve in a head: it can be copied, and has a bias."""
    layer: Any = dict(network.named_modules()).get(name)
    if not can_be_last(layer):
        raise ValueError(
            f"{type(network).__name__} has no linear layer named {name!r}. "
            "Pass a module that is built like the one that was wrapped."
        )
    if isinstance(layer, nn.Linear) and hasattr(layer, "weight_g"):  # ours has the same keys, and can be copied
        old: Any = layer
        layer = WeightNormLinear(old.in_features, old.out_features)
        layer.weight_g, layer.weight_v, layer.bias = old.weight_g, old.weight_v, old.bias
        substitute(network, name, layer)
    if getattr(layer, "bias", None) is None:  # methods need a bias; as a buffer, it stays out of the exported weights
        with suppress(AttributeError):
            del layer.bias
        layer.register_buffer("bias", torch.zeros(widths(layer)[0]), persistent=False)
    return layer


def private_copy(module: nn.Module) -> nn.Module:
    """A trainable fp32 copy on the CPU and in eval mode, out of any compiled or parallel shell."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"Expected an nn.Module that is not TorchScript, but got {type(module).__name__}. "
            "Build the network, load its weights into it, and pass that."
        )
    if isinstance(module, nn.DataParallel | DistributedDataParallel):
        return private_copy(module.module)
    if (compiled := compiled_inside(module)) is not None:
        return private_copy(compiled)
    network = copy.deepcopy(module, computed_tensors(module)).cpu().float()
    for weight in network.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        weight.grad = None
        weight.requires_grad_(weight.is_floating_point())
    network.train()  # which makes LeViT and its kin forget what they computed from their weights
    network.eval()
    return network


def computed_tensors(module: nn.Module) -> dict[int, Any]:
    """A memo for deepcopy, which refuses tensors that a layer computed and kept: a cache, or `weight_norm`'s weight."""
    kept = [value for layer in module.modules() for value in tree_leaves(vars(layer))]
    return {id(value): value.detach().clone() for value in kept if isinstance(value, Tensor) and value.grad_fn}
