"""Solid-colour images, and the least that a DataModule needs of a module."""

from types import SimpleNamespace

import lightning as L
import torch
from PIL import Image

from sfda_lightning.models.preprocessing import Preprocessing


def preprocessing(side=4, **options):
    return Preprocessing(side, side, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), **options)


def model(classes, side=4):
    return SimpleNamespace(classes=list(classes), preprocessing=preprocessing(side))


def plant(root, *paths):
    """Image n is the grey n all over, so its pixels say which file it is."""
    for grey, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 5), (grey,) * 3).save(root / path, "BMP")
    return root


def solid(count):
    """Like `plant`, as one tensor."""
    return torch.arange(count, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 4, 4).clone()


def everything(data):
    return data.scoring_images[list(range(len(data.paths)))]


def labels_by_path(data, classes, setting="closed"):
    data.bind(model(classes), setting)
    return dict(zip(data.paths, data.scoring_images.labels.tolist(), strict=True))


def greys(batch):
    return batch.images[:, 0, 0, 0].tolist()


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **quiet, **options)


class Recorder(L.LightningModule):
    """Notes which greys each stage sees."""

    seed = 0
    setting = "closed"

    def __init__(self, classes=(), side=4):
        super().__init__()
        self.model = model(classes, side)
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.validated, self.tested = [], [], []

    def training_step(self, batch, index):
        self.trained += greys(batch)
        return self.weight**2

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            self.validated += greys(batch)

    def test_step(self, batch, index):
        self.tested += greys(batch)

    def predict_step(self, batch, index):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
