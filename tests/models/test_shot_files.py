from collections import OrderedDict

import pytest
import torch
import torchvision
from torch import nn
from torchvision.transforms.functional import normalize

from sfda_lightning.models import Classifier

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
