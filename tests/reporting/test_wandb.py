import pytest
import torch
import wandb
from PIL import Image

from sfda_lightning import EBPR, Classifier, CRCo
from sfda_lightning.reporting import WriteReport
from tests.reporting import tiny
from tests.wandb_files import OfflineRun, offline_logger


@pytest.fixture
def logger(tmp_path, monkeypatch):
    yield offline_logger(tmp_path, monkeypatch)
    wandb.finish()


def photos(run):
    """Every uploaded picture of the size of the images."""
    pictures = [Image.open(file) for name, file in run.uploads().items() if name.endswith((".png", ".jpg", ".jpeg"))]
    return [picture for picture in pictures if picture.size == (tiny.SIDE, tiny.SIDE)]


def test_a_fit_logs_everything_but_the_images(logger, tmp_path):
    method = EBPR(tiny.classifier(), temperature=0.3)
    tiny.trainer(max_epochs=1, logger=logger, log_every_n_steps=1, callbacks=[WriteReport()]).fit(method, tiny.noise())
    wandb.finish()
    run = OfflineRun(tmp_path)

    assert (run.config["method"], run.config["temperature"]) == ("EBPR", 0.3)
    assert run.config["model"]["classes"] == ["cat", "dog", "owl"]
    assert run.summary["report/accuracy_after"] == pytest.approx(run.logged("val/accuracy")[-1])
    for figure in ("tsne_before", "tsne_after", "energies", "curve_epoch_loss", "confusion_matrix"):
        assert Image.open(run.file(f"report/{figure}")).width > 400
    assert "blue: cat" in run.logged("report/tsne_after")[0]["caption"]
    thresholds = {row["#"]: row["Threshold"] for row in run.table("report/thresholds")}
    assert thresholds == dict(enumerate(method.threshold.thresholds.tolist()))

    (name,) = [name for name, kind in run.artifact_types.items() if kind == "model"]
    saved = Classifier.load(run.artifacts[name]["model.safetensors"], tiny.classifier().unwrap())
    torch.testing.assert_close(saved.state_dict(), method.model.state_dict())

    assert run.summary["report/verdict"] in ("better", "worse", "cannot tell yet")
    assert "24 labelled images" in run.summary["report/verdict_why"]
    low, value, high = (run.summary[f"report/accuracy_after{end}"] for end in ("_low", "", "_high"))
    assert low < value < high

    assert not photos(run)
    assert not {"image", "path"} & run.table("report/least_certain")[0].keys()
    assert not any(name.endswith(".html") or b"base64" in file.read_bytes() for name, file in run.uploads().items())


def test_images_are_logged_when_asked_for(logger, tmp_path):
    method = CRCo(tiny.classifier(["<b>", "caf\udce9", "猫"]))
    report = tiny.report([0, 0, 2], [0, 1, 2], method=method, notes=["It collapsed."])
    report.log(logger, images=True)
    wandb.finish()
    run = OfflineRun(tmp_path)

    assert {round(photo.getpixel((4, 4))[0], -1) for photo in photos(run)} == {0, 10, 20}
    (row,) = run.table("report/changed")
    assert (row["path"], row["before"], row["after"]) == ("1", "<b>", r"caf\udce9")
    assert run.file("report/page").read_text("utf-8") == report.html()
    assert "2: 猫" in run.logged("report/class_relationships")[0]["caption"]
    assert run.summary["report/notes"] == "It collapsed."


def test_another_logger_is_refused():
    with pytest.raises(TypeError, match="needs a WandbLogger"):
        tiny.report([0], [0]).log(None)
