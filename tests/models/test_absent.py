import copy
import json

import onnxruntime
import pytest
import torch
from torch import nn

from sfda_lightning.models import Classifier

CLASSES = ["cat", "dog", "owl"]
IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(1))


def sees_only_owls(bias=True):
    network = nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.Flatten(), nn.Sigmoid(), nn.Linear(8, 3, bias=bias))
    network[3].weight.data[2] = 5
    return Classifier.wrap(network, CLASSES, image_size=32, mean=(0, 0, 0), std=(1, 1, 1))


def test_absent_classes_have_no_probability_and_can_be_given_back():
    model = sees_only_owls()
    before, state, description = model(IMAGES), copy.deepcopy(model.state_dict()), model.describe()
    assert model.absent == []
    assert model.allowed.tolist() == [True] * 3
    assert before.argmax(1).tolist() == [2] * 4

    model.absent = ["owl"]
    assert model.allowed.tolist() == [True, True, False]
    assert torch.equal(model(IMAGES)[:, :2], before[:, :2])
    assert not model(IMAGES).softmax(1)[:, 2].any()
    assert copy.deepcopy(model).half()(IMAGES).log_softmax(1).isfinite().all()
    assert copy.deepcopy(model).to("meta").allowed.is_meta
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    model.absent = []
    assert torch.equal(model(IMAGES), before)
    assert model.describe() == description


def test_absent_classes_are_in_order_and_follow_a_renaming():
    model = sees_only_owls()
    model.absent = {"owl", "cat"}
    model.classes = ["chat", "chien", "hibou"]
    assert model.absent == ["chat", "hibou"]


@pytest.mark.parametrize(
    ("absent", "message"), [("owl", "list of class names"), (["fox"], "fox"), ([2], r"\[2\]"), (CLASSES, "every class")]
)
def test_bad_names(absent, message):
    model = sees_only_owls()
    with pytest.raises((TypeError, ValueError), match=message):
        model.absent = absent
    assert model.absent == []


def test_only_a_file_with_absent_classes_has_version_2(tmp_path):
    model = sees_only_owls()
    plain = json.loads(model.describe())
    assert plain["format_version"] == 1
    assert "absent" not in plain
    model.absent = ["owl"]
    assert json.loads(model.describe()) == plain | {"format_version": 2, "absent": ["owl"]}
    model.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model", module=model.unwrap())
    assert loaded.absent == ["owl"]
    assert torch.equal(loaded(IMAGES), model(IMAGES))


@pytest.mark.parametrize("bias", [True, False])
def test_unwrapped(bias):
    model = sees_only_owls(bias)
    before = model(IMAGES)
    model.absent = ["owl"]
    torch.testing.assert_close(model.unwrap()(IMAGES), model(IMAGES))
    model.absent = []
    assert torch.equal(model(IMAGES), before)
    assert (model.unwrap()[3].bias is not None) == bias


def test_in_onnx(tmp_path):
    model = sees_only_owls()
    model.absent = ["owl"]
    model.export_onnx(tmp_path / "model.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": IMAGES.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(IMAGES))


def test_in_shots_files(tmp_path):
    model = Classifier.from_timm("resnet18.tv_in1k", CLASSES, 32, pretrained=False).eval()
    model.absent = ["cat", "owl"]
    model.export_shot(tmp_path)
    torch.testing.assert_close(Classifier.from_shot(tmp_path, CLASSES, 32)(IMAGES), model(IMAGES))
