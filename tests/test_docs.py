"""The site builds, and every Python sample runs: on toy images, with a tiny network in place of any that it names."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import timm
import torch
import torchvision
import transformers
import wandb
from torch.utils.data import TensorDataset

import sfda_lightning
from sfda_lightning import SHOT, Classifier
from sfda_lightning.data import Office31DataModule, OfficeHomeDataModule
from sfda_lightning.target import ImageTextGuide
from sfda_lightning.testing.toys import CLASSES, toy_data, toy_images, toy_model
from tests.toy_guide import Reads

ROOT = Path(__file__).parents[1]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if SAMPLE.search(page.read_text())]
HOME_CLASSES = OfficeHomeDataModule.benchmark.classes


def test_the_site_builds_without_warnings(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    pages = "".join(page.read_text() for page in tmp_path.rglob("*.html"))
    formulas = re.findall(r"<math.*?</math>", pages, re.DOTALL)
    assert formulas and "arithmatex" not in pages
    assert [formula for formula in formulas if "\\" in formula] == []  # a command that was not understood


def tiny(classes=CLASSES):
    return Classifier.from_timm("test_resnet", classes, 32, pretrained=False)


def my_net():
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(4, 3)
    )


def hugging_face_model():
    config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], id2label=dict(enumerate(CLASSES)))
    transformers.ResNetForImageClassification(config).save_pretrained("hub")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("hub")
    return transformers.ResNetForImageClassification.from_pretrained("hub")


class Readers(dict):
    """What the samples leave to the reader: the package's own names, and the reader's models and data."""

    def __missing__(self, name):
        made = {
            "L": lambda: L,
            "classes": lambda: CLASSES,
            "model": lambda: copy.deepcopy(toy_model()),  # a sample may change it
            "data": toy_data,
            "method": lambda: SHOT(self["model"]),
            "trainer": L.Trainer,
            "my_dataset": lambda: TensorDataset(*toy_images(4)),
            "imagenet_network": lambda: timm.create_model("test_resnet", num_classes=1000),
            "my_network": lambda: timm.create_model("test_resnet", num_classes=3),
            "torchvision_model": lambda: torchvision.models.resnet18(num_classes=3),
            "hugging_face_model": hugging_face_model,
            "my_module": my_net,
            "MyNet": lambda: my_net,
            "model_of_25_classes": lambda: tiny(HOME_CLASSES[:25]),
            "model_of_65_classes": lambda: tiny(HOME_CLASSES),
        }
        self[name] = getattr(sfda_lightning, name) if name in sfda_lightning.__all__ else made[name]()
        return self[name]


@pytest.fixture
def workspace(tmp_path, monkeypatch, write_photos):
    """The folders that the samples name, a tiny network for any timm name, and a Trainer that is done at once."""
    monkeypatch.chdir(tmp_path)
    create_model, set_up_trainer = timm.create_model, L.Trainer.__init__
    brief = {"max_epochs": 1, "accelerator": "cpu", "devices": 1, "strategy": "auto", "enable_progress_bar": False}
    brief["precision"] = "32-true"  # the toy model is too small for bf16
    monkeypatch.setattr(L.Trainer, "__init__", lambda self, **options: set_up_trainer(self, **options | brief))

    def create_tiny(name, num_classes=0, **_):  # SHOT's files need a true ResNet
        return create_model(name if name.startswith("resnet18") else "test_resnet", num_classes=num_classes)

    monkeypatch.setattr(timm, "create_model", create_tiny)

    stand_in = {"preprocessing": Reads().preprocessing, "embed": lambda _, images: Reads().embed(images)}
    stand_in["vote"] = lambda _, *arguments: Reads().vote(*arguments)
    stand_in["read"] = lambda _, names, device: torch.zeros(len(names), 3)
    for name, value in stand_in.items():
        monkeypatch.setattr(ImageTextGuide, name, value)

    photos = sorted(write_photos(Path("photos"), 6).iterdir())
    write_photos(Path("new-photos"), 3)
    trees = {f"office31/{domain}": Office31DataModule.benchmark.classes[:3] for domain in ("amazon", "webcam")}
    for domain, classes in (trees | {"office-home/Clipart": HOME_CLASSES}).items():
        for name in classes:
            (folder := Path("data", domain, name)).mkdir(parents=True)
            for photo in photos[:2]:
                (folder / photo.name).hardlink_to(photo)
    yield
    wandb.finish()


@pytest.mark.filterwarnings("ignore:Office-.* images, but")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_samples_of_a_page_run_in_order(page, workspace):
    names = Readers(__name__="sample")
    if "from_shot" in page.read_text():
        Classifier.from_timm("resnet18", CLASSES).export_shot("ckps/source/uda/office/A")
    for sample in SAMPLE.findall(page.read_text()):
        exec(compile(sample, page, "exec"), names)
