"""Putting a wrapped network together again, with the classes that its Classifier has now."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.models import adapters, heads
from sfda_lightning.models.architecture import Architecture
from sfda_lightning.models.endings import ENDINGS, Key, main_output, with_main_output
from sfda_lightning.models.headless import Headless, computed_tensors, private_copy


class Regroup:
    """A forward hook that does to a network's output what its last layers cannot: merging classes, above all."""

    def __init__(self, ending: str, groups: heads.Groups, offsets: Tensor, key: Key) -> None:
        self.ending, self.merge, self.offsets, self.key = ending, heads.Merge(groups), offsets, key

    def __call__(self, _network: nn.Module, inputs: Any, output: Any) -> Any:
        old, ending = main_output(output, self.key), ENDINGS[self.ending]
        logits = ending.undo(old.reshape(len(inputs[0]) if inputs else len(old), -1).float())
        new = self.merge.to(logits.device)(heads.two_sided(logits.T).T) + self.offsets.to(logits.device)
        new = ending.apply(new.diff()).view_as(old) if logits.shape[1] == 1 else ending.apply(new)
        return with_main_output(output, new.to(old.dtype), self.key)


def last_layers(head: nn.Module) -> list[Any]:
    """The layers in a head that came from the network."""
    head = heads.whole(head)
    return list(head.layers) if isinstance(head, heads.Joined | heads.PassedOn) else [head]


def unwrap(encoder: Headless, head: nn.Module, layout: Architecture, classes: list[str], offsets: Tensor) -> nn.Module:
    layers, offsets = last_layers(head), offsets.cpu()
    outputs = heads.widths(layers[0])[0]
    groups, ending = layout.groups(len(classes)), layout.ending or "logits"
    if not (layout.kept or offsets.any()):
        return adapters.merged(encoder.joined(layers))
    rows, owners, shifts = rows_of(head, groups, offsets)
    if not layout.is_linear or outputs == 1 or not (layout.ending or _survives_cut(layers[0], rows, shifts)):
        network = adapters.merged(encoder.joined(layers))
        network.register_forward_hook(Regroup(ending, groups, offsets, layout.output_key))
        return network
    layers = [cut(layer, rows, factor * shifts) for layer, factor in zip(layers, layout.bias_factors, strict=True)]
    network = adapters.merged(encoder.joined(layers))
    if layout.kept:
        relabel(network, outputs, [classes[owner] for owner in owners])
    if len(owners) > len(classes):
        regrouped = [[row for row, its in enumerate(owners) if its == owner] for owner in range(len(classes))]
        network.register_forward_hook(Regroup(ending, regrouped, torch.zeros(len(classes)), layout.output_key))
    return network


@torch.no_grad()
def rows_of(head: nn.Module, groups: heads.Groups, offsets: Tensor) -> tuple[list[int], list[int], Tensor]:
    """The rows that these classes need, the class of each, and what its bias gains. Tied members need one row."""
    needed = [group[:1] if len(group) > 1 and heads.tied(heads.whole(head), group) else group for group in groups]
    owners = [owner for owner, group in enumerate(needed) for _ in group]
    gains = torch.tensor([math.log(len(groups[owner]) / len(needed[owner])) for owner in owners])
    return [row for group in needed for row in group], owners, offsets.cpu()[owners] + gains


@torch.no_grad()
def cut(layer: Any, rows: Sequence[int], offsets: Tensor) -> nn.Module:
    """A copy of a last layer with only these rows, and with `offsets` added to its bias."""
    layer, outputs = copy.deepcopy(layer, computed_tensors(layer)), heads.widths(layer)[0]
    for tensor in [*layer.parameters(), *layer.buffers()]:
        if tensor.shape[:1] == (outputs,):
            tensor.data, tensor.grad = tensor[list(rows)], None
    setattr(layer, "out_channels" if isinstance(layer, nn.Conv2d) else "out_features", len(rows))
    if offsets.any():
        layer.bias = nn.Parameter(layer.bias + offsets.to(layer.bias))
    return layer


@torch.no_grad()
def _survives_cut(layer: Any, rows: list[int], offsets: Tensor) -> bool:
    """Whether `cut` does what it should. A cosine head ignores its bias, and spectral norm depends on all rows."""
    whole = private_copy(layer)
    features = torch.randn(4, heads.widths(whole)[1], generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", enabled=False):
        expected = whole(features)[:, rows] + offsets
        try:
            return torch.allclose(cut(whole, rows, offsets)(features), expected, rtol=1e-4, atol=1e-4)
        except RuntimeError:  # it has a tensor that should not have been cut, or one more that should
            return False


def relabel(network: Any, outputs: int, labels: list[str]) -> None:
    """Update what timm, torchvision and transformers record of last layers that had `outputs` rows."""
    for layer in network.modules():
        for name in ("num_classes", "num_labels"):
            if vars(layer).get(name) == outputs:
                setattr(layer, name, len(labels))
    if hasattr(getattr(network, "config", None), "id2label"):
        network.config.id2label = dict(enumerate(labels))
        network.config.label2id = {label: index for index, label in enumerate(labels)}
