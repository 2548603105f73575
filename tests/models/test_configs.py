import pytest
import timm
import transformers
from torch import nn
from torchvision.models import ResNet50_Weights

from sfda_lightning.models import Classifier, Preprocessing

CLASSES = ["cat", "dog", "owl"]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
SETTINGS = {"image_size": 32, "mean": HALF[0], "std": HALF[1]}
V2 = ResNet50_Weights.IMAGENET1K_V2


def preprocessing(network=None, **arguments):
    network = network or nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3))
    return Classifier.wrap(network, CLASSES, **arguments).preprocessing


def hugging_face(**labels):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], **labels)
    return transformers.ResNetForImageClassification(config)


def test_nothing_is_guessed():
    with pytest.raises(ValueError, match=r"does not record its image_size, mean, std\..*weights="):
        preprocessing()
    with pytest.raises(ValueError, match=r"does not record its std\."):
        preprocessing(image_size=32, mean=HALF[0])


def test_from_the_caller():
    assert preprocessing(**SETTINGS) == Preprocessing(32, 37, *HALF)
    assert preprocessing(**SETTINGS, resize=32, keep_aspect=True) == Preprocessing(32, 32, *HALF, keep_aspect=True)
    with pytest.raises(ValueError, match="at least the crop"):
        preprocessing(**SETTINGS, resize=30)


def test_from_timm_with_overrides():
    network = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay={"interpolation": "bicubic"})
    assert preprocessing(network, image_size=160) == Preprocessing(160, 168, *HALF, "bicubic", True)
    changed = preprocessing(network, image_size=80, std=IMAGENET[1], keep_aspect=False)
    assert changed == Preprocessing(80, 84, HALF[0], IMAGENET[1], "bicubic", False)
    assert preprocessing(timm.create_model("test_vit", num_classes=3, img_size=32)).image_size == 32


@pytest.mark.parametrize("weights", [V2, V2.transforms, V2.transforms()])
def test_from_torchvision(weights):
    assert preprocessing(weights=weights) == Preprocessing(224, 232, *IMAGENET, "bilinear", True)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ViT", {}, Preprocessing(224, 224, *HALF)),
        ("ViT", {"do_normalize": False}, Preprocessing(224, 224, (0, 0, 0), (1, 1, 1))),
        ("ViT", {"size": {"height": 64, "width": 32}}, Preprocessing((64, 32), (64, 32), *HALF)),
        ("ViT", {"image_mean": [0.1], "image_std": [0.3]}, Preprocessing(224, 224, (0.1,) * 3, (0.3,) * 3)),
        ("DeiT", {}, Preprocessing(224, 256, *HALF, "bicubic")),
        ("ConvNext", {"resample": 3}, Preprocessing(384, 384, *HALF, "bicubic")),
        ("ConvNext", {"size": {"shortest_edge": 224}, "resample": 3}, Preprocessing(224, 256, *HALF, "bicubic", True)),
        ("PoolFormer", {}, Preprocessing(224, 248, *IMAGENET, "bicubic", True)),
    ],
)
def test_from_a_processor(name, options, expected):
    assert preprocessing(processor=getattr(transformers, f"{name}ImageProcessor")(**options)) == expected


def test_a_processor_that_swaps_channels_is_refused():
    with pytest.raises(ValueError, match="does more than"):
        preprocessing(processor=transformers.MobileViTImageProcessor(size={"shortest_edge": 288}))


def test_the_processor_is_found_beside_the_model(tmp_path):
    hugging_face(num_labels=3).save_pretrained(tmp_path)
    network = transformers.ResNetForImageClassification.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no image processor"):
        preprocessing(network)
    transformers.ViTImageProcessor(size={"height": 48, "width": 48}).save_pretrained(tmp_path)
    assert preprocessing(network) == Preprocessing(48, 48, *HALF)
    assert str(tmp_path) not in Classifier.wrap(network, CLASSES).describe()


def test_classes_come_from_real_labels_only():
    network = hugging_face(id2label={2: "crane", 0: "crane", 1: "owl"})
    assert Classifier.wrap(network, **SETTINGS).classes == ["crane (0)", "owl", "crane (2)"]
    with pytest.raises(ValueError, match="Pass classes="):
        Classifier.wrap(hugging_face(num_labels=3), **SETTINGS)
    with pytest.raises(ValueError, match="another order"):
        Classifier.wrap(hugging_face(id2label={0: "owl", 1: "cat", 2: "dog"}), CLASSES, **SETTINGS)
