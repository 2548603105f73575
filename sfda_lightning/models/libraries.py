"""Naming a network of timm, torchvision or transformers, and building it again from that name.

A description may come from a stranger. So names must be in a library's own list, and only options that shape the
network get through: others can read files, reach a hub or load kernels.

timm is imported late throughout the package, because it imports wandb.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import torchvision
from torch import nn

from sfda_lightning.models.heads import widths
from sfda_lightning.models.preprocessing import Size

Options = dict[str, Any]

TIMM_OPTIONS = {"img_size", "in_chans", "num_classes", "global_pool", "drop_rate", "drop_path_rate"}
TORCHVISION_OPTIONS = {"num_classes", "image_size", "aux_logits", "transform_input", "init_weights"}
# These build other models, or fetch kernels, as their config says.
OPEN_ENDED_MODEL_TYPES = {"timm_wrapper", "shieldgemma2", "dinat"}
IGNORED_CONFIG_KEYS = {"dtype", "model_type", "transformers_version", "architectures", "per_layer_config"}
IMAGENET_CLASSES = 1000


def create(library: str, name: str, options: Options) -> nn.Module:
    """An untrained network."""
    builders = {"timm": timm_network, "torchvision": _torchvision_network, "transformers": _transformers_network}
    if library not in builders:
        raise ValueError(f"The model names the unknown library {library!r}. The known ones are {', '.join(builders)}.")
    return builders[library](name, options)


def candidates(network: Any, head_name: str, image_size: Size, grey: bool) -> Iterator[tuple[str, str, Options]]:
    """Arguments for `create` that may give this network. The caller has to check."""
    library, head = type(network).__module__.partition(".")[0], network.get_submodule(head_name)
    if library == "timm" and hasattr(network, "pretrained_cfg"):
        config = network.pretrained_cfg
        options: Options = {"num_classes": widths(head)[0]} | ({"in_chans": 1} if grey else {})
        if config.get("fixed_input_size"):
            options["img_size"] = image_size
        yield library, config["architecture"], options
        pool = getattr(network, "global_pool", None)
        if isinstance(pool := getattr(pool, "pool_type", pool), str):
            yield library, config["architecture"], options | {"global_pool": pool}
        if "img_size" in options:  # some take other sizes than they were built for
            yield library, config["architecture"], {key: options[key] for key in options if key != "img_size"}
    elif library == "torchvision" and (name := _nearest_torchvision_name(network, head)):
        options = {key: getattr(network, key) for key in ("image_size", "transform_input") if hasattr(network, key)}
        if hasattr(network, "aux_logits"):
            options |= {"aux_logits": network.aux_logits, "init_weights": False}
        yield library, name, options | {"num_classes": widths(head)[0]}
        yield library, name, options  # auxiliary heads keep ImageNet's width when only `fc` is replaced
    elif library == "transformers" and type(network).__name__ in _transformers_names():
        config = _known_keys(json.loads(network.config.to_json_string(use_diff=False)), type(network.config))
        eager = network.config._attn_implementation == "eager"
        yield library, type(network).__name__, {"config": config, "eager_attention": eager}


def timm_config(name: str) -> Any:
    """What timm knows of a model's pretraining. An unknown name is an error."""
    import timm

    if not re.fullmatch(r"[\w.-]+", name) or not timm.is_model(name):
        raise ValueError(
            f"timm {timm.__version__} has no model named {name!r}. timm.list_models(pretrained=True) lists the names."
        )
    return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def timm_network(name: str, options: Options, pretrained: bool = False) -> nn.Module:
    import timm

    timm_config(name)
    _check_options("timm", options, TIMM_OPTIONS)
    return timm.create_model(name, pretrained=pretrained, **options)


def _check_options(library: str, options: Options, allowed: set[str]) -> None:
    if unknown := options.keys() - allowed:
        raise ValueError(f"Unsupported {library} options {sorted(unknown)}. The supported ones are {sorted(allowed)}.")


def _torchvision_network(name: str, options: Options) -> nn.Module:
    if name not in torchvision.models.list_models(torchvision.models):
        raise ValueError(f"torchvision {torchvision.__version__} has no classifier named {name!r}.")
    _check_options("torchvision", options, TORCHVISION_OPTIONS)
    return torchvision.models.get_model(name, weights=None, **options)


def _nearest_torchvision_name(network: nn.Module, head: Any) -> str | None:
    """torchvision's networks don't know their names, so take the one of the family that is nearest in size."""
    outputs, inputs = widths(head)
    size, family = _size(network) + (inputs + 1) * (IMAGENET_CLASSES - outputs), _torchvision_family(network)
    return min(family, key=lambda name: abs(family[name].DEFAULT.meta["num_params"] - size), default=None)


def stock_weights(network: nn.Module) -> Any:
    """The first of torchvision's published weights that are this network's size, unless their crops differ."""
    size, family = _size(network), _torchvision_family(network).values()
    fitting = [weights for published in family for weights in published if weights.meta["num_params"] == size]
    return fitting[0] if len({weights.transforms().crop_size[0] for weights in fitting}) == 1 else None


def _torchvision_family(network: nn.Module) -> dict[str, Any]:
    """The published weights of each classifier that torchvision builds with this network's class."""
    models, home = torchvision.models, type(network).__module__
    names = [name for name in models.list_models(models) if models.get_model_builder(name).__module__ == home]
    return {name: models.get_model_weights(name) for name in names}


def _size(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters())


def _transformers_names() -> set[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as NAMES

    groups = [names for model_type, names in NAMES.items() if model_type not in OPEN_ENDED_MODEL_TYPES]
    return {name for names in groups for name in ([names] if isinstance(names, str) else names)}


def _transformers_network(name: str, options: Options) -> nn.Module:
    if name not in _transformers_names():
        raise ValueError(f"transformers has no image classifier named {name!r} that can be built from a description.")
    import transformers

    _check_options("transformers", options, {"config", "eager_attention"})
    model_class = getattr(transformers, name)
    config = _known_keys(options["config"], model_class.config_class)
    attention = "eager" if options["eager_attention"] else None
    return model_class(model_class.config_class(**config, attn_implementation=attention))


def _known_keys(config: Options, config_class: Any) -> Options:
    """The part of a config that the class itself defines."""
    keys = {key for key in config_class().to_dict() if not key.startswith("_")} - IGNORED_CONFIG_KEYS
    parts = config_class.sub_configs
    return {
        key: _known_keys(value, parts[key]) if key in parts else value for key, value in config.items() if key in keys
    }
