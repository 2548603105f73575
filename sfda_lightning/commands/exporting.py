"""`sfda export`."""

from argparse import Namespace
from pathlib import Path

import torch
from safetensors.torch import save_file

from sfda_lightning.commands import loading
from sfda_lightning.commands.output import quiet_transformers, say
from sfda_lightning.commands.parsing import UsageError
from sfda_lightning.files import atomic
from sfda_lightning.models import Classifier
from sfda_lightning.workshop import refuse_replacing

BY_SUFFIX = {".onnx": "onnx", ".safetensors": "model", "": "huggingface"}
BY_SUFFIX |= dict.fromkeys([".pt", ".pth", ".bin"], "state-dict")


def export(args: Namespace) -> None:
    out: Path = args.out
    if not (kind := args.format or BY_SUFFIX.get("" if out.is_dir() else out.suffix.lower())):
        raise UsageError(f"{out.suffix} names no format. End --out in .onnx, .safetensors or .pt, or give --format.")
    if args.photos and kind != "onnx":
        raise UsageError("--photos is only for ONNX.")
    loading.refuse_replacing_model(args, [out])
    if kind == "huggingface":
        quiet_transformers()
    elif kind != "shot":  # a folder's files are never replaced
        refuse_replacing([out], args.overwrite)
    model = loading.load(args)
    writers = {
        "onnx": lambda: model.export_onnx(out, args.photos),
        "huggingface": lambda: model.export_huggingface(out),
        "model": lambda: model.save(out),
        "state-dict": lambda: _write_state_dict(model, out),
        "shot": lambda: model.export_shot(out),
    }
    writers[kind]()
    say(f"Wrote {out}")


def _write_state_dict(model: Classifier, out: Path) -> None:
    layout = model.architecture
    merges = any(len(group) > 1 for group in layout.kept or [])
    if merges or ((layout.kept or model.absent) and (layout.outputs == 1 or not layout.is_linear)):
        raise ValueError("A state dict cannot hold this model's choice of classes. Export it as .safetensors or .onnx.")
    state = model.unwrap().state_dict()
    with atomic(out) as temporary:
        if out.suffix == ".safetensors":  # which takes no tied tensors
            save_file({key: value.clone().contiguous() for key, value in state.items()}, temporary)
        else:
            torch.save(state, temporary)
