"""Writing a folder on which transformers' pipeline gives a Classifier's classes."""

import copy
import json
import math
import os
import tempfile
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from sfda_lightning.models import adapters, heads, tracing, unwrapping
from sfda_lightning.models.headless import LUMA, Headless
from sfda_lightning.models.preprocessing import Preprocessing

MAX_MEMBERS = 5  # of a merged class; the rows that it needs grow exponentially
GRID_STEPS = 60  # divided by the number of members
OTHER_WAYS = "Use save, export_onnx or unwrap."


def export(model: Any, folder: str | os.PathLike[str]) -> None:
    folder = Path(folder).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use. Give a new or empty folder.")
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        network = _network(copy.deepcopy(model).cpu().float().eval())
    is_timm = network.config.model_type == "timm_wrapper"
    processor = _processor(model.preprocessing, is_timm)
    if is_timm:  # its processor is read from the model's config
        network.config.pretrained_cfg = getattr(network.config, "pretrained_cfg", {}) | processor["pretrained_cfg"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder.parent) as parent:
        temporary = Path(parent, folder.name)
        network.save_pretrained(temporary)
        (settings := temporary / "preprocessor_config.json").write_text(json.dumps(processor, indent=2))
        for file in temporary.iterdir():  # safetensors makes its files private
            file.chmod(settings.stat().st_mode)
        if folder.exists():
            folder.rmdir()  # fails if something has been written there since
        temporary.rename(folder)


def _network(model: Any) -> Any:
    """The network as `from_pretrained` will build it, with the weights that make it give the model's classes."""
    layout, layers = model.architecture, unwrapping.last_layers(model.head)
    source: Any = adapters.merged(model.encoder.joined(layers)) if isinstance(model.encoder, Headless) else None
    if not type(source).__module__.startswith("transformers."):
        raise ValueError(
            f"Only a model wrapped from transformers can go back there, and {layout.name} is not. {OTHER_WAYS}"
        )
    mixes, offsets, labels = _rows(model)
    of_outputs = mixes @ heads.two_sided(torch.eye(heads.widths(layers[0])[0]))
    state = source.state_dict()
    for name, layer, factor in zip(layout.last_layers, layers, layout.bias_factors, strict=True):
        state[f"{name}.weight"] = torch.einsum("ro,o...->r...", of_outputs, layer.weight)
        state[f"{name}.bias"] = of_outputs @ layer.bias + factor * offsets
    network = type(source)(_config(source.config, labels)).eval()
    for key, tensor in network.state_dict().items():
        if key in state and tensor.ndim == 4 and (state[key].shape[1], tensor.shape[1]) == (1, 3):
            state[key] = state[key] * torch.tensor(LUMA).view(3, 1, 1)

    images, present = torch.rand(2, 3, *model.preprocessing.crop_shape), offsets > heads.NEVER / 2
    expected = F.linear(heads.whole(model.head)(model.features(images)), mixes, offsets)
    problem = f"This {layout.name} was changed in a way that its config cannot record. {OTHER_WAYS}"
    try:
        network.load_state_dict(state)
        logits = network((images - model.mean) / model.std).logits
    except (RuntimeError, ValueError) as error:
        raise ValueError(problem) from error
    if not tracing.close(logits[:, present], expected[:, present]):
        raise ValueError(problem)
    return network


def _config(config: Any, labels: list[str]) -> Any:
    """For a softmax over `labels`, and for RGB, since the pipeline gives the network nothing else."""
    config = copy.deepcopy(config)
    config.id2label, config.label2id = dict(enumerate(labels)), {label: row for row, label in enumerate(labels)}
    config.problem_type = "single_label_classification"
    if hasattr(vision := getattr(config, "vision_config", config), "num_channels"):
        vision.num_channels = 3
    (getattr(config, "model_args", None) or {}).pop("in_chans", None)  # in transformers' shell around a timm model
    return config


def _rows(model: Any) -> tuple[Tensor, Tensor, list[str]]:
    """The rows of a linear head whose best has the model's class: their mixes of its logits, offsets and labels.

    A merged class's logit is a logsumexp, which transformers cannot compute. That is the largest q·z + entropy(q) over
    all distributions q on the members' logits z, so the class gets a row for each q on a grid.
    Where the members' rows are tied, the even q is always the best.
    """
    groups = model.architecture.groups(len(model.classes))
    mixes, offsets, labels = [], [], []
    for name, group, allowed in zip(model.classes, groups, model.allowed.tolist(), strict=True):
        tied = heads.tied(heads.whole(model.head), group)
        if len(group) > MAX_MEMBERS and not tied:
            raise ValueError(
                f"{name!r} merges {len(group)} classes, and a Hugging Face model can stand in for at most "
                f"{MAX_MEMBERS}. Adapting the model with a guide makes them one. {OTHER_WAYS}"
            )
        shares = torch.full((1, len(group)), 1 / len(group)) if tied else _grid(len(group))
        mixes.append(shares @ F.one_hot(torch.tensor(group), len(heads.whole(model.head).bias)).float())
        offsets.append(torch.special.entr(shares).sum(1) + (0 if allowed else heads.NEVER))
        labels += [name] * len(shares)
    return torch.cat(mixes), torch.cat(offsets), labels


def _grid(members: int) -> Tensor:
    """Distributions that lie closer together where a share is small, since the entropy bends most there."""
    draws = torch.tensor(list(combinations_with_replacement(range(members), GRID_STEPS // members)))
    return F.normalize(F.one_hot(draws, members).sum(1) ** 1.5, p=1)


def _processor(preprocessing: Preprocessing, is_timm: bool) -> dict[str, Any]:
    """The settings of one of transformers' image processors: the usual kind, unless timm's crops more exactly."""
    crop, resize, keep_aspect = preprocessing.crop_shape, preprocessing.resize_shape, preprocessing.keep_aspect
    filter_name, options = preprocessing.interpolation, []
    if not is_timm and filter_name in ("bilinear", "bicubic") and (resize[0] == resize[1] or not keep_aspect):
        usual: dict[str, Any] = {
            "image_processor_type": "BitImageProcessor",  # resizes, crops and normalises, and does no more
            "size": {"shortest_edge": resize[0]} if keep_aspect else {"height": resize[0], "width": resize[1]},
            "crop_size": {"height": crop[0], "width": crop[1]},
            "resample": Image.Resampling[filter_name.upper()],
            "image_mean": preprocessing.mean,
            "image_std": preprocessing.std,
        }
        options.append((_shifted_crops(preprocessing, math.floor), usual))
    share = min(crop[0] / resize[0], crop[1] / resize[1]) - 1e-9
    if tuple(math.floor(side / share) for side in crop) == resize:
        config = {"input_size": [3, *crop], "crop_pct": share, "crop_mode": "center" if keep_aspect else "squash"}
        config |= {"interpolation": filter_name, "mean": preprocessing.mean, "std": preprocessing.std}
        timms = {"image_processor_type": "TimmWrapperImageProcessor", "pretrained_cfg": config}
        options.append((_shifted_crops(preprocessing, round), timms))
    if not options:
        raise ValueError(f"None of transformers' image processors does {preprocessing}. {OTHER_WAYS}")
    return min(options, key=lambda option: option[0])[1]


def _shifted_crops(preprocessing: Preprocessing, rounding: Any) -> int:
    """How often one centre crop starts a pixel away from our two, which cut to `resize` and then to `image_size`."""
    margins = [side - crop for side, crop in zip(preprocessing.resize_shape, preprocessing.crop_shape, strict=True)]
    return sum(
        rounding((excess + margin) / 2) != round(excess / 2) + round(margin / 2)
        for margin in margins
        for excess in range(4 if preprocessing.keep_aspect else 1)
    )
