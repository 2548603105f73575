import csv

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from sfda_lightning import adapt
from sfda_lightning.data.decoding import resized
from sfda_lightning.models import Classifier
from sfda_lightning.views import Views
from tests.toy_guide import Reads

PIXELS = {"image_size": 16, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
RANDOM = np.random.default_rng(0)
PHOTOS = [
    Image.fromarray(RANDOM.integers(0, 256, (3, 3, 3), np.uint8)).resize(size, Image.Resampling.NEAREST)
    for size in [(40, 40), (43, 40), (45, 40), (47, 40), (40, 42), (40, 47), (40, 61), (90, 40)]
]


def resnet(labels=6, **options):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=labels, **options)
    return transformers.ResNetForImageClassification(config)


def distilled():
    config = transformers.DeiTConfig(**TRANSFORMER, intermediate_size=8, num_labels=6, initializer_range=0.3)
    return transformers.DeiTForImageClassificationWithTeacher(config)


def new_head():
    network = resnet(10)
    network.classifier[1] = nn.Linear(8, 6)
    return network


def wrap(network, classes="abcdef", **settings):
    return Classifier.wrap(network, list(classes), **PIXELS | settings)


def crops(model):
    pixels = torch.stack([resized(photo, model.preprocessing) for photo in PHOTOS])
    return Views().test(pixels, model.preprocessing.image_size)


def exported(model, folder):
    model.export_huggingface(folder)
    return transformers.pipeline("image-classification", str(folder), device="cpu")


def assert_same_probabilities(model, folder):
    answers = exported(model, folder)(PHOTOS, top_k=len(model.classes))
    scores = [[{each["label"]: each["score"] for each in answer}[name] for name in model.classes] for answer in answers]
    torch.testing.assert_close(torch.tensor(scores), model(crops(model)).softmax(1), rtol=0, atol=5e-3)


@pytest.mark.parametrize("make", [resnet, distilled, new_head, lambda: resnet(num_channels=1)])
def test_after_a_cut_an_absent_class_and_a_file(make, tmp_path):
    model = wrap(make()).keep({"猫": "f", "b": "b", "c": "c", "a": "a"})
    model.absent = ["c"]
    model.save(tmp_path / "model")
    assert_same_probabilities(Classifier.load(tmp_path / "model"), tmp_path / "new" / "folder")


def test_the_pipeline_gives_the_classes_in_predictions_csv(tmp_path, write_photos):
    photos, quiet = write_photos(tmp_path / "photos"), {"accelerator": "cpu", "enable_progress_bar": False}
    model = wrap(resnet()).keep({"x": ["a", "b"], "y": ["c", "d"]})
    adapted = adapt(model, photos, tmp_path / "out", guide=None, epochs=6, prior="uniform", trainer_options=quiet).model
    pipeline = exported(adapted, tmp_path / "folder")
    with (tmp_path / "out" / "predictions.csv").open(encoding="utf-8-sig") as file:
        expected = {str(photos / row[0]): row[1] for row in list(csv.reader(file))[1:]}
    assert set(expected.values()) == {"x", "y"}
    assert {path: pipeline(path)[0]["label"] for path in expected} == expected


def test_one_label_becomes_two(tmp_path):
    network = resnet(1, id2label={0: "fake"}, problem_type="multi_label_classification")
    model = Classifier.wrap(network, **PIXELS)
    assert model.classes == ["not fake", "fake"]
    assert_same_probabilities(model, tmp_path)
    with pytest.raises(ValueError, match="another order"):
        wrap(network, ["fake", "real"])


def test_transformers_shell_around_a_timm_network(tmp_path):
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=6)
    assert_same_probabilities(wrap(transformers.TimmWrapperForImageClassification(config)).keep(["e", "a"]), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"resize": 16},
        {"resize": 19, "interpolation": "bicubic"},
        {"resize": 21, "interpolation": "lanczos"},
        {"resize": 20, "keep_aspect": True},
        {"image_size": (16, 8), "resize": (18, 12)},
    ],
)
def test_the_processor_gives_our_pixels_and_is_read_back(settings, tmp_path):
    model = wrap(resnet(), **settings)
    pipeline = exported(model, tmp_path)
    pixels = pipeline.image_processor(PHOTOS, return_tensors="pt")["pixel_values"] * model.std + model.mean
    torch.testing.assert_close(pixels, crops(model), rtol=0, atol=2.1 / 255)
    again = Classifier.wrap(pipeline.model)
    assert again.classes == model.classes
    assert again.preprocessing.resize == model.preprocessing.resize


@pytest.mark.parametrize(("members", "error"), [(2, 0.005), (3, 0.02), (4, 0.04), (5, 0.08)])
def test_a_merged_classs_best_row_has_its_logit(members, error, tmp_path):
    model = wrap(resnet()).keep({"merged": list("abcde"[:members]), "other": "f"})
    model.absent = ["other"]
    network, features = exported(model, tmp_path).model, torch.randn(500, 8) * torch.linspace(0, 8, 500)[:, None]
    best, rows = network.classifier(features).max(1)
    assert {network.config.id2label[row] for row in rows.tolist()} == {"merged"}
    assert (best - model.classify(features)[:, 0]).abs().max() < error


def test_an_adapted_merged_class_is_one_label_with_its_probability(tmp_path, write_photos, no_report):
    source = wrap(resnet(8), "abcdefgh").keep({"red": list("abcdef"), "green": "g", "blue": "h"})
    model = adapt(source, write_photos(tmp_path / "photos"), tmp_path / "out", guide=Reads(), epochs=3).model
    network, features = exported(model, tmp_path / "folder").model, torch.randn(50, 8)
    assert list(network.config.id2label.values()) == ["red", "green", "blue"]
    assert torch.allclose(network.classifier(features), model.cpu().classify(features), atol=1e-3)


def test_a_cut_network_knows_its_labels():
    network = wrap(resnet()).keep({"x": ["c", "a"], "y": "b"}).unwrap()
    assert network.config.id2label == {0: "x", 1: "x", 2: "y"}
    assert network(pixel_values=torch.rand(3, 3, 16, 16)).logits.shape == (3, 2)


def changed():
    network = resnet()
    network.resnet.embedder.embedder.activation = nn.Tanh()
    return network


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wrap(timm.create_model("test_resnet", num_classes=6)), "wrapped from transformers"),
        (lambda: Classifier.from_timm("test_resnet", ["a", "b"], pretrained=False), "wrapped from transformers"),
        (lambda: wrap(changed()), "config cannot record"),
        (lambda: wrap(resnet(7), "abcdefg").keep({"x": list("abcdef"), "y": "g"}), "merges 6 classes"),
    ],
)
def test_what_cannot_go_back_says_why(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        make().export_huggingface(tmp_path / "folder")
    assert not any(tmp_path.iterdir())


def test_nothing_is_overwritten_or_left_half_written(tmp_path, monkeypatch):
    model = wrap(resnet())
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="new or empty"):
            model.export_huggingface(taken)
    monkeypatch.setattr("pathlib.Path.chmod", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.export_huggingface(tmp_path / "folder")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
