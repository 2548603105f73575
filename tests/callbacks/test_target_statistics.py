"""BatchNorm takes the target's statistics before the first labels."""

import copy

import pytest
import torch
from lightning import Callback
from torch.testing import assert_close

from sfda_lightning import EBPR, SHOT
from sfda_lightning.callbacks import CentroidLabels, Watcher
from tests.methods import tiny

ALL_AT_ONCE = tiny.IMAGES


def shifted(kind=SHOT, **arguments):
    """A method whose source statistics do not suit the images."""
    method = tiny.build(kind, **{"target_statistics": True} | arguments)
    method.model.encoder.bn1.running_mean += 0.5
    return method


class FirstStep(Callback):
    def on_before_zero_grad(self, trainer, method, optimizer):
        self.labels = method.labels.labels.clone()


def under_own_statistics(model):
    model = copy.deepcopy(model).train()
    for layer in model.modules():
        if hasattr(layer, "momentum"):
            layer.momentum = 1.0
    model(tiny.centre_crops())
    return model.eval()


@torch.no_grad()
def centroid_labels(model):
    features = model.features(tiny.centre_crops())
    return CentroidLabels().label(tiny.target(features, model.classify(features)))


def test_the_first_labels_are_those_under_the_targets_statistics():
    method, first = shifted(), FirstStep()
    expected = centroid_labels(under_own_statistics(method.model))
    assert not expected.equal(centroid_labels(method.model))
    tiny.fit(method, 1, [first], tiny.data(batch_size=ALL_AT_ONCE))
    assert first.labels.cpu().equal(expected)
    assert {layer.momentum for layer in method.model.modules() if hasattr(layer, "momentum")} == {0.1}


@pytest.mark.parametrize("kind", [SHOT, EBPR])
def test_a_watcher_still_sees_the_source_model(kind):
    class Source(Watcher):
        role = "watcher"

        def refresh(self, target, method=None):
            self.logits = target.logits

        def review(self, target, method):
            return {}

    method, watcher = shifted(kind), Source()
    expected = method.model(tiny.centre_crops()).detach()
    tiny.fit(method, 1, [watcher])
    assert_close(watcher.logits.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_an_uneven_target_keeps_the_sources_statistics():
    method = tiny.build(EBPR, prior={"a": 50, "b": 1, "c": 1, "d": 1})
    before = method.model.encoder.bn1.running_mean.clone()
    assert tiny.fit(method, 2).model.encoder.bn1.running_mean.cpu().equal(before)


def test_a_method_without_labels_takes_them_too():
    method = shifted(label_weight=0)
    expected = under_own_statistics(method.model).encoder.bn1.running_mean
    tiny.fit(method, 1, datamodule=tiny.data(batch_size=ALL_AT_ONCE))
    assert_close(method.model.encoder.bn1.running_mean.cpu(), expected, atol=0.05, rtol=0)
