"""A tree of `<domain>/<class>/` folders, and the source models that the benchmarks train on it."""

from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch

from sfda_lightning import Classifier, SourceModel, Views
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.hardware import fast_precision

QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}


@dataclass(frozen=True)
class Source:
    """How a source model is trained."""

    backbone: str = "resnet18.tv_in1k"
    image_size: int = 112
    epochs: int = 10
    flip: bool = False
    holdout: float = 0.0


# By the name of the source domain, or else of its tree. Office-31's are the small protocol's.
SOURCES = {
    "amazon": Source(epochs=10, flip=True, holdout=0.1),
    "dslr": Source(epochs=20, flip=True, holdout=0.1),
    "webcam": Source(epochs=20, flip=True, holdout=0.1),
    "sketches": Source(epochs=4, flip=True),
    "aerial": Source(epochs=5, flip=True),
    "signs": Source(image_size=56, epochs=8),
    "blood-cells": Source(image_size=84, epochs=20, flip=True),
    "digits": Source(image_size=42, epochs=8),
}


def domain(root, name, **options):
    folder = Path(root, name, "images")
    return ImageFolderDataModule(folder if folder.is_dir() else folder.parent, **options)


def trainer(model, **options):
    return L.Trainer(devices=1, precision=fast_precision(model), limit_val_batches=0, **QUIET, **options)


def source_model(root, name, source, seed, out, known=None):
    """The model of the domain's first `known` classes, or of all. It is trained once, and kept in `out`."""
    data = domain(root, name, classes=domain(root, name).classes[:known], holdout=source.holdout)
    settings = "-".join(map(str, [*vars(source).values(), len(data.classes), seed]))
    path = out / "sources" / f"{root.name}-{name}-{settings}.safetensors"
    if not path.exists():
        torch.manual_seed(seed)
        model = Classifier.from_timm(
            source.backbone, data.classes, source.image_size, pretrained="." in source.backbone
        )
        module = SourceModel(model, views=Views(flip=source.flip), seed=seed)
        trainer(model, max_epochs=source.epochs).fit(module, data)
        module.model.save(path)
    return Classifier.load(path)
