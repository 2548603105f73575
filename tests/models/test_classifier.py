import copy
import pickle

import pytest
import torch
from torch import nn

from sfda_lightning.models import Classifier, Preprocessing
from sfda_lightning.models.layers import WeightNormLinear

CLASSES = ["cat", "dog", "owl"]


def tiny(name="test_resnet", **options):
    return Classifier.from_timm(name, CLASSES, 32, pretrained=False, **options).eval()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "mobilenetv3_small_050"])
def test_logits_are_the_head_of_the_bottleneck_of_the_encoded_normalised_image(name):
    model, images = tiny(name, mean=(0.1, 0.2, 0.3), std=(0.5, 0.25, 2)), torch.rand(2, 3, 32, 32)
    red, green, blue = images.unbind(1)
    features = model.bottleneck(model.encoder(torch.stack([(red - 0.1) * 2, (green - 0.2) * 4, (blue - 0.3) / 2], 1)))
    assert features.shape == (2, 256)
    torch.testing.assert_close(model.features(images), features)
    torch.testing.assert_close(model(images), features @ model.head.weight.T + model.head.bias)


def test_preprocessing_follows_the_backbone():
    resnet = Classifier.from_timm("resnet10t", CLASSES, 112, pretrained=False)
    assert resnet.preprocessing == Preprocessing(112, 128, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    vit = Classifier.from_timm("test_vit", CLASSES, pretrained=False)
    assert vit.preprocessing == Preprocessing(160, 183, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def test_the_tag_of_pretrained_weights_is_resolved(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *args, **kwargs: None)
    assert Classifier.from_timm("test_resnet", CLASSES).weights_tag == "test_resnet.r160_in1k"
    assert tiny().weights_tag is None


@pytest.mark.parametrize(("name", "expected"), [("test_resnet", True), ("test_vit", False)])
def test_only_convolutional_networks_run_channels_last(name, expected):
    model, seen = tiny(name), []
    first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_pre_hook(lambda layer, inputs: seen.extend([layer.weight, inputs[0]]))
    model(torch.rand(2, 3, 32, 32))
    assert [tensor.is_contiguous(memory_format=torch.channels_last) for tensor in seen] == [expected, expected]


def test_only_the_encoder_runs_in_mixed_precision():
    model, encoded = tiny(), []
    model.encoder.register_forward_hook(lambda layer, inputs, output: encoded.append(output))
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(torch.rand(2, 3, 32, 32))
    assert encoded[0].dtype == torch.bfloat16
    assert torch.equal(logits, model.head(model.bottleneck(encoded[0].float())))


def test_weight_norm_by_hand():
    head = WeightNormLinear(2, 2)
    state = {"weight_g": [[10.0], [2]], "weight_v": [[3.0, 4], [0, -7]], "bias": [1.0, 0]}
    head.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    torch.testing.assert_close(head(torch.tensor([[1.0, 2]])), torch.tensor([[23.0, -4]]))


def test_a_model_in_training_can_be_copied_and_pickled():
    model, images = tiny(), torch.rand(2, 3, 32, 32)
    model(images).sum().backward()
    assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(model)))(images), model(images))


def test_wide_neck():
    layers = tiny("test_vit", wide_neck=True, bottleneck=8).bottleneck.modules()
    assert [layer.out_features for layer in layers if isinstance(layer, nn.Linear)] == [1024, 1024, 8]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(2, 3, 32, 32, dtype=torch.uint8), "255"),
        (torch.zeros(2, 3, 37, 37), r"\(B, 3, 32, 32\)"),
        (torch.zeros(3, 32, 32), "batch"),
    ],
)
def test_wrong_images_are_refused(images, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tiny()(images)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": ["a"]}, "at least two"),
        ({"classes": ["a", "b", "a"]}, r"repeated \['a'\]"),
        ({"classes": ["a", " "]}, "non-empty"),
        ({"classes": 31}, "list of names"),
        ({"classes": "abc"}, "list of names"),
        ({"classes": {"a", "b"}}, "order"),
        ({"name": "resnet19"}, "list_models"),
        ({"image_size": 0}, "image_size"),
        ({"image_size": (3, 32, 32)}, "one integer or"),
        ({"mean": (124, 116, 104)}, "255"),
        ({"mean": (0.5, 0.5)}, "three numbers"),
        ({"std": (1, 0, 1)}, "positive"),
        ({"bottleneck": 0}, "width"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Classifier.from_timm(**{"name": "test_resnet", "classes": CLASSES, "pretrained": False} | arguments)
