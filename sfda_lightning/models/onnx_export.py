"""Exporting a classifier to ONNX with its preprocessing inside."""

import copy
import json
import os
from typing import Any

import torch

from sfda_lightning.files import atomic
from sfda_lightning.models.preprocessing import Preprocessing

OPSET = 20
RESIZE_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def export(model: Any, path: str | os.PathLike[str], photos: bool) -> None:
    preprocessing = model.preprocessing
    try:
        import onnx
        import onnxscript  # noqa: F401  torch's exporter needs it
    except ImportError as error:
        raise ImportError("Export needs onnx and onnxscript. Install sfda-lightning[onnx].") from error
    if photos and preprocessing.interpolation not in RESIZE_MODES:
        raise ValueError(f"ONNX cannot resize with {preprocessing.interpolation}. Export without photos=True.")
    program = torch.onnx.export(
        torch.nn.Sequential(copy.deepcopy(model)).cpu().float().eval(),  # or torch 2.6 names two values "mean"
        (torch.zeros(2, 3, *preprocessing.crop_shape),),
        input_names=["crops" if photos else "images"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("batch", max=2**31)},),  # with no limit, torch 2.6 cannot slice it
        opset_version=OPSET,
        dynamo=True,  # the default only from torch 2.9
        verbose=False,
    )
    assert program is not None
    proto = program.model_proto
    if proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value:  # torch falls back to that without an error
        raise ValueError(f"torch {torch.__version__} can export this network only for one batch size. Upgrade torch.")
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this computer's paths
    if photos:
        front = onnx.parser.parse_graph(_resize_and_crop(preprocessing))
        front = onnx.compose.add_prefix_graph(front, "photo/")
        front.input[0].name = front.node[0].input[0] = "images"  # some versions of onnx ignore `rename_inputs`
        proto.graph.CopyFrom(onnx.compose.merge_graphs(front, proto.graph, [(front.output[0].name, "crops")]))
    onnx.helper.set_model_props(proto, {"classes": json.dumps(model.classes)})
    with atomic(path) as temporary:
        onnx.save(proto, temporary, format="protobuf")


def _resize_and_crop(preprocessing: Preprocessing) -> str:
    """A graph, in ONNX's text form, that does what Pillow and the test view do."""
    (rows, columns), (crop_rows, crop_columns) = preprocessing.resize_shape, preprocessing.crop_shape
    mode = RESIZE_MODES[preprocessing.interpolation]
    top, left = round((rows - crop_rows) / 2), round((columns - crop_columns) / 2)
    # The sides at the scale that fits the height, and at the scale that fits the width. The larger covers both.
    covering = """
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        side_column = Unsqueeze (side, one)
        products = Mul (side_column, lengths)
        divisors = Unsqueeze (lengths, one)
        fitted = Div (products, divisors)
        new_lengths = ReduceMax <keepdims = 0> (fitted, zero)"""
    return f"""
        photos (uint8[batch, height, width, 3] images) => (float[batch, 3, {crop_rows}, {crop_columns}] crops) <
            int64[2] side = {{{rows}, {columns}}}, int64[2] size = {{{crop_rows}, {crop_columns}}},
            int64[2] margin = {{{top}, {left}}},
            int64[2] axes = {{2, 3}}, float half = {{0.5}}, float black = {{0}}, float white = {{255}}
        > {{
            planes = Transpose <perm = [0, 3, 1, 2]> (images)
            floats = Cast <to = 1> (planes)
            lengths = Shape <start = 2> (floats)
            {covering if preprocessing.keep_aspect else "new_lengths = Identity (side)"}
            new_height, new_width = Split <num_outputs = 2> (new_lengths)
            {_resize("floats", "narrowed", 3, "new_width", mode)}
            {_resize("narrowed", "resized", 2, "new_height", mode)}
            excess = Sub (new_lengths, side)
            excess_floats = Cast <to = 1> (excess)
            halves = Mul (excess_floats, half)
            rounded_halves = Round (halves)
            corner = Cast <to = 7> (rounded_halves)
            starts = Add (corner, margin)
            ends = Add (starts, size)
            cropped = Slice (resized, starts, ends, axes)
            crops = Div (cropped, white)
        }}"""


def _resize(source: str, target: str, axis: int, length: str, mode: str) -> str:
    """Pillow resizes one axis at a time, and goes back to 8 bits after each."""
    return f"""
        {target}_exact = Resize <
            axes = [{axis}], mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1
        > ({source}, "", "", {length})
        {target}_clipped = Clip ({target}_exact, black, white)
        {target} = Round ({target}_clipped)"""
