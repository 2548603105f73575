"""The layers that follow the backbone."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDE_NECK = 1024


class WeightNormLinear(nn.Module):
    """A linear layer whose rows have a learnt length, `weight_g`, and direction, `weight_v`.

    Of torch's two `weight_norm`s, one cannot be deep-copied and the other cannot be pickled.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        start = nn.Linear(in_features, out_features).weight.detach()
        self.weight_g = nn.Parameter(start.norm(dim=1, keepdim=True))
        self.weight_v = nn.Parameter(start)
        self.bias = nn.Parameter(torch.zeros(out_features))

    @property
    def weight(self) -> Tensor:
        return self.weight_g * F.normalize(self.weight_v, dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def bottleneck(in_features: int, out_features: int, wide_neck: bool = False, batch_norm: bool = True) -> nn.Sequential:
    """Linear and BatchNorm; with `wide_neck`, after the two 1024-wide layers of CRCo's ViT."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if wide_neck:
        layers["neck"] = nn.Sequential(
            _xavier_linear(in_features, WIDE_NECK),
            nn.BatchNorm1d(WIDE_NECK),
            nn.ReLU(),
            nn.Dropout(0.5),
            _xavier_linear(WIDE_NECK, WIDE_NECK),
            nn.ReLU(),
            nn.Dropout(0.5),
        )
    layers["linear"] = _xavier_linear(WIDE_NECK if wide_neck else in_features, out_features)
    if batch_norm:
        layers["norm"] = nn.BatchNorm1d(out_features)
    return nn.Sequential(layers)


def _xavier_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def convolutions(network: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]


def is_convolutional(network: nn.Module) -> bool:
    """A transformer's one convolution, its patch embedding, does not count."""
    return len(convolutions(network)) > 1
