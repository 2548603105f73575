"""Telling whether a config describes a network's own training, or was inherited from its pretraining."""

from collections.abc import Mapping
from typing import Any

from sfda_lightning.models.configs import label_names


def size_is_inherited(network: Any, classes: int, size: int) -> bool:
    """Whether the size on record for this network, which has `classes` logits, is from before it had its head."""
    if config := getattr(network, "pretrained_cfg", None):
        if size != config["input_size"][-1]:  # the user built it with `img_size=`
            return False
        return config.get("num_classes") != classes or _has_pretraining_size(config, classes)
    from transformers import AutoConfig

    try:  # the network's own config is no evidence: `from_pretrained(num_labels=)` rewrites it
        stored = AutoConfig.from_pretrained(network.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        return True
    if stored.num_labels != classes or label_names(stored) not in ([], label_names(network.config)):
        return True
    if stored.model_type == "timm_wrapper":
        return _has_pretraining_size(stored.pretrained_cfg | {"architecture": stored.architecture}, classes)
    # A bare backbone's config counts two labels.
    return bool(stored.architectures) and type(network).__name__ not in stored.architectures


def _has_pretraining_size(config: Mapping[str, Any], classes: int) -> bool:
    """timm saves a fine-tuned model with its new number of classes and, unless told another, with the old size."""
    from timm.models import get_arch_pretrained_cfgs

    name = config.get("architecture", "")
    published = get_arch_pretrained_cfgs(name)
    tagged = published.get(f"{name}.{config.get('tag')}")
    origins = [tagged] if tagged else published.values()
    heads = {origin.num_classes for origin in origins if origin.input_size == tuple(config["input_size"])}
    return bool(heads) and classes not in heads
