"""Reading preprocessing and class names from the configs that other libraries keep."""

import math
from typing import Any

import numpy as np
from PIL import Image
from torch import nn
from torchvision.transforms import functional as vision

from sfda_lightning.models.libraries import stock_weights
from sfda_lightning.models.names import label_names
from sfda_lightning.models.preprocessing import Preprocessing, checked_size, resize_for, shape_of

Settings = dict[str, Any]  # some of Preprocessing's fields

REQUIRED = ("image_size", "mean", "std")
ADVICE = (
    "Say how images were prepared in training: image_size=, mean= and std= (for pixels in 0..1), and if you know them "
    "resize= and keep_aspect=. For a torchvision model you can pass weights=, such as ResNet18_Weights.IMAGENET1K_V1, "
    "and for a Hugging Face model processor=."
)


def preprocessing_of(network: nn.Module, processor: Any, weights: Any, given: Settings) -> Preprocessing:
    """The settings in the model's config, each overridden by what the caller has given."""
    given = {key: value for key, value in given.items() if value is not None}
    if processor is not None and weights is not None:
        raise ValueError("Pass processor= or weights=, not both.")
    if weights is not None:
        found = _from_torchvision(weights)
    elif processor is not None:
        found = _from_processor(processor)
    elif config := getattr(network, "pretrained_cfg", None):
        found = _from_timm(config, network, given)
    elif given.keys() >= set(REQUIRED):
        found = {}
    elif getattr(network, "name_or_path", ""):
        found = _from_processor(_find_processor(str(network.name_or_path)))
    else:
        found = _from_torchvision(stock) if (stock := stock_weights(network)) else {}
    settings = found | given
    if missing := [key for key in REQUIRED if key not in settings]:
        raise ValueError(f"{type(network).__name__} does not record its {', '.join(missing)}. {ADVICE}")
    size = checked_size("image_size", settings["image_size"])
    if "resize" in found and "resize" not in given:  # at another size, crop the same share
        sides = zip(shape_of(size), shape_of(found["resize"]), shape_of(found["image_size"]), strict=True)
        settings["resize"] = [side * resize // crop for side, resize, crop in sides]
    settings.setdefault("resize", resize_for(size))
    return Preprocessing(**settings)


def _from_torchvision(weights: Any) -> Settings:
    preset = getattr(weights, "transforms", weights)
    if not isinstance(preset, nn.Module) and callable(preset):
        preset = preset()
    if not hasattr(preset, "crop_size"):
        raise TypeError(f"weights= takes one of torchvision's weights or its transforms(), not {weights!r}. {ADVICE}")
    return {
        "image_size": preset.crop_size[0],
        "resize": preset.resize_size[0],
        "mean": preset.mean,
        "std": preset.std,
        "interpolation": preset.interpolation.value,
        "keep_aspect": True,
    }


def _from_timm(config: dict[str, Any], network: nn.Module | None, given: Settings) -> Settings:
    settings: Settings = {key: config[key] for key in ("mean", "std", "interpolation") if key in config}
    shape = config["input_size"][1:]
    if config.get("fixed_input_size"):  # `img_size=` changes the network and not its config
        shape = getattr(getattr(network, "patch_embed", None), "img_size", None) or shape
    share, mode = config.get("crop_pct") or 0.875, config.get("crop_mode") or "center"
    if (pads := mode == "border" or share > 1) and "resize" not in given:
        raise ValueError("This model's config pads images, which is not supported. Pass resize= to crop instead.")
    settings |= {"image_size": shape} | ({} if pads else {"resize": [math.floor(side / share) for side in shape]})
    return settings | {"keep_aspect": mode != "squash"}


def _find_processor(name_or_path: str) -> Any:
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"Found no image processor for {name_or_path!r}. {ADVICE}") from error


def _from_processor(processor: Any) -> Settings:
    processor = getattr(processor, "image_processor", processor)
    if hasattr(processor, "data_config"):  # transformers' shell around a timm model
        return _from_timm(processor.data_config, None, {})
    unsupported = f"{type(processor).__name__} does more than resize, crop and normalise an image. {ADVICE}"
    try:
        settings = _read_processor(processor)
        preprocessing = Preprocessing(**settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(unsupported) from error
    if not _acts_like(processor, preprocessing):
        raise ValueError(unsupported)
    return settings


def _read_processor(processor: Any) -> Settings:
    keep_aspect = bool(processor.size.get("shortest_edge"))
    size = resize = processor.size["shortest_edge"] if keep_aspect else _sides(processor.size)
    if cropped := getattr(processor, "do_center_crop", False):
        size = _sides(processor.crop_size)
    if share := getattr(processor, "crop_pct", None):
        if cropped or size < 384:
            resize = [int(side / share) for side in shape_of(resize)]
        else:  # ConvNeXt's processor, which ResNets use too, squeezes large images
            keep_aspect = False
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return {
        "image_size": size,
        "resize": resize,
        "mean": tuple(np.broadcast_to(mean, 3) / scale),
        "std": tuple(np.broadcast_to(std, 3) / scale),
        "interpolation": Image.Resampling(processor.resample).name.lower(),
        "keep_aspect": keep_aspect,
    }


def _sides(size: Any) -> Any:
    return checked_size("size", (size["height"], size["width"]))


def _acts_like(processor: Any, preprocessing: Preprocessing) -> bool:
    """Processors differ in what their settings mean, so try one on an image whose colours tell each pixel's place."""
    ramp = Image.linear_gradient("L")
    image = Image.merge("RGB", [ramp, ramp.rotate(90), Image.new("L", ramp.size, 200)]).resize((600, 400))
    if processor.do_normalize and np.shape(processor.image_mean) == (1,):
        image = image.convert("L")
    height, width = preprocessing.resize_shape
    resized = image.resize((height * 3 // 2 if preprocessing.keep_aspect else width, height))
    ours = vision.to_tensor(vision.center_crop(resized, list(preprocessing.crop_shape))).numpy()
    shown = np.atleast_3d(np.array(image)) if image.mode == "L" else image  # transformers 4 needs a channel axis
    normalised = processor(shown, return_tensors="pt")["pixel_values"][0].numpy()
    if normalised.shape[1:] != ours.shape[1:]:
        return False
    theirs = normalised * np.reshape(preprocessing.std, (3, 1, 1)) + np.reshape(preprocessing.mean, (3, 1, 1))
    return bool(np.abs(theirs - ours).max() < 0.01 + 1 / min(height, width))  # a crop may round the other way


def size_is_inherited(network: Any, classes: int, shape: tuple[int, int]) -> bool:
    """Whether the config's image size is that of a pretraining, from before the network had `classes` logits."""
    if config := getattr(network, "pretrained_cfg", None):
        if shape != tuple(config["input_size"][1:]):  # the user built it with `img_size=`
            return False
        return config.get("num_classes") != classes or _has_pretraining_size(config, classes)
    if stock_weights(network):
        return False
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


def _has_pretraining_size(config: dict[str, Any], classes: int) -> bool:
    """timm saves a fine-tuned model with its new number of classes and, unless told another, with the old size."""
    from timm.models import get_arch_pretrained_cfgs

    name = config.get("architecture", "")
    published = get_arch_pretrained_cfgs(name)
    tagged = published.get(f"{name}.{config.get('tag')}")
    origins = [tagged] if tagged else published.values()
    heads = {origin.num_classes for origin in origins if origin.input_size == tuple(config["input_size"])}
    return bool(heads) and classes not in heads
