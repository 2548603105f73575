"""SHOT's checkpoints: a ResNet, a bottleneck and a head, in a file each."""

import os
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from sfda_lightning.files import atomic
from sfda_lightning.models.libraries import IMAGENET_CLASSES

# For each file, how its keys start and how ours do.
PREFIXES = {
    "source_F.pt": {"": "encoder."},
    "source_B.pt": {"bottleneck.": "bottleneck.linear.", "bn.": "bottleneck.norm."},
    "source_C.pt": {"fc.": "head."},
}
# By the number of blocks in the third stage, and of convolutions in a block.
RESNETS = {(2, 2): "resnet18", (6, 2): "resnet34", (6, 3): "resnet50", (23, 3): "resnet101", (36, 3): "resnet152"}
NORMALISATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read(folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The weights of the three files, under a Classifier's keys."""
    if missing := [name for name in PREFIXES if not Path(folder, name).is_file()]:
        raise FileNotFoundError(f"{folder} has no {', '.join(missing)}. Give the folder that holds SHOT's three files.")
    weights: dict[str, Tensor] = {}
    for name, prefixes in PREFIXES.items():
        state = _state_dict(Path(folder, name))
        if all(key.startswith("module.") for key in state):  # DataParallel's
            state = _renamed(state, "module.", "")
        _refuse(Path(folder, name), [key for key in state if not key.startswith(tuple(prefixes))])
        for theirs, ours in prefixes.items():
            weights |= _renamed(state, theirs, ours)
    if "head.weight_v" not in weights:
        raise ValueError(f"source_C.pt in {folder} must hold fc.weight_g, fc.weight_v and fc.bias.")
    if weights.get("encoder.fc.weight", torch.empty(0)).shape[:1] == (IMAGENET_CLASSES,):
        # ImageNet's head, which cannot have been in use: no ResNet's bottleneck takes 1,000 features.
        return {key: value for key, value in weights.items() if key not in ("encoder.fc.weight", "encoder.fc.bias")}
    return weights


def refuse_unused(folder: str | os.PathLike[str], keys: Collection[str]) -> None:
    """Refuse any of these keys from `read`, by its name in its file."""
    for name, prefixes in PREFIXES.items():
        for theirs, ours in prefixes.items():
            _refuse(Path(folder, name), [theirs + key.removeprefix(ours) for key in keys if key.startswith(ours)])


def _refuse(path: Path, unknown: Collection[str]) -> None:
    if unknown:
        raise ValueError(
            f"{path} holds keys that SHOT's network does not have: {', '.join(sorted(unknown))}. Without them the "
            "logits could be wrong. Build your own network, load the files into it, and pass it to Classifier.wrap."
        )


def write(folder: str | os.PathLike[str], weights: Mapping[str, Tensor]) -> None:
    if existing := [name for name in PREFIXES if Path(folder, name).exists()]:
        raise FileExistsError(f"{folder} already holds {', '.join(existing)}. Give another folder.")
    for name, prefixes in PREFIXES.items():
        state: dict[str, Tensor] = {}
        for theirs, ours in prefixes.items():
            state |= _renamed(weights, ours, theirs)
        with atomic(Path(folder, name)) as temporary:
            torch.save({key: value.cpu().contiguous() for key, value in state.items()}, temporary)


def resnet_name(weights: Mapping[str, Tensor]) -> str:
    """timm's name for the ResNet with these keys, which are torchvision's too."""
    blocks = {key.split(".")[2] for key in weights if key.startswith("encoder.layer3.")}
    shape = len(blocks), sum(key.startswith("encoder.layer3.0.conv") for key in weights)
    if shape not in RESNETS:
        raise ValueError(f"source_F.pt must hold the keys of one of torchvision's {', '.join(RESNETS.values())}.")
    return f"{RESNETS[shape]}.tv_in1k"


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


def _renamed(weights: Mapping[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return {new + key.removeprefix(old): value for key, value in weights.items() if key.startswith(old)}
