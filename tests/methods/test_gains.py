"""Every method, and `adapt`, makes a model more accurate on images with a colour cast."""

from functools import partial

import pytest
import torch
from torch.utils.data import TensorDataset

from sfda_lightning import EBPR, NRC, SHOT, AaD, AdaBN, AdaContrast, Consensus, CRCo, Tent, Views, adapt
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.testing.toys import CLASSES, SIZE, FixedViews, quiet_trainer, toy_images, toy_model
from tests.toy_guide import Reads, guided

CLEAR, LABELS = toy_images(96, noise=0.1)
IMAGES = (CLEAR + torch.tensor([80, 0, 0])[:, None, None]).clamp(max=255).byte()
METHODS = {kind.__name__: kind for kind in (SHOT, AaD, NRC, CRCo, EBPR, AdaContrast)}
METHODS |= {"CRCo on AaD": partial(CRCo, baseline="aad"), "Consensus": partial(guided, Consensus)}


def accuracy(model):
    return float((model.cpu()(Views().test(IMAGES, SIZE)).argmax(1) == LABELS).float().mean())


def gain(make, kind):
    # The strong view would change the colours, which are the classes here.
    method = make(toy_model(kind), prior="uniform", seed=0, views=FixedViews())
    quiet_trainer(max_epochs=5, limit_val_batches=0).fit(
        method, DatasetDataModule(TensorDataset(IMAGES), batch_size=24)
    )
    return accuracy(method.model) - accuracy(toy_model(kind))


@pytest.mark.parametrize("name", METHODS)
def test_a_methods_loss_gains(name):
    # The ViT has no BatchNorm, whose statistics would gain whatever the loss.
    assert gain(METHODS[name], "vit") > 0.1


@pytest.mark.parametrize("make", [AdaBN, Tent])
def test_new_statistics_gain(make):
    assert gain(make, "resnet") > 0.1


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_adapt_gains(kind, tmp_path):
    result = adapt(toy_model(kind), TensorDataset(IMAGES), tmp_path, guide=Reads())
    assert result.model.classes == CLASSES and accuracy(result.model) - accuracy(toy_model(kind)) > 0.1
