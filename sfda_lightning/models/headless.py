"""Taking a network from elsewhere apart at its last linear layer, and putting it together again."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import GoogLeNet, Inception3

from sfda_lightning.internals import compiled_inside
from sfda_lightning.models.layers import WeightNormLinear

AUXILIARY_HEADS = {GoogLeNet: ("aux1", "aux2"), Inception3: ("AuxLogits",)}


class Headless(nn.Module):
    """A network whose head has given way to an identity, so that it returns features."""

    def __init__(self, network: nn.Module, head_names: list[str]) -> None:
        super().__init__()
        self.network = network
        self.head_names = head_names
        for name in head_names:
            network.set_submodule(name, nn.Identity())
        # These would run in train mode for nothing, and Inception's fails on small images.
        self.auxiliary = nn.ModuleDict()
        for name in AUXILIARY_HEADS.get(type(network), ()):
            if getattr(network, name) is not None:
                self.auxiliary[name] = getattr(network, name)
                setattr(network, name, None)

    def forward(self, images: Tensor) -> Tensor:
        return main_output(self.network(images))


def main_output(output: Any) -> Tensor:
    """The logits among what a classifier returns."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError("The module must return logits: alone, first in a tuple, or under the key 'logits'.")
    return output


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
    # deepcopy refuses computed tensors, such as the weight that the old `weight_norm` leaves on a layer.
    attributes = [value for layer in module.modules() for value in vars(layer).values()]
    computed = {
        id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and value.grad_fn
    }
    network = copy.deepcopy(module, computed).cpu().float()
    for weight in network.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        weight.grad = None
        weight.requires_grad_(weight.is_floating_point())
    network.eval()
    return network


def split(network: nn.Module, head_name: str) -> tuple[Headless, Any]:
    """The encoder and the head. `network` is used up."""
    head: Any = dict(network.named_modules()).get(head_name)
    if not isinstance(head, nn.Linear | WeightNormLinear):
        raise ValueError(
            f"{type(network).__name__} has no linear layer named {head_name!r}. "
            "Pass a module that is built like the one that was wrapped."
        )
    names = [name for name, layer in network.named_modules(remove_duplicate=False) if layer is head]
    encoder = Headless(network, names)
    if set(head.parameters()) & set(encoder.parameters()):
        raise ValueError(
            f"The last layer, {head_name!r}, shares weights with an earlier one, so it cannot stay fixed while the "
            "others adapt. Give it a copy of its own."
        )
    if isinstance(head, nn.Linear) and hasattr(head, "weight_g"):  # ours has the same keys, and can be copied
        old: Any = head
        head = WeightNormLinear(old.in_features, old.out_features)
        head.weight_g, head.weight_v, head.bias = old.weight_g, old.weight_v, old.bias
    if head.bias is None:  # methods need a bias; as a buffer, it stays out of the exported weights
        del head.bias
        head.register_buffer("bias", torch.zeros(head.out_features), persistent=False)
    return encoder, head


def join(encoder: Headless, head: nn.Module) -> nn.Module:
    """A copy of the whole network, as it was before `split`."""
    encoder, head = copy.deepcopy((encoder, head))
    if not isinstance(head.bias, nn.Parameter):
        del head.bias
        head.register_parameter("bias", None)
    for name in encoder.head_names:
        encoder.network.set_submodule(name, head)
    for name, auxiliary in encoder.auxiliary.items():
        setattr(encoder.network, name, auxiliary)
    return private_copy(encoder.network)
