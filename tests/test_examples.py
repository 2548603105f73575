import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch

from examples import adapt_folder, stand_in_trees, stress, trained_elsewhere
from examples.own_method import NRC
from sfda_lightning import Classifier, CRCo, Views, predict
from sfda_lightning.data import Office31DataModule, OfficeHomeDataModule
from sfda_lightning.recipes import Recipe
from sfda_lightning.reporting import read_predictions
from sfda_lightning.testing.toys import CLASSES, differing, toy_model
from tests.functional import naive
from tests.methods import tiny
from tests.toy_guide import ToyGuide

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_script(monkeypatch, name, *arguments):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_importing_the_package_imports_neither_wandb_nor_pot():
    check = "import sys, sfda_lightning; print(sorted({'wandb', 'ot'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout == "[]\n"


def test_the_quickstart(tmp_path, monkeypatch, capsys):
    run_script(monkeypatch, "quickstart.py", "--out", tmp_path)
    before, after = map(float, re.findall(r"adaptation: ([\d.]+)%", capsys.readouterr().out))
    assert after > before + 20
    assert {path.name for path in tmp_path.iterdir()} == {"change.png", "report.html"}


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


def test_nrc_follows_its_formula():
    (step,) = tiny.record(tiny.build(NRC), 1)
    weak = step.student["weak"]
    features, stored = step.target.features.clone(), step.target.probabilities
    features[step.indices], stored[step.indices] = weak.features.detach(), weak.probabilities.detach()

    def near(i):
        others = [j for j in range(len(features)) if j != i]
        return sorted(others, key=lambda j: -float(naive.unit(features[i]) @ naive.unit(features[j])))[:3]

    total = 0
    for i, p in zip(step.indices, weak.probabilities, strict=True):
        for j in near(i):
            total += (1 if i in near(j) else 0.1) * p @ stored[j] + 0.1 * sum(p @ stored[m] for m in near(j))
    mean = weak.probabilities.mean(0)
    step.assert_loss({"neighbours": -total / len(step.indices), "diversity": (mean * mean.log()).sum()})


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
    adapt_folder.main(
        "weights.pt photos --out out --timm test_resnet --classes classes.txt --image-size 16 --guide none".split()  # noqa: SIM905
    )
    assert Classifier.load("out/model.safetensors").classes == CLASSES
    adapt_folder.main(["out/model.safetensors", "more", "--out", "more.csv", "--predict-only"])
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


@pytest.fixture
def office(tmp_path):
    for domain in ("amazon", "webcam"):
        for name in Office31DataModule.benchmark.classes:
            (tmp_path / domain / name).mkdir(parents=True)
            for number in range(20):
                (tmp_path / domain / name / f"{number}.jpg").touch()
    return tmp_path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("case", "images", "classes"),
    [("no shift", 62, None), ("whole target", 620, 31), ("third of classes", 200, 10), ("two classes", 40, 2)],
)
def test_stress_cases(office, case, images, classes):
    files = stress.choose_files(case, office, "amazon:webcam", [], 800)
    assert len(set(files)) == images
    assert classes in (None, len({file.parent for file in files}))
    assert {file.parts[-3] for file in files} == {"amazon" if case == "no shift" else "webcam"}


@pytest.mark.filterwarnings("ignore")
def test_the_stress_tail_and_unknown_share(office):
    names = [file.parent.name for file in stress.choose_files("long tail", office, "amazon:webcam", [], 800)]
    sizes = sorted(map(names.count, set(names)))
    assert (len(sizes), sizes[0], sizes[-1]) == (31, 1, 20)
    known = Office31DataModule.benchmark.classes[:12]
    files = stress.choose_files("fifth unknown", office, "amazon:webcam", known, 800)
    assert (len(files), sum(file.parent.name not in known for file in files)) == (300, 60)


def test_the_stress_table_shows_gains_and_gaps(tmp_path, capsys):
    result = {"images": 50, "scored": 40, "right_before": 20, "right_after": 30, "uneven": True}
    (tmp_path / "stress").mkdir()
    (tmp_path / "stress/amazon-webcam-long-tail-shot-draw0-most800-epochs5.json").write_text(json.dumps(result))
    stress.main(["--out", str(tmp_path), "--rows", "shot", "aad"])
    assert "| amazon → webcam | long tail | 50 | 50.0 | +25.0 | – |" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_each_kind_of_stress_row_starts_from_the_source_models_score(tmp_path, write_photos, monkeypatch):
    write_photos(tmp_path / "amazon", labelled=True)
    photos = write_photos(tmp_path / "webcam", labelled=True, seed=1)
    recipe = Recipe.load("office31-small").changed(backbone="test_resnet", image_size=16, pretrained=False)
    monkeypatch.setattr(Recipe, "load", lambda name: recipe)
    monkeypatch.setattr(stress, "Guide", ToyGuide)
    options = f"--root {tmp_path} --out {tmp_path}/runs --tasks amazon:webcam --epochs 1 --rows adapt guide-labels shot"
    stress.main([*options.split(), "--cases", "whole target"])

    [model] = tmp_path.glob("runs/sources/*.safetensors")
    predict(model, photos, out=tmp_path / "source.csv")
    right = sum(Path(path).parent.name == name for path, name, _ in read_predictions(tmp_path / "source.csv"))
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/stress/*.json")]
    assert [(result["scored"], result["right_before"]) for result in results] == [(24, right)] * 3
    [guided] = tmp_path.glob("runs/stress/*guide-labels*.json")
    assert json.loads(guided.read_text())["right_after"] >= 20  # the toy guide sees the colour, which is the class


def test_a_stand_in_tree_has_the_published_counts(tmp_path):
    stand_in_trees.build_office_home(tmp_path, None, stand_in_trees.make_squares(tmp_path / "squares"))
    shared = OfficeHomeDataModule.benchmark.classes[:25]
    assert stand_in_trees.check(OfficeHomeDataModule(tmp_path, "Art"), 2_427, 65)
    assert stand_in_trees.check(OfficeHomeDataModule(tmp_path, "Art", classes=shared), 1_089, 25)
    assert not stand_in_trees.check(OfficeHomeDataModule(tmp_path, "Art", classes=shared), 1_090, 25)
