import gc
import os
from uuid import uuid4

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

import pytest


def pytest_collection_finish():
    gc.freeze()  # or the collector searches the libraries' objects again and again


@pytest.fixture(autouse=True)
def no_bf16(monkeypatch):
    """So that every test takes the same path on any processor."""
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """So that no test reads a guide's embeddings from another, or leaves any in the user's folder."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path_factory.getbasetemp() / uuid4().hex))


@pytest.fixture(autouse=True, scope="session")
def exact_on_a_gpu():
    from sfda_lightning.testing.toys import exact_arithmetic

    with exact_arithmetic():
        yield


@pytest.fixture
def write_photos():
    """Writes toy images into a folder: in class folders, or flat."""
    from torchvision.transforms.functional import to_pil_image

    from sfda_lightning.testing.toys import CLASSES, toy_images

    def write(folder, count=24, labelled=False, seed=0):
        for number, (image, label) in enumerate(zip(*toy_images(count, seed), strict=True)):
            path = folder / (CLASSES[label] if labelled else "") / f"{number:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            to_pil_image(image).save(path)
        return folder

    return write


@pytest.fixture
def no_report(monkeypatch):
    """Figures take most of a toy run's time."""
    for figures in ("sections.feature_maps", "method_sections.curves", "method_sections.energies"):
        monkeypatch.setattr(f"sfda_lightning.reporting.{figures}", lambda *_: None)
    monkeypatch.setattr("sfda_lightning.jobs.Report.html", lambda _: "")
