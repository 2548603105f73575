import numpy as np
import pytest
from PIL import Image

from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.recipes import Recipe

TINY = """
extends = "office31-small"
tasks = ["A:W", "A:D"]
model = { name = "test_resnet", image_size = 16, pretrained = false }
source = { epochs = 2, batch_size = 6 }
adaptation = { epochs = 2, batch_size = 6 }
variants.diverging = { like = "shot-im", lr = 1e30 }
"""


@pytest.fixture
def root(tmp_path):
    """Office-31's layout, with three classes of six noisy images: three steps an epoch."""
    random = np.random.default_rng(0)
    for domain in ("amazon", "dslr", "webcam"):
        for channel, name in enumerate(["back_pack", "bike", "bike_helmet"]):
            (folder := tmp_path / "office31" / domain / name).mkdir(parents=True)
            for number in range(6):
                pixels = random.integers(0, 200, (18, 18, 3), np.uint8)
                pixels[..., channel] += 50
                Image.fromarray(pixels).save(folder / f"{channel}{number}.png")
    return tmp_path / "office31"


@pytest.fixture
def recipe_file(tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY)
    return tmp_path / "tiny.toml"


@pytest.fixture
def recipe(recipe_file):
    return Recipe.load(recipe_file)


@pytest.fixture
def steps(monkeypatch):
    """The name of the module of each training step that this process takes."""
    taken, training_step = [], ClassifierModule.training_step

    def counted(self, batch, batch_idx):
        taken.append(type(self).__name__)
        return training_step(self, batch, batch_idx)

    monkeypatch.setattr(ClassifierModule, "training_step", counted)
    return taken
