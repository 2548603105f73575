import json
import pickle

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from sfda_lightning.models import Classifier, Preprocessing

VERSION_1 = """{
  "format_version": 1,
  "architecture": {"library": "timm", "name": "test_resnet.r160_in1k", "options": {"num_classes": 0},
                   "channels_last": true, "bottleneck": 4, "wide_neck": false, "head": null},
  "classes": ["cat", "m\\u00fcg"],
  "preprocessing": {"image_size": 32, "resize": 37, "mean": [0.5, 0.5, 0.5], "std": [0.25, 0.25, 0.25],
                    "interpolation": "bilinear", "keep_aspect": false},
  "weights_tag": "test_resnet.r160_in1k"
}"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    Classifier.from_description(VERSION_1).save(path)
    return path


@pytest.mark.parametrize(("name", "options"), [("test_resnet", {}), ("test_vit", {"wide_neck": True})])
def test_a_round_trip_is_exact_and_keeps_the_random_state(tmp_path, name, options):
    model = Classifier.from_timm(name, ["z", "<a>", "猫"], 32, pretrained=False, **options)
    images = torch.rand(4, 3, 32, 32)
    model(images)  # moves the BatchNorm statistics
    logits = model.eval()(images)
    model.compile(backend="eager")
    model.save(tmp_path / "model")
    state = torch.get_rng_state()
    loaded = Classifier.load(tmp_path / "model")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(loaded(images), logits)
    assert (loaded.classes, loaded.preprocessing, loaded.training) == (model.classes, model.preprocessing, False)
    assert [file.name for file in tmp_path.iterdir()] == ["model"]


def test_version_1_stays_readable(tmp_path):
    torch.manual_seed(0)
    backbone = timm.create_model("test_resnet", num_classes=0).eval()
    linear, g, v, bias = torch.randn(4, 96), torch.rand(2, 1), torch.randn(2, 4), torch.randn(2)
    shift, scale, offset, mean, variance = (torch.rand(4) + 0.5 for _ in range(5))
    tensors = {f"encoder.{key}": value for key, value in backbone.state_dict().items()} | {
        "bottleneck.linear.weight": linear,
        "bottleneck.linear.bias": shift,
        "bottleneck.norm.weight": scale,
        "bottleneck.norm.bias": offset,
        "bottleneck.norm.running_mean": mean,
        "bottleneck.norm.running_var": variance,
        "bottleneck.norm.num_batches_tracked": torch.tensor(7),
        "head.weight_g": g,
        "head.weight_v": v,
        "head.bias": bias,
    }
    save_file(tensors, tmp_path / "old", metadata={"sfda_lightning": VERSION_1})
    model, images = Classifier.load(tmp_path / "old"), torch.rand(2, 3, 32, 32)

    features = F.batch_norm(backbone(4 * images - 2) @ linear.T + shift, mean, variance, scale, offset)
    torch.testing.assert_close(model(images), features @ (g * v / v.norm(dim=1, keepdim=True)).T + bias)
    assert model.classes == ["cat", "müg"]
    assert model.preprocessing == Preprocessing(32, 37, (0.5,) * 3, (0.25,) * 3)
    assert json.loads(model.describe()) == json.loads(VERSION_1)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="no model file"):
        Classifier.load(tmp_path / "absent")


@pytest.mark.parametrize("length", [0, 100, -1])
def test_a_truncated_file(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="cut short"):
        Classifier.load(path)


STATE = {"weight": torch.zeros(2)}


def hugging_face_folder(path):
    path.with_name("config.json").write_text("{}")
    save_file(STATE, path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save(STATE, path), r"a state dict.*load_state_dict.*Classifier\.wrap"),
        (lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False), "a state dict"),
        (lambda path: save_file(STATE, path), "a state dict"),
        (lambda path: torch.save({"epoch": 3, "net": STATE}, path), "training checkpoint, with weights under 'net'"),
        (lambda path: torch.save({"pytorch-lightning_version": "2"}, path), "your module's load_from_checkpoint"),
        (
            lambda path: torch.save({"sfda_lightning": {"method": "AaD"}}, path),
            r"AaD.load_from_checkpoint\(path\)\.model",
        ),
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "whole network.*If you trust it"),
        (lambda path: path.write_bytes(pickle.dumps(torch.nn.Linear(2, 2))), "pickled objects"),
        (lambda path: torch.save({"pytorch-lightning_version": "2", "root": path}, path), "Lightning checkpoint"),
        (lambda path: torch.save([STATE], path), "holds a list"),
        (lambda path: torch.jit.script(torch.nn.Linear(2, 2)).save(path), "TorchScript"),
        (hugging_face_folder, "from_pretrained"),
    ],
)
def test_a_foreign_file_is_told_what_it_is(path, write, message):
    write(path)
    with pytest.raises(ValueError, match=message):
        Classifier.load(path)


@pytest.mark.parametrize(("thing", "message"), [(STATE, "state dict"), (torch.nn.Linear(2, 2), "a network")])
def test_so_is_an_object(thing, message):
    with pytest.raises(TypeError, match=rf"{message}.*Classifier\.wrap"):
        Classifier.load(thing)


@pytest.mark.parametrize(
    ("file", "message"),
    [("source_F.pt", "from_shot"), ("config.json", "from_pretrained"), ("a.safetensors", "as a.safe")],
)
def test_so_is_a_folder(tmp_path, file, message):
    (tmp_path / file).touch()
    with pytest.raises(FileNotFoundError, match=message):
        Classifier.load(tmp_path)


def test_a_missing_weight(path):
    tensors = load_file(path)
    del tensors["head.bias"]
    save_file(tensors, path.with_name("short"), metadata={"sfda_lightning": VERSION_1})
    with pytest.raises(ValueError, match=r"(?s)do not fit.*head\.bias"):
        Classifier.load(path.with_name("short"))


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 3}', "Upgrade"), ('{"format_version": 1}', "damaged"), ("{", "damaged")]
)
def test_an_unreadable_description(text, message):
    with pytest.raises(ValueError, match=message):
        Classifier.from_description(text)


def with_architecture(**fields):
    description = json.loads(VERSION_1)
    description["architecture"] |= fields
    return json.dumps(description)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "hf-hub:timm/test_resnet.r160_in1k"}, "no model named"),
        ({"ending": "tanh"}, "unknown ending"),
        ({"outputs": 3, "kept": [[0], [3]]}, "do not fit the logits"),
        ({"name": "local-dir:models"}, "no model named"),
        ({"options": {"checkpoint_path": "weights.pt"}}, "Unsupported timm"),
        ({"options": {"pretrained": True}}, "Unsupported timm"),
        ({"library": "json", "name": "loads", "head": "fc"}, "unknown library"),
        ({"library": "torchvision", "name": "fcn_resnet50", "head": "fc"}, "no classifier"),
        (
            {"library": "torchvision", "name": "resnet18", "options": {"weights": "DEFAULT"}, "head": "fc"},
            "Unsupported",
        ),
        ({"library": "transformers", "name": "pipeline", "head": "fc"}, "no image classifier"),
        ({"library": "transformers", "name": "TimmWrapperForImageClassification", "head": "fc"}, "no image classifier"),
    ],
)
def test_a_description_can_only_shape_a_known_network(fields, message):
    with pytest.raises(ValueError, match=message):
        Classifier.from_description(with_architecture(**fields))


def test_a_hugging_face_config_cannot_name_code():
    config = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config |= {"attn_implementation": "some/kernel", "auto_map": {"AutoModel": "some.Model"}}
    options = {"config": config, "eager_attention": False}
    text = with_architecture(
        library="transformers", name="ViTForImageClassification", options=options, head="classifier"
    )
    built = Classifier.from_description(text).unwrap().config
    assert (built.hidden_size, built._attn_implementation, hasattr(built, "auto_map")) == (8, "sdpa", False)
