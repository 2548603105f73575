"""Merging peft's adapters, such as LoRA, into the weights that they modify.

Adaptation changes base weights and BatchNorm statistics. A network with adapters saves only its adapters.
"""

from typing import Any

from torch import nn

ADVICE = "Merge or unload them yourself, as with peft's merge_and_unload(), and pass the plain network."


def has_adapters(network: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for layer in network.modules() for kind in type(layer).__mro__)


def merged(network: nn.Module) -> nn.Module:
    """The network in its base class and with no adapters. `network` is used up."""
    if not has_adapters(network):
        return network
    try:
        return _merged(network).requires_grad_().eval()
    except Exception as error:  # each kind of adapter has its own way to refuse
        raise ValueError(f"This network's peft adapters cannot be merged ({error!r}). {ADVICE}") from error


def _merged(layer: Any) -> nn.Module:
    from peft.tuners.tuners_utils import BaseTunerLayer

    if hasattr(layer, "merge_and_unload"):  # a PeftModel
        return layer.merge_and_unload()
    # transformers' `add_adapter` and peft's `inject_adapter_in_model` leave no shell to do this.
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if isinstance(layer, BaseTunerLayer):
        layer.merge()
        return layer.get_base_layer()
    for name, child in layer.named_children():
        setattr(layer, name, _merged(child))
    # With these, `save_pretrained` would look for adapters, or name every weight as an adapter's file does.
    for mark in ("peft_config", "_hf_peft_config_loaded", "_weight_conversions"):
        vars(layer).pop(mark, None)
    return layer
