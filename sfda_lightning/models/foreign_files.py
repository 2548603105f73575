"""Telling people what they gave to `Classifier.load`, when it is not a model file, and what to do with it."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch

from sfda_lightning.models.shot_files import PREFIXES

WRAP = "pass it to Classifier.wrap"
STATE_DICT = f"Build the network that they belong to, fill it with load_state_dict, and {WRAP}."
LIGHTNING_KEY = "pytorch-lightning_version"
LIGHTNING = f"is a Lightning checkpoint. Open it with your module's load_from_checkpoint(path), and {WRAP}."
HUGGING_FACE = f"Load its folder with AutoModelForImageClassification.from_pretrained, and {WRAP}."


def explain(path: Path) -> str | None:
    """What a file or folder from elsewhere is, and the way in for it. None if we cannot tell."""
    if path.name in PREFIXES or any(Path(path, name).is_file() for name in PREFIXES):
        return "is from SHOT's code. Give the folder of its three files to Classifier.from_shot."
    if path.is_dir():
        if Path(path, "config.json").is_file():
            return f"is a Hugging Face model. {HUGGING_FACE}"
        files = sorted(file.name for file in path.glob("*.safetensors"))
        return f"is a folder. Give the path of a model file in it, such as {files[0]}." if files else None
    if path.suffix == ".onnx":
        return f"is an ONNX model, which cannot be trained. Load the network that it was exported from, and {WRAP}."
    with path.open("rb") as file:
        start = file.read(9)
    is_pickle = start.startswith(pickle.PROTO) and not start.endswith(b"{")  # that brace opens a safetensors header
    return _explain_pickle(path) if is_pickle or zipfile.is_zipfile(path) else None


def explain_weights(path: Path) -> str:
    """The same for a safetensors file that has no description."""
    if path.with_name("config.json").is_file():
        return f"holds the weights of a Hugging Face model. {HUGGING_FACE}"
    return f"is a state dict: weights without their network. {STATE_DICT}"


def _mentions(path: Path, key: str) -> bool:
    """Whether the pickle in a file from torch.save has this text. Nothing is unpickled."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(key.encode() in archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))


def _explain_pickle(path: Path) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # torch would trust a path's suffix
            content = torch.load(file, "meta", weights_only=True)
    except pickle.UnpicklingError:
        if _mentions(path, LIGHTNING_KEY):
            return f"{LIGHTNING} It also holds pickled objects, which can run code, so open it only if you trust it."
        return (
            "holds pickled objects, such as a whole network or a checkpoint's settings, and reading it can run code. "
            f"If you trust it, read it with torch.load(path, weights_only=False). If that gives a network, {WRAP}. "
            f"A checkpoint has only its weights. {STATE_DICT}"
        )
    except Exception as error:  # damage can make the reader raise anything
        advice = f"is TorchScript, which cannot be taken apart. Take its state_dict() for the weights. {STATE_DICT}"
        return advice if "TorchScript" in str(error) else None
    if not isinstance(content, Mapping):
        return f"holds a {type(content).__name__} from torch.save: at most weights, without their network. {STATE_DICT}"
    if isinstance(entry := content.get("sfda_lightning"), Mapping):
        return f"is a checkpoint of a fit. Its model is {entry.get('method')}.load_from_checkpoint(path).model."
    if LIGHTNING_KEY in content:
        return LIGHTNING
    for key, value in content.items():
        if isinstance(value, Mapping) and any(map(torch.is_tensor, value.values())):
            return f"is a training checkpoint, with weights under {key!r} and without their network. {STATE_DICT}"
    return f"is a state dict: weights without their network. {STATE_DICT}"
