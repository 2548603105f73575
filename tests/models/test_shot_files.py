from collections import OrderedDict

import pytest
import timm
import torch
import torchvision
from torch import nn
from torchvision.transforms.functional import normalize

from sfda_lightning.models import Classifier, shot_files

CLASSES = ["cat", "dog", "owl"]
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, backbone = tmp_path_factory.mktemp("shot"), torchvision.models.resnet18()
    backbone.fc = nn.Identity()
    parts = {
        "source_F.pt": backbone,
        "source_B.pt": nn.Sequential(OrderedDict(bottleneck=nn.Linear(512, 16), bn=nn.BatchNorm1d(16))),
        "source_C.pt": nn.Sequential(OrderedDict(fc=nn.utils.weight_norm(nn.Linear(16, 3)))),
    }
    nn.init.uniform_(parts["source_C.pt"].fc.weight_g, 1, 2)
    nn.Sequential(*parts.values())(torch.rand(4, 3, 32, 32))  # moves the BatchNorm statistics
    for name, part in parts.items():
        torch.save(part.eval().state_dict(), folder / name)
    return folder, parts


def test_in_and_out(checkpoint, tmp_path):
    folder, parts = checkpoint
    model, images = Classifier.from_shot(folder, CLASSES, image_size=32), torch.rand(2, 3, 32, 32)
    expected = nn.Sequential(*parts.values())(normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    torch.testing.assert_close(model(images), expected)
    model.export_shot(tmp_path)
    for name, part in parts.items():
        torch.testing.assert_close(torch.load(tmp_path / name), part.state_dict())
    with pytest.raises(FileExistsError, match="another folder"):
        model.export_shot(folder)


def test_bad_folders(checkpoint, tmp_path):
    folder, parts = checkpoint
    with pytest.raises(ValueError, match="3 logits"):
        Classifier.from_shot(folder, CLASSES[:2])
    for name in ("source_B.pt", "source_C.pt"):
        torch.save(parts[name].state_dict(), tmp_path / name)
    with pytest.raises(FileNotFoundError, match=r"no source_F\.pt"):
        Classifier.from_shot(tmp_path, CLASSES)
    for content, message in [(nn.Linear(2, 2), "plain state_dict"), (nn.Linear(2, 2).state_dict(), "resnet50")]:
        torch.save(content, tmp_path / "source_F.pt")
        with pytest.raises(ValueError, match=message):
            Classifier.from_shot(tmp_path, CLASSES)


def changed(checkpoint, folder, file, change):
    for name, part in checkpoint[1].items():
        torch.save(change(part.state_dict()) if name == file else part.state_dict(), folder / name)
    return folder


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("source_F.pt", "attention.weight"),
        ("source_F.pt", "fc.weight"),
        ("source_F.pt", "fc.0.weight"),
        ("source_F.pt", "module.conv1.weight"),
        ("source_B.pt", "bottleneck2.weight"),
        ("source_B.pt", "bn.scale"),
        ("source_C.pt", "temperature"),
        ("source_C.pt", "fc.scale"),
    ],
)
def test_an_unknown_key_is_refused_by_name(checkpoint, tmp_path, file, key):
    changed(checkpoint, tmp_path, file, lambda state: state | {key: torch.ones(512, 512)})
    with pytest.raises(ValueError, match=f"{file} holds .*: {key}"):
        Classifier.from_shot(tmp_path, CLASSES)


def test_imagenets_head_and_data_parallels_prefix_change_nothing(checkpoint, tmp_path):
    head = nn.Linear(512, 1000).state_dict(prefix="fc.")
    changed(checkpoint, tmp_path, "source_F.pt", lambda state: {f"module.{k}": v for k, v in (state | head).items()})
    plain, other = (Classifier.from_shot(folder, CLASSES).state_dict() for folder in (checkpoint[0], tmp_path))
    torch.testing.assert_close(other, plain)


@pytest.mark.parametrize("options", [{"mean": (0.5, 0.5, 0.5)}, {"global_pool": "max"}])
def test_what_the_files_cannot_record_is_not_exported(tmp_path, options):
    with pytest.raises(ValueError, match="ImageNet's mean and std and with average pooling"):
        Classifier.from_timm("resnet18.tv_in1k", CLASSES, 32, pretrained=False, **options).export_shot(tmp_path)


@pytest.mark.parametrize(("name", "norm"), [("resnet18", False), ("resnext50_32x4d", True)])
def test_a_linear_head_another_backbone_and_a_batch_norm_that_is_off(name, norm, tmp_path):
    backbone, images = torchvision.models.get_model(name), torch.rand(1, 3, 32, 32)
    width, backbone.fc = backbone.fc.in_features, nn.Identity()
    neck = nn.Sequential(OrderedDict(bottleneck=nn.Linear(width, 16), bn=nn.BatchNorm1d(16)))
    if norm:
        neck(torch.rand(4, width))
    parts = {
        "source_F.pt": backbone,
        "source_B.pt": neck,
        "source_C.pt": nn.Sequential(OrderedDict(fc=nn.Linear(16, 3))),
    }
    for file, part in parts.items():
        torch.save(part.eval().state_dict(), tmp_path / file)
    model = Classifier.from_shot(tmp_path, CLASSES, 32)
    assert hasattr(model.bottleneck, "norm") == norm
    expected = nn.Sequential(*parts.values())((images - model.mean) / model.std)
    torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-5)
    model.export_shot(tmp_path / "out")
    for file, part in parts.items():
        torch.testing.assert_close(torch.load(tmp_path / "out" / file), part.state_dict())


@pytest.mark.parametrize("name", ["vgg11_bn", "vgg16"])
def test_a_vggs_linear_layers_become_timms_convolutions(checkpoint, name, tmp_path):
    with torch.device("meta"):  # a real one takes half a gigabyte, so only the keys are a VGG's
        keys = torchvision.models.get_model(name).features.state_dict(prefix="features.")
        expected = timm.create_model(name, num_classes=0).state_dict(prefix="encoder.").keys()
    first, second, maps = nn.Linear(2 * 49, 4), nn.Linear(4, 4), torch.rand(1, 2, 7, 7)
    state = {key: torch.ones([1] * value.ndim) for key, value in keys.items()}
    state |= first.state_dict(prefix="classifier.classifier0.") | second.state_dict(prefix="classifier.classifier3.")
    architecture, _, weights = shot_files.read(changed(checkpoint, tmp_path, "source_F.pt", lambda _: state))
    assert architecture.name == f"{name}.tv_in1k"
    assert {key for key in weights if key.startswith("encoder.")} == expected
    convolved = nn.functional.conv2d(maps, weights["encoder.pre_logits.fc1.weight"], first.bias)
    torch.testing.assert_close(convolved.flatten(1), first(maps.flatten(1)))
    shot_files.write(tmp_path / "out", architecture, weights)
    torch.testing.assert_close(torch.load(tmp_path / "out" / "source_F.pt"), state)


def test_the_keys_of_torchs_newer_weight_norm(checkpoint, tmp_path):
    head = nn.utils.parametrizations.weight_norm(nn.Linear(16, 3))
    changed(checkpoint, tmp_path, "source_C.pt", lambda _: head.state_dict(prefix="fc."))
    torch.testing.assert_close(Classifier.from_shot(tmp_path, CLASSES).head.weight, head.weight)


def test_kept_classes_go_out_unless_merged(checkpoint, tmp_path):
    model, images = Classifier.from_shot(checkpoint[0], CLASSES, 32), torch.rand(2, 3, 32, 32)
    with pytest.raises(ValueError, match="merged"):
        model.keep({"pet": ["cat", "dog"], "owl": "owl"}).export_shot(tmp_path)
    (tied := model.keep({"pet": ["cat", "dog"], "owl": "owl"})).head.tie(model.features(images))
    tied.export_shot(tmp_path / "tied")
    torch.testing.assert_close(Classifier.from_shot(tmp_path / "tied", tied.classes, 32)(images), tied(images))
    model.keep(["owl", "cat"]).export_shot(tmp_path)
    torch.testing.assert_close(Classifier.from_shot(tmp_path, ["owl", "cat"], 32)(images), model(images)[:, [2, 0]])
