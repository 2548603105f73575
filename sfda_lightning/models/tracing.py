"""Finding a network's last layers, and what it does after them, by running it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sfda_lightning.models.endings import ENDINGS, Key, ending_of, key_of, main_output
from sfda_lightning.models.heads import widths
from sfda_lightning.models.layers import WeightNormLinear

TOLERANCE = 1e-4  # of the largest output
NO_GRADIENT = (
    "No layer of {} before its last gets a gradient, so nothing could adapt. "
    "Remove any torch.no_grad() or detach() from its forward."
)


class Trace(NamedTuple):
    outputs: Tensor  # a row for each image
    layers: list[str]  # those that have an output for each class, and that no other such layer follows
    normalised: bool  # whether BatchNorm follows them
    key: Key


def can_be_last(layer: nn.Module | None) -> bool:
    """A linear layer, a convolution, or any other with a matrix as its `weight`, such as a cosine head."""
    weight = getattr(layer, "weight", None)
    is_own_kind = isinstance(weight, nn.Parameter) and weight.ndim == 2 and not isinstance(layer, nn.Embedding)
    return is_own_kind or isinstance(layer, nn.Linear | WeightNormLinear | nn.Conv2d)


def trace(network: nn.Module, probe: Tensor, classes: int) -> Trace:
    """Walk the autograd graph back from the output. A backward pass would start CUDA, and so break forked DDP."""
    kind, makers = type(network).__name__, {}

    def note(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            output = output.clone()  # an in-place change of a view would rewrite its place in the graph
            makers[output.grad_fn] = name
        return output

    names = [name for name, layer in network.named_modules() if name and can_be_last(layer)]
    with torch.enable_grad():
        output = _run(network, probe, names, note)
        outputs = _rows(output, key := key_of(output, len(probe), classes), len(probe))
    if not outputs.isfinite().all():
        raise ValueError(f"{kind} gives logits that are not finite. Check its weights, mean and std.")
    if outputs.grad_fn is None:
        raise ValueError(NO_GRADIENT.format(kind))
    reached, waiting = set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [] if node in makers else [earlier for earlier, _ in node.next_functions]  # type: ignore[misc]
    last = dict.fromkeys(name for node, name in makers.items() if node in reached)
    layers = [name for name in last if widths(network.get_submodule(name))[0] == outputs.shape[1]]
    if not layers:
        raise ValueError(
            f"{kind} gives {outputs.shape[1]} numbers for an image, and they come from no nn.Linear or nn.Conv2d with "
            "as many outputs. Make its head one of those, or a module whose `weight` has a row for each class."
        )
    return Trace(outputs.detach(), layers, any("BatchNorm" in node.name() for node in reached), key)


@torch.no_grad()
def ending_and_scales(network: nn.Module, probe: Tensor, found: Trace) -> tuple[str, list[float] | None]:
    """The network's ending, and each last layer's factor in the logits, or None if they are no such sum.

    The layers' outputs are replaced with known numbers, since real ones may be too alike to tell a curve from a line.
    Row i is 1 for layer i's first class and 0 elsewhere. Two rows of noise follow: just below zero, and far from it.
    """
    count, width, means = len(found.layers), found.outputs.shape[1], {}
    generator = torch.Generator().manual_seed(0)

    def replace(name: str, layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        axis = 1 if isinstance(layer, nn.Conv2d) else -1
        shape = output.movedim(axis, -1).shape
        known = torch.zeros(shape).view(count + 2, -1, width)
        known[found.layers.index(name), :, 0] = 1
        known[-2], known[-1, :, 0::2], known[-1, :, 1::2] = -1, 20, -20
        known[-2:] += torch.rand(known[-2:].shape, generator=generator) / 2
        means[name] = known.mean(1)
        return known.view(shape).movedim(-1, axis).contiguous()

    outputs = _rows(_run(network, probe[:1].repeat(count + 2, 1, 1, 1), found.layers, replace), found.key, count + 2)
    ending = ending_of(outputs)
    logits = ENDINGS[ending].undo(outputs[:count])
    factors = logits[:, 0] - (logits[:, 1] if width > 1 else 0)
    scales = [float(f"{factor:.6g}") for factor in factors.tolist()]
    summed = torch.stack([scale * means[name] for name, scale in zip(found.layers, scales, strict=True)]).sum(0)
    # BatchNorm may look like a factor now, and would not once its statistics have adapted.
    return ending, scales if close(ENDINGS[ending].apply(summed), outputs) and not found.normalised else None


def _run(network: nn.Module, probe: Tensor, names: list[str], hook: Callable[..., Tensor]) -> Any:
    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(network.get_submodule(name).register_forward_hook(partial(hook, name)))
        try:
            return network(probe.clone())
        except Exception as error:
            raise ValueError(
                f"{type(network).__name__} failed on a batch of images of shape {tuple(probe.shape)}: {error} "
                "If it takes another size, pass image_size=."
            ) from error


def _rows(output: Any, key: Key, images: int) -> Tensor:
    outputs = main_output(output, key)
    if outputs.shape[:1] != (images,) or sum(side > 1 for side in outputs.shape[1:]) > 1:
        raise ValueError(f"Expected one row of logits for each of {images} images, but got {tuple(outputs.shape)}.")
    return outputs.reshape(images, -1)


def close(ours: Tensor, outputs: Tensor) -> bool:
    return ours.shape == outputs.shape and bool((ours - outputs).abs().max() <= TOLERANCE * outputs.abs().max())
