"""SHOT's checkpoints: a backbone, a bottleneck and a head, in a file each."""

import os
import pickle
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from sfda_lightning.files import atomic
from sfda_lightning.models.architecture import Architecture
from sfda_lightning.models.libraries import IMAGENET_CLASSES

# For each file, how its keys start and how ours do. The first that fits a key counts.
PREFIXES = {
    "source_F.pt": {
        "classifier.classifier0.": "encoder.pre_logits.fc1.",
        "classifier.classifier3.": "encoder.pre_logits.fc2.",
        "": "encoder.",
    },
    "source_B.pt": {"bottleneck.": "bottleneck.linear.", "bn.": "bottleneck.norm."},
    "source_C.pt": {"fc.": "head."},
}
# How torch's newer `weight_norm` names its two tensors.
WEIGHT_NORM = {f"head.parametrizations.weight.original{index}": f"head.weight_{it}" for index, it in enumerate("gv")}
# timm's VGGs have convolutions of these sides where SHOT's have linear layers.
VGG_KERNELS = {"encoder.pre_logits.fc1.weight": 7, "encoder.pre_logits.fc2.weight": 1}
# By the blocks in the third stage, the convolutions in a block, and the width of the very first block.
RESNETS = {
    (2, 2, 64): "resnet18",
    (6, 2, 64): "resnet34",
    (6, 3, 64): "resnet50",
    (23, 3, 64): "resnet101",
    (36, 3, 64): "resnet152",
    (6, 3, 128): "resnext50_32x4d",
    (23, 3, 256): "resnext101_32x8d",
}
BACKBONES = [*RESNETS.values(), *(f"vgg{depth}{norm}" for depth in (11, 13, 16, 19) for norm in ("", "_bn"))]
NORMALISATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OWN_NETWORK = "Build your own network, load the files into it, and pass it to Classifier.wrap."


def read(folder: str | os.PathLike[str]) -> tuple[Architecture, int, dict[str, Tensor]]:
    """The network in the three files, its number of classes, and its weights under a Classifier's keys."""
    if missing := [name for name in PREFIXES if not Path(folder, name).is_file()]:
        raise FileNotFoundError(f"{folder} has no {', '.join(missing)}. Give the folder that holds SHOT's three files.")
    weights: dict[str, Tensor] = {}
    for name, prefixes in PREFIXES.items():
        state = _state_dict(Path(folder, name))
        if all(key.startswith("module.") for key in state):  # DataParallel's
            state = _renamed(state, {"module.": ""})
        _refuse(Path(folder, name), [key for key in state if not key.startswith(tuple(prefixes))])
        weights |= {WEIGHT_NORM.get(key, key): value for key, value in _renamed(state, prefixes).items()}
    rows = weights.get("head.weight_v", weights.get("head.weight"))
    if rows is None or rows.ndim != 2:
        raise ValueError(f"source_C.pt in {folder} must hold fc.bias, and fc.weight or fc.weight_g and fc.weight_v.")
    if weights.get("encoder.fc.weight", torch.empty(0)).shape[:1] == (IMAGENET_CLASSES,):
        # ImageNet's head, which cannot have been in use: no ResNet's bottleneck takes 1,000 features.
        weights = {key: value for key, value in weights.items() if key not in ("encoder.fc.weight", "encoder.fc.bias")}
    for key in VGG_KERNELS.keys() & weights.keys():
        weights[key] = weights[key].unflatten(1, (-1, VGG_KERNELS[key], VGG_KERNELS[key]))
    # SHOT saves the bottleneck's BatchNorm even when it is switched off. It is then as new.
    new = _new_batch_norm(rows.shape[1])
    if unused := all(key in weights and torch.equal(weights[key], value) for key, value in new.items()):
        weights = {key: value for key, value in weights.items() if key not in new}
    name = _backbone(weights)
    options = {"num_classes": 0} | ({"drop_rate": 0.5} if name.startswith("vgg") else {})
    layout = Architecture("timm", f"{name}.tv_in1k", options, channels_last=True, bottleneck=rows.shape[1])
    return replace(layout, batch_norm=not unused, weight_norm="head.weight_v" in weights), len(rows), weights


def _backbone(weights: Mapping[str, Tensor]) -> str:
    """timm's name for the network with these keys, which are torchvision's too."""
    if stages := [value for key, value in weights.items() if key.startswith("encoder.features.")]:
        depth = sum(value.ndim == 4 for value in stages) + 3
        name = f"vgg{depth}" + "_bn" * ("encoder.features.1.running_var" in weights)
    else:
        blocks = {key.split(".")[2] for key in weights if key.startswith("encoder.layer3.")}
        convolutions = sum(key.startswith("encoder.layer3.0.conv") for key in weights)
        name = RESNETS.get((len(blocks), convolutions, len(weights.get("encoder.layer1.0.conv1.weight", ()))), "")
    if name not in BACKBONES:
        raise ValueError(f"source_F.pt holds none of torchvision's {', '.join(BACKBONES)}. {OWN_NETWORK}")
    return name


def _new_batch_norm(width: int) -> dict[str, Tensor]:
    return nn.BatchNorm1d(width).state_dict(prefix="bottleneck.norm.")


def refuse_unused(folder: str | os.PathLike[str], unused: Mapping[str, Tensor]) -> None:
    """Refuse any of these weights from `read`, by its name in its file."""
    for name, state in _by_file(unused).items():
        _refuse(Path(folder, name), state)


def _refuse(path: Path, unknown: Collection[str]) -> None:
    if unknown:
        raise ValueError(
            f"{path} holds keys that SHOT's network does not have: {', '.join(sorted(unknown))}. Without them the "
            f"logits could be wrong. {OWN_NETWORK}"
        )


def write(folder: str | os.PathLike[str], layout: Architecture, weights: Mapping[str, Tensor]) -> None:
    if existing := [name for name in PREFIXES if Path(folder, name).exists()]:
        raise FileExistsError(f"{folder} already holds {', '.join(existing)}. Give another folder.")
    weights = {key: value.flatten(1) if key in VGG_KERNELS else value for key, value in weights.items()}
    for name, state in _by_file(_new_batch_norm(layout.bottleneck or 0) | weights).items():
        with atomic(Path(folder, name)) as temporary:
            torch.save({key: value.cpu().contiguous() for key, value in state.items()}, temporary)


def _by_file(weights: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    back = {name: {ours: theirs for theirs, ours in prefixes.items()} for name, prefixes in PREFIXES.items()}
    return {name: _renamed(weights, prefixes) for name, prefixes in back.items()}


def _renamed(weights: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    """The weights whose keys start with one of `prefixes`, with that start replaced."""
    starts = {key: next(filter(key.startswith, prefixes), None) for key in weights}
    return {prefixes[old] + key.removeprefix(old): weights[key] for key, old in starts.items() if old is not None}


def _state_dict(path: Path) -> Mapping[str, Tensor]:
    problem = f"{path} is cut short, or is not a plain state_dict. Copy it again, or save module.state_dict() there."
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise ValueError(problem) from error
    if not isinstance(state, Mapping) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()
    ):
        raise ValueError(problem)
    return state
