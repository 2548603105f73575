import copy

import pytest
import timm
import torch
import wandb
from lightning import Callback

from sfda_lightning import EBPR, SHOT, AaD, Classifier, CRCo, adapt, predict
from sfda_lightning.data import UnreadableImageError
from sfda_lightning.reporting import read_predictions
from sfda_lightning.testing.toys import CLASSES, AfterStep, FixedViews, differing, toy_model
from tests.toy_guide import ToyGuide
from tests.wandb_files import OfflineRun, offline_logger

RESULTS = {"model.safetensors", "predictions.csv", "report.html"}


def run(images, out, model=None, callbacks=(), **options):
    trainer = {"accelerator": "cpu", "enable_progress_bar": False, "callbacks": list(callbacks)}
    defaults = {"guide": ToyGuide(), "epochs": 3, "trainer_options": trainer}
    return adapt(model or toy_model(), images, out, **defaults | options)


@pytest.fixture
def photos(tmp_path, write_photos):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def no_report(monkeypatch):
    """Figures take most of a toy run's time."""
    monkeypatch.setattr("sfda_lightning.adaptation.Report.__init__", lambda *_: None)
    monkeypatch.setattr("sfda_lightning.adaptation.Report.html", lambda _: "")


@pytest.mark.parametrize("method", [SHOT, AaD, CRCo, EBPR])
def test_it_writes_a_model_that_gives_its_predictions(photos, out, method):
    (photos / "000.png").rename(photos / "é, <b>.png")
    source = copy.deepcopy(toy_model().state_dict())
    result = run(photos, out, method=method, guide=None if method is AaD else ToyGuide())
    assert {path.name for path in out.iterdir()} == RESULTS
    assert [row.path for row in read_predictions(out / "predictions.csv")] == sorted(p.name for p in photos.iterdir())
    predict(out / "model.safetensors", photos, out / "again.csv")
    assert (out / "again.csv").read_text() == (out / "predictions.csv").read_text()
    assert differing(source, toy_model().state_dict()) == [] == result.notes
    assert differing(source, result.model.state_dict())


def test_a_wrapped_network_comes_back_in_its_own_class(photos, out, no_report):
    network = timm.create_model("test_vit", num_classes=3, img_size=16).eval()
    with pytest.raises(ValueError, match=r"Classifier\.wrap"):
        run(photos, out, network)
    result = run(photos, out, Classifier.wrap(network, CLASSES))
    network.load_state_dict(Classifier.load(out / "model.safetensors").unwrap().state_dict())
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(network((images - 0.5) / 0.5), result.model(images))


def test_folders_change_the_report_and_never_the_model(tmp_path, write_photos, photos):
    labelled = write_photos(tmp_path / "labelled", labelled=True)
    write_photos(tmp_path / "dated" / "2024" / "may")
    flat, *others = (run(folder, folder.with_suffix(".out")) for folder in (photos, labelled, tmp_path / "dated"))
    assert [differing(flat.model.state_dict(), other.model.state_dict()) for other in others] == [[], []]
    assert "val/accuracy" in others[0].method.history.epochs[-1]
    assert "val/accuracy" not in others[1].method.history.epochs[-1]


def test_nothing_is_overwritten_unasked(photos, out, no_report):
    run(photos, out)
    first = (out / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        run(photos, out, epochs=1)
    with pytest.raises(FileExistsError, match="the model to adapt"):
        run(photos, out, out / "model.safetensors", overwrite=True)
    with pytest.raises(FileExistsError):
        predict(toy_model(), photos, out / "predictions.csv")
    assert (out / "model.safetensors").read_bytes() == first
    run(photos, out, epochs=1, overwrite=True)
    assert (out / "model.safetensors").read_bytes() != first


class Interrupt(Callback):
    def on_train_epoch_start(self, trainer, method):
        if trainer.current_epoch == 2:
            raise InterruptedError


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [3]),
        ({"lr": 0.02}, [1, 2, 3]),
        ({"guide": ToyGuide(image_size=4)}, [1, 2, 3]),
        ({"views": FixedViews()}, [1, 2, 3]),
    ],
)
def test_only_the_same_call_takes_up_an_interrupted_one(tmp_path, photos, out, no_report, options, steps):
    with pytest.raises(InterruptedError):
        run(photos, out, callbacks=[Interrupt()])
    assert not RESULTS & {path.name for path in out.iterdir()}
    made = []
    resumed = run(photos, out, callbacks=[AfterStep(lambda method: made.append(method.global_step))], **options)
    whole = run(photos, tmp_path / "whole", **options)
    assert made == steps
    assert differing(resumed.model.state_dict(), whole.model.state_dict()) == []
    assert resumed.before.logits.equal(whole.before.logits)


@pytest.mark.parametrize("lr", [100.0, 1e30])
def test_a_collapse_gives_the_source_model_and_says_so(photos, out, lr):
    result = run(photos, out, lr=lr)
    assert differing(Classifier.load(out / "model.safetensors").state_dict(), toy_model().state_dict()) == []
    assert "from the source model" in result.notes[0]
    assert "Adaptation collapsed" in (out / "report.html").read_text()


def test_a_fault_in_the_report_does_not_cost_the_model(photos, out, monkeypatch):
    monkeypatch.setattr("sfda_lightning.adaptation.Report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(photos, out)
    assert {path.name for path in out.iterdir()} == RESULTS - {"report.html"}


def test_every_unreadable_file_is_named_before_training(photos, out):
    (photos / "empty.jpg").touch()
    (photos / "cut.png").write_bytes((photos / "001.png").read_bytes()[:200])
    with pytest.raises(UnreadableImageError, match=r"(?s)cut\.png.*empty\.jpg"):
        run(photos, out, callbacks=[AfterStep(pytest.fail)])


def test_wandb_gets_curves_and_the_model_but_no_photo(tmp_path, photos, out, monkeypatch):
    run(photos, out, logger=offline_logger(tmp_path, monkeypatch))
    wandb.finish()
    logged = OfflineRun(tmp_path)
    assert len(logged.logged("scores/v_measure")) == 3
    assert logged.config["guide"]["name"] == "test_resnet"
    [files] = [logged.artifacts[name] for name, kind in logged.artifact_types.items() if kind == "model"]
    assert files["model.safetensors"].read_bytes() == (out / "model.safetensors").read_bytes()
    assert not any(name.endswith(".html") or b"000.png" in file.read_bytes() for name, file in logged.uploads().items())


def test_an_unlabelled_folder_is_no_cause_for_a_warning(photos, out, no_report, recwarn):
    run(photos, out)
    messages = [str(warning.message) for warning in recwarn if issubclass(warning.category, UserWarning)]
    assert [message for message in messages if "GPU available but not used" not in message] == []
