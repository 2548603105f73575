import sys
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from sfda_lightning import SHOT, Outputs
from sfda_lightning.callbacks import LabelFreeScores
from sfda_lightning.reporting import Report, WriteReport, figures
from sfda_lightning.testing.processes import run_ranks
from tests.reporting import tiny


class ByRank(WriteReport):
    def on_train_end(self, trainer, method):
        self.path = self.path.with_stem(f"rank{trainer.global_rank}")
        super().on_train_end(trainer, method)
        assert getattr(sys.modules.get("wandb"), "run", None) is None  # timm may have imported it


def fit_on_two_processes(path):
    trainer = tiny.trainer(max_epochs=1, devices=2, strategy="ddp", limit_val_batches=0, callbacks=[ByRank(path)])
    trainer.fit(SHOT(tiny.classifier()), tiny.noise(23))


@pytest.fixture(autouse=True)
def quick_figures(monkeypatch):
    """A figure is its rounded numbers, so pages are quick to make and differ where their data does."""
    monkeypatch.setattr(figures, "curve", lambda steps, values: repr([steps, [round(v, 4) for v in values]]).encode())
    monkeypatch.setattr(figures, "feature_map", lambda features, _: f"{features.sum():.3f}".encode())
    monkeypatch.setattr(figures, "matrix", lambda values, *_, **__: repr(values).encode())


def shot():
    return SHOT(tiny.classifier(), lr=0.5, seed=0)


@pytest.mark.parametrize("scores", [False, True])
def test_it_equals_a_report_from_predictions(tmp_path, scores):
    method, data = shot(), tiny.noise()
    trainer = tiny.trainer(callbacks=[WriteReport(tmp_path / "r.html"), *[LabelFreeScores()] * scores])
    before = Outputs.join(trainer.predict(method, data))
    trainer.fit(method, data)
    report = Report(method, data, before, Outputs.join(trainer.predict(method, data)))
    assert tiny.block(report, "changed")
    assert (tmp_path / "r.html").read_text("utf-8") == report.html()
    assert ("curve_scores_v_measure" in report.html()) == scores


def test_it_adds_no_pass_and_changes_no_weight(tmp_path):
    runs = []
    for callbacks in ([], [WriteReport(tmp_path / "r.html")]):
        method, batches = shot(), []
        method.model.head.register_forward_hook(lambda *_, seen=batches: seen.append(1))
        tiny.trainer(callbacks=callbacks).fit(method, tiny.noise())
        runs.append((len(batches), method.model.state_dict()))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("scores", [False, True])
def test_a_resumed_fit_gives_the_same_page(tmp_path, scores):
    def fit(name, checkpoint=None):
        saver = ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        callbacks = [WriteReport(tmp_path / f"{name}.html"), saver, *[LabelFreeScores()] * scores]
        tiny.trainer(callbacks=callbacks, enable_checkpointing=True).fit(shot(), tiny.noise(), ckpt_path=checkpoint)
        return (tmp_path / f"{name}.html").read_text("utf-8")

    whole = fit("whole")
    assert fit("halfway", tmp_path / "whole" / "epoch=0.ckpt") == whole
    assert fit("finished", tmp_path / "whole" / "epoch=1.ckpt") == whole


def test_it_says_so_when_it_never_saw_the_source_model(tmp_path):
    (first := tiny.trainer(max_epochs=1)).fit(shot(), tiny.noise())
    first.save_checkpoint(tmp_path / "one.ckpt")
    tiny.trainer(callbacks=[WriteReport(tmp_path / "r.html")]).fit(
        shot(), tiny.noise(), ckpt_path=tmp_path / "one.ckpt"
    )
    assert "the model at step 3" in (tmp_path / "r.html").read_text("utf-8")


def test_with_a_holdout_it_shows_the_training_images(tmp_path):
    data = tiny.noise(16, holdout=0.25)
    tiny.trainer(callbacks=[WriteReport(tmp_path / "r.html")]).fit(shot(), data)
    html = (tmp_path / "r.html").read_text("utf-8")
    assert "These are the training images" in html
    assert {str(at) for at in range(16) if f'<img alt="{at}"' not in html} == set(data.paths)


def test_mistakes_are_refused_before_training(tmp_path):
    for method, path, error, message in [
        (shot(), None, ValueError, "nowhere to write"),
        (shot(), tmp_path, IsADirectoryError, "is a folder"),
    ]:
        with pytest.raises(error, match=message):
            (trainer := tiny.trainer(callbacks=[WriteReport(path)])).fit(method, tiny.noise())
        assert trainer.global_step == 0


def test_a_failed_write_does_not_lose_the_fit(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="could not be written"):
        (trainer := tiny.trainer(callbacks=[WriteReport(tmp_path / "file" / "r.html")])).fit(shot(), tiny.noise())
    assert trainer.state.finished


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_the_first_of_two_processes_writes_without_wandb(tmp_path):
    run_ranks(partial(fit_on_two_processes, tmp_path / "r.html"))
    assert [path.name for path in tmp_path.iterdir()] == ["rank0.html"]
    assert "23 images" in (tmp_path / "rank0.html").read_text("utf-8")
