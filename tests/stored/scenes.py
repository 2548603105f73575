"""The models, images and runs behind the stored files. Nothing here draws from a generator that could change."""

from functools import partial

import torch
from PIL import Image
from torch import nn

from sfda_lightning import EBPR, SHOT, AaD, Classifier, CRCo, SourceModel, Views
from sfda_lightning.callbacks import CollapseGuard, Guide, LabelFreeScores
from sfda_lightning.reporting import WriteReport

CLASSES = ["back_pack", "bike", "bike_helmet"]
PIXELS = {"image_size": 16, "mean": (0.5,) * 3, "std": (0.25,) * 3}
EPOCHS = 2  # a checkpoint is of the first one's end
RECIPE = """
extends = "office31-small"
model = { name = "test_resnet", image_size = 16, pretrained = false }
source = { epochs = 1, batch_size = 8 }
adaptation = { epochs = 2, batch_size = 8 }
"""
METHODS = {
    "source": SourceModel,
    "shot": SHOT,
    "aad": AaD,
    "crco": partial(CRCo, queue_size=12),
    "crco-aad": partial(CRCo, baseline="aad", queue_size=12),
    "ebpr": EBPR,
    "shot-uneven": partial(SHOT, prior={"back_pack": 3, "bike": 1, "bike_helmet": 1}, optimizer="relative"),
    "shot-listed": partial(SHOT, prior=["back_pack", "bike"]),
    "shot-open": partial(SHOT, setting="open"),
    "shot-guided": lambda model, **options: SHOT(model, guide=Guide("test_resnet", 8), **options),
    "shot-watched": SHOT,
}


def watchers(name, folder):
    """The optional callbacks, which keep state too."""
    return [LabelFreeScores(), CollapseGuard(), WriteReport(folder / "report.html")] if name == "shot-watched" else []


def method(name, model, **options):
    """Its views draw nothing at random, so that a resumed run can be compared with the stored end of the whole one."""
    return METHODS[name](model, seed=0, **{"views": CentreViews()} | options)


class CentreViews(Views):
    def weak(self, images, size):
        return self.test(images, size)

    def strong(self, images, size):
        return self.test(images, size) ** 2


def pattern(*shape, step=7, period=23):
    """Values in 0..1 that repeat, and so compress."""
    return (torch.arange(torch.Size(shape).numel()) * step % period / period).view(shape)


def network():
    body = [nn.Conv2d(3, 6, 3, 2), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(6, 3))


def load_model(folder):
    return Classifier.load(folder / "custom.safetensors", module=network())


def write_images(folder):
    """Eight tinted squares of each class, as BMP files, whose size is the same under any Pillow."""
    for number in range(24):
        tint = 0.3 * torch.eye(3)[number % 3] + 0.35 * pattern(3, step=number * 5 + 1, period=29)
        pixels = 255 * (tint + 0.3 * pattern(18, 18, 3, step=number + 1, period=31))
        (folder / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.byte().numpy()).save(folder / CLASSES[number % 3] / f"{number:02}.bmp")
    return folder
