import re
import runpy
import subprocess
import sys
from pathlib import Path

import stand_in_trees
import timm
import torch
import trained_elsewhere

from examples.own_method import SelfTraining
from sfda_lightning import Classifier, CRCo, Views
from sfda_lightning.data import OfficeHomeDataModule
from sfda_lightning.reporting import read_predictions
from sfda_lightning.testing.toys import CLASSES, differing, toy_model
from tests.functional import naive
from tests.methods import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_script(monkeypatch, name, *arguments):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_quickstart(tmp_path, monkeypatch, capsys):
    run_script(monkeypatch, "quickstart.py", "--out", tmp_path)
    before, after = map(float, re.findall(r"adaptation: ([\d.]+)%", capsys.readouterr().out))
    assert after > before + 20
    assert {path.name for path in tmp_path.iterdir()} >= {"change.png", "report.html", "model.safetensors"}


def test_the_cli_config_on_two_processes_and_its_checkpoint(tmp_path, write_photos, monkeypatch):
    write_photos(tmp_path / "data/office31/webcam", labelled=True)
    toy_model().save(tmp_path / "amazon.safetensors")
    arguments = ["--config", EXAMPLES / "cli.yaml", "--data.batch_size=8", "--trainer.accelerator=cpu"]
    ddp = ["--trainer.devices=2", "--trainer.strategy=ddp", "--trainer.max_epochs=1"]
    subprocess.run(
        [sys.executable, EXAMPLES / "cli.py", "fit", *arguments, *ddp], cwd=tmp_path, check=True, timeout=600
    )
    [checkpoint] = tmp_path.rglob("*.ckpt")
    loaded = CRCo.load_from_checkpoint(checkpoint)
    assert (loaded.baseline, loaded.views) == ("aad", Views(min_area=0.08))
    assert differing(loaded.model.state_dict(), toy_model().state_dict())
    assert "scores/v_measure" in next(tmp_path.rglob("metrics.csv")).read_text()

    monkeypatch.chdir(tmp_path)
    run_script(monkeypatch, "cli.py", "fit", *arguments, "--trainer.max_epochs=2", "--ckpt_path", checkpoint)
    assert max(torch.load(path)["global_step"] for path in tmp_path.rglob("*.ckpt")) == 6


def test_self_training_follows_its_formula():
    (step,) = tiny.record(tiny.build(SelfTraining), 1)
    logits, taught = step.student["strong"].logits, naive.softmax(step.teacher["weak"].logits)
    sure = [naive.cross_entropy(row, p.argmax()) for row, p in zip(logits, taught, strict=True) if p.max() >= 0.8]
    assert 0 < len(sure) < tiny.BATCH
    step.assert_loss({"pseudo_label": naive.mean(sure), "diversity": -naive.entropy(naive.mean(naive.softmax(logits)))})


def test_own_method_as_a_script(tmp_path, write_photos, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy_model().save("source.safetensors")
    run_script(monkeypatch, "own_method.py", "source.safetensors", write_photos(tmp_path / "photos"), "new.safetensors")
    assert differing(Classifier.load("new.safetensors").state_dict(), toy_model().state_dict())


def test_adapt_folder_from_a_state_dict_and_then_on_new_photos(tmp_path, write_photos, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "weights.pt")
    Path("classes.txt").write_bytes("\ufeffred\r\ngreen\r\nblue\r\n\r\n".encode())
    write_photos(tmp_path / "photos")
    write_photos(tmp_path / "more", 5)
    options = "--timm test_resnet --image-size 16 --guide none --no-flip --method shot --present red green"
    first = f"--classes classes.txt weights.pt --mean 0.5 0.5 0.5 photos --std 1 1 1 --out out {options}"
    run_script(monkeypatch, "adapt_folder.py", *first.split())
    assert Classifier.load("out/model.safetensors").classes == CLASSES
    run_script(monkeypatch, "adapt_folder.py", "out/model.safetensors", "more", "--out", "more.csv", "--predict-only")
    assert len(read_predictions("more.csv")) == 5


def test_a_model_trained_elsewhere_is_scored_on_shuffled_names(tmp_path, write_photos, monkeypatch, capsys):
    def toy(count):
        network = timm.create_model("test_resnet", num_classes=count)
        return network, network

    torch.manual_seed(0)
    monkeypatch.setitem(trained_elsewhere.MODELS, "toy", (toy, 3e-2))
    write_photos(tmp_path / "amazon/images", 64, labelled=True)
    write_photos(tmp_path / "webcam/images", 24, labelled=True, seed=1)
    trained_elsewhere.main(f"--root {tmp_path} --models toy --image-size 32 --source-epochs 40 --guide none".split())
    before, after = map(float, re.findall(r"[\d.]+", capsys.readouterr().out.splitlines()[-1]))
    assert min(before, after) > 80


def test_a_stand_in_tree_has_the_published_counts(tmp_path):
    stand_in_trees.build_office_home(tmp_path, None, stand_in_trees.make_squares(tmp_path / "squares"))
    shared = OfficeHomeDataModule.benchmark.classes[:25]
    assert stand_in_trees.check(OfficeHomeDataModule(tmp_path, "Art"), 2_427, 65)
    assert stand_in_trees.check(OfficeHomeDataModule(tmp_path, "Art", classes=shared), 1_089, 25)
    assert not stand_in_trees.check(OfficeHomeDataModule(tmp_path, "Art", classes=shared), 1_090, 25)
