"""Tiny networks with each kind of ending."""

import torch
from torch import nn
from torch.nn import functional as F

PIXELS = {"image_size": 8, "mean": 0.5, "std": 0.25}
IMAGES = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(1))
NORMALISED = 4 * IMAGES - 2


def names(count):
    return list("abcdefgh"[:count])


class Cosine(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs))

    def forward(self, features):
        return 10 * F.linear(F.normalize(features), F.normalize(self.weight))


class Net(nn.Module):
    """`ends(logits(maps))`, where `logits` may use any of the heads."""

    def __init__(self, logits, ends=None, outputs=4, channels=3):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(channels, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 5, 3, 2))
        self.fc, self.second = nn.Linear(5, outputs), nn.Linear(5, outputs, bias=False)
        self.point, self.wide = nn.Conv2d(5, outputs, 1), nn.Conv2d(5, outputs, 2)
        self.norm = nn.BatchNorm1d(outputs)
        self.kind, self.ends = logits, ends
        self.eval()

    def logits(self, images):
        return HEADS[self.kind](self, 5 * self.body(images))

    def forward(self, images):
        return ENDS[self.ends](self.logits(images))


HEADS = {
    "linear": lambda net, maps: net.fc(maps.mean((2, 3))),
    "temperature": lambda net, maps: net.fc(maps.mean((2, 3))) / 0.7,
    "two heads": lambda net, maps: (net.fc(maps.mean((2, 3))) + net.second(maps.amax((2, 3)))) / 2,
    "tokens": lambda net, maps: net.fc(maps.flatten(2).mT).mean(1),
    "pool, convolution": lambda net, maps: net.point(F.adaptive_avg_pool2d(maps, 1)).flatten(1),
    "convolution, pool": lambda net, maps: F.avg_pool2d(net.point(maps), 2).flatten(1),
    "convolution, relu": lambda net, maps: net.point(maps).relu_().mean((2, 3)),
    "convolution, max": lambda net, maps: net.point(maps).amax((2, 3)),
    "wide convolution": lambda net, maps: net.wide(maps).flatten(1),
    "batch norm": lambda net, maps: net.norm(net.fc(maps.mean((2, 3)))),
}
NOT_LINEAR = list(HEADS)[6:]
ENDS = {
    None: lambda logits: logits,
    "softmax": lambda logits: F.softmax(logits, dim=1),
    "log softmax": lambda logits: F.log_softmax(logits, dim=1),
    "sigmoid": torch.sigmoid,
    "flat": lambda logits: logits.view(-1),
    "squeezed sigmoid": lambda logits: (1 / (1 + (-logits).exp())).squeeze(),
    "log sigmoid": F.logsigmoid,
    "maps": lambda logits: logits[:, :, None, None],
}
