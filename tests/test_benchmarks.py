"""The benchmark scripts do the work that they say. Nothing here is timed."""

import importlib
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from sfda_lightning import Views
from sfda_lightning.callbacks import TransportLabels
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.reporting import read_predictions
from sfda_lightning.testing.operations import Operations
from sfda_lightning.testing.toys import toy_model
from tests.toy_guide import Reads


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples/benchmarks")
    return importlib.import_module


def images_through_the_network(run):
    """How many went through with gradients, and how many without."""
    counts, encoder = [0, 0], type(toy_model().encoder)

    def count(module, _, output):
        if isinstance(module, encoder):
            counts[not output.requires_grad] += len(output)

    with register_module_forward_hook(count):
        run()
    return counts


@pytest.mark.parametrize(
    ("name", "trained", "needed"),
    [("source", 32, 0), ("shot", 32, 40), ("aad", 32, 20), ("crco", 96, 96 + 40), ("ebpr", 64, 40)],
)
def test_the_speed_columns_do_the_same_work(example, tmp_path, write_photos, name, trained, needed):
    speed, files = example("speed"), sorted(write_photos(tmp_path, 20, labelled=True).rglob("*.png"))
    job = speed.Job(name, toy_model(), tmp_path, files, 2, 8, 0, torch.device("cpu"), "32-true")
    work = {column: images_through_the_network(speed.COLUMNS[column](job)) for column in ("ceiling", "fit", "plain")}
    assert work == {"ceiling": [trained, needed], "fit": [trained, needed], "plain": [trained, needed + 40]}


@pytest.mark.filterwarnings("ignore:Office-31")
def test_the_speed_table(example, tmp_path, write_photos, capsys):
    write_photos(tmp_path / "webcam", labelled=True)
    toy_model().save(tmp_path / "model.safetensors")
    options = f"--root {tmp_path} --model {tmp_path}/model.safetensors --methods shot --epochs 1 --batch-size 8"
    example("speed").main(options.split())
    heading, _, row = capsys.readouterr().out.splitlines()[-3:]
    assert row.startswith("| shot |") and row.count("|") == heading.count("|") == 10
    assert row.count("%)") == 3


def test_no_refresh_holds_more_than_a_row_of_features_for_each_image(example, monkeypatch):
    scale, images, classes = example("scale"), 20_000, 100  # so 400 clusters, against 256 features
    monkeypatch.setattr(scale, "TransportLabels", lambda: TransportLabels(sample_size=1000))
    monkeypatch.setattr("sfda_lightning.functional.scores.SAMPLE_SIZE", 500)
    for name, part in scale.parts(scale.synthetic_target(images, classes)).items():
        with Operations() as operations:
            part()
        assert 0 < operations.largest <= images * (scale.WIDTH + 1), name


def test_labelling_holds_no_more_than_a_row_of_embeddings_for_each_image(example, monkeypatch):
    scale, images = example("scale"), 3000
    monkeypatch.setattr("sfda_lightning.functional.chunks.ROWS", 256)
    monkeypatch.setattr("sfda_lightning.functional.teaching.SAMPLE", 300)
    for name, part in scale.labelling(scale.synthetic_target(images, 10)).items():
        with Operations() as operations:
            part()
        assert 0 < operations.largest <= images * (scale.WIDTH + scale.GUIDE_WIDTH), name


def test_waiting_times_two_calls_and_predict_on_a_sample(example, tmp_path, write_photos, monkeypatch, no_report):
    waiting, photos = example("waiting"), write_photos(tmp_path / "photos", labelled=True)
    monkeypatch.setattr("sfda_lightning.callbacks.guide.ImageTextGuide", lambda _: Reads())
    toy_model().save(model := tmp_path / "model.safetensors")
    args, folder = Namespace(model=model, plain_epochs=1), waiting.sampled(photos, 70, False, tmp_path / "sample")
    parts = [part for name in ("adapt", "plain", "predict") for part in waiting.PARTS[name]]
    first, second, plain, predicted = (part(args, folder, tmp_path) for part in parts)
    assert len(read_predictions(tmp_path / "predictions.csv")) == 70
    assert len((tmp_path / "second/labels_used.csv").read_text().splitlines()) == 31
    assert first["adapted, %"] >= first["source model, %"] > 50 and "adapt, second call, s" in second
    assert max(plain, key=plain.get).startswith("plain SHOT") and predicted["predict's share, %"] > 0


def test_the_gpu_check_passes_on_the_cpu(example, capsys):
    assert example("check_gpu").main(["--device", "cpu", "--tiny", "--methods", "shot"]) == 0
    printed = capsys.readouterr().out
    assert all(f"PASS {name}: " in printed for name in ("shot in 16-mixed", "shot resumes", "adapt", "speed table"))
    assert "| shot |" in printed and "0 of 10 checks failed" in printed


def test_the_gpu_check_goes_on_after_a_failure_and_exits_with_1(example, monkeypatch, capsys):
    script = example("check_gpu")
    monkeypatch.setattr(script, "LEAST_ACCURACY", 2)
    monkeypatch.setattr(script.Checks, "all", lambda self, _: [("source", self.source_model), ("views", self.views)])
    assert script.main(["--device", "cpu", "--tiny"]) == 1
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()[1:3]] == ["FAIL source", "PASS views"]


def test_the_screen_trains_on_the_backbone_s_own_features(example, tmp_path, write_photos, capsys):
    screen = example("screen")
    data = ImageFolderDataModule(write_photos(tmp_path / "toy/a", 300, labelled=True))
    features, _ = screen.embedded(model := toy_model(), data, Views(), tmp_path)
    pixel = torch.tensor([0, 1, 3], dtype=torch.uint8).view(1, 3, 1, 1)  # image 259
    found = screen.on_features(model, features).eval()(screen.StoredViews().test(pixel, 1))
    assert torch.allclose(found, model(Views().test(data.scoring_images[[259]].images, 16)), atol=0.02)

    write_photos(tmp_path / "toy/b", labelled=True, seed=1)
    words = f"{tmp_path}/toy --out {tmp_path} --tasks a:b --seeds 0 --epochs 2 --backbone test_resnet --image-size 16"
    screen.main([*words.split(), "--rows", "EBPR temperature=0.5"])
    rows = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == ["Source", "EBPR temperature=0.5"]
