"""Heads that are made of other heads. Like a linear layer, each has a `weight`, classes x features, and a `bias`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sfda_lightning.models.layers import WeightNormLinear

NEVER = -1e4  # as a logit: a probability of exactly 0, yet finite, even in fp16, so that 0 * log(p) is 0

Groups = list[list[int]]  # for each class, the logits that it stands for


def widths(layer: Any) -> tuple[int, int]:
    """The outputs and inputs of a linear layer or a convolution."""
    return layer.weight.shape[0], layer.weight.shape[1] * getattr(layer, "groups", 1)


def two_sided(rows: Tensor) -> Tensor:
    """One logit z becomes -z/2 and z/2. With 0 and z, the energy of a sure negative would be that of an unknown."""
    return torch.cat([-rows, rows]) / 2 if len(rows) == 1 else rows


class Joined(nn.Module):
    """A scaled sum of linear layers and 1 x 1 convolutions, on their inputs side by side."""

    def __init__(self, layers: Sequence[nn.Module], scales: Sequence[float]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        self.scales = list(scales)

    @property
    def weight(self) -> Tensor:
        parts = [scale * layer.weight.flatten(1) for layer, scale in zip(self.layers, self.scales, strict=True)]
        return two_sided(torch.cat(parts, 1))

    @property
    def bias(self) -> Tensor:
        parts = [scale * layer.bias for layer, scale in zip(self.layers, self.scales, strict=True)]
        return two_sided(torch.stack(parts).sum(0))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class PassedOn(nn.Module):
    """For logits that are not linear in any features: the encoder appends them to its features.

    The network's last layers run in the encoder. They are held here too, so that freezing the head freezes them.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)
        self.outputs, self.inputs = widths(layers[0])[0], sum(widths(layer)[1] for layer in layers)

    @property
    def weight(self) -> Tensor:
        return two_sided(F.pad(torch.eye(self.outputs).to(self.layers[0].weight), (self.inputs, 0)))

    @property
    def bias(self) -> Tensor:
        return self.layers[0].weight.new_zeros(max(self.outputs, 2))

    def forward(self, features: Tensor) -> Tensor:
        return two_sided(features[:, self.inputs :].T).T


class Merge(nn.Module):
    """A logit for each group of logits, whose probability is in proportion to the sum of theirs."""

    members: Tensor
    padding: Tensor

    def __init__(self, groups: Groups) -> None:
        super().__init__()
        longest = max(map(len, groups))
        members = [group + group[:1] * (longest - len(group)) for group in groups]
        padding = [[0.0] * len(group) + [NEVER] * (longest - len(group)) for group in groups]
        self.register_buffer("members", torch.tensor(members), persistent=False)
        self.register_buffer("padding", torch.tensor(padding), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        return (logits[:, self.members] + self.padding).logsumexp(2)

    def mean(self, rows: Tensor) -> Tensor:
        shares = self.padding.softmax(1)
        return torch.einsum("km,km...->k...", shares, rows[self.members])


class Kept(nn.Module):
    """Some of another head's classes. A merged class's `weight` and `bias` are its members' means."""

    def __init__(self, whole: Any, groups: Groups) -> None:
        super().__init__()
        self.whole, self.groups = whole, groups
        self.merge = Merge(groups).to(whole.bias)

    @property
    def weight(self) -> Tensor:
        return self.merge.mean(self.whole.weight)

    @property
    def bias(self) -> Tensor:
        return self.merge.mean(self.whole.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.merge(self.whole(features))

    @torch.no_grad()
    def tie(self, features: Tensor) -> None:
        """Give each merged class's members one row: theirs, weighted by how often each occurs in these features.

        Equal rows get equal gradients, so the class stays linear, and a plain head can hold it.
        """
        head = self.whole
        parts = list(zip(head.layers, head.scales, strict=True)) if isinstance(head, Joined) else [(head, 1.0)]
        if not all(_has_plain_rows(layer) for layer, _ in parts):
            return
        occurring = head(features.to(head.weight)).log_softmax(1).logsumexp(0)
        for group in (group for group in self.groups if len(group) > 1):
            shares = occurring[group].softmax(0)
            shift = torch.special.entr(shares).sum() - math.log(len(group))
            for layer, scale in parts:
                row = torch.tensordot(shares, layer.weight[group], 1)
                if isinstance(layer, WeightNormLinear):
                    layer.weight_v[group], layer.weight_g[group] = row, row.norm()
                else:
                    layer.weight[group] = row
                if isinstance(layer.bias, nn.Parameter):  # the zeros that stand in for a missing bias are not saved
                    layer.bias[group] = shares @ layer.bias[group] + shift * scale / sum(it**2 for _, it in parts)


def _has_plain_rows(layer: Any) -> bool:
    is_plain = type(layer) in (nn.Linear, nn.Conv2d) and isinstance(layer.weight, nn.Parameter)
    return is_plain or isinstance(layer, WeightNormLinear)


def tied(head: Any, group: list[int]) -> bool:
    """Whether these rows of a head are one, but for rounding."""
    rows = torch.cat([head.weight[group], head.bias[group, None]], 1)
    return bool((rows - rows[0]).norm(dim=1).max() <= 1e-3 * rows[0].norm())


def whole(head: Any) -> Any:
    """The head with all the classes that it was trained on."""
    return head.whole if isinstance(head, Kept) else head
