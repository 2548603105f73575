"""Small models, images and outputs for the report's tests."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from sfda_lightning import SHOT, Classifier, Outputs
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.reporting import Report

SIDE = 8


def classifier(classes=("cat", "dog", "owl")):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 6), nn.ReLU(), nn.Linear(6, len(classes)))
    return Classifier.wrap(network, classes, image_size=SIDE, resize=SIDE, mean=[0.5] * 3, std=[0.25] * 3)


def noise(count=24, **options):
    images = torch.rand(count, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    return DatasetDataModule([(image, at % 3) for at, image in enumerate(images)], batch_size=8, **options)


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 2, "num_sanity_val_steps": 0} | quiet | options)


def outputs(predictions, classes):
    """Outputs with these predictions, each more certain than the one before."""
    logits = F.one_hot(torch.tensor(predictions), classes) * torch.linspace(1, 3, len(predictions))[:, None]
    return Outputs(torch.arange(len(logits)), logits.clone(), logits)


def greys(labels, method):
    """Image n is a flat grey of brightness 10 n."""
    images = [torch.full((3, SIDE, SIDE), 10 * at % 256, dtype=torch.uint8) for at in range(len(labels))]
    data = DatasetDataModule(list(zip(images, labels, strict=True)))
    data.bind(method.model, method.setting)
    return data


def report(before, after, labels=None, method=None, notes=()):
    method = method or SHOT(classifier())
    count = len(method.model.classes)
    data = greys(labels or [None] * len(before), method)
    return Report(method, data, outputs(before, count), outputs(after, count), notes)


def block(report, key):
    """The table or gallery of that key, or None."""
    blocks = (block for section in report.sections for block in section.blocks)
    return next((block for block in blocks if getattr(block, "key", None) == key), None)
