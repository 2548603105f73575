"""A user's Dataset, DataLoader or LightningDataModule, given to a Trainer or to `as_datamodule`."""

import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from sfda_lightning.data import DatasetDataModule, as_datamodule
from sfda_lightning.methods import SHOT
from sfda_lightning.outputs import Outputs
from sfda_lightning.testing.toys import differing, quiet_trainer, toy_images, toy_model

IMAGES, LABELS = toy_images(24)
TARGET, OTHER = TensorDataset(IMAGES[:16], LABELS[:16]), TensorDataset(IMAGES[16:], LABELS[16:])


class Own(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append(stage)
        self.dataset = TARGET if stage == "fit" else OTHER

    def teardown(self, stage):
        self.calls.append("teardown")

    def train_dataloader(self):
        return DataLoader(self.dataset, 8, shuffle=True)

    def test_dataloader(self):
        return [DataLoader(self.dataset, 4)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        raise AssertionError("this hook is for the user's own batches")


def fitted(*data, ckpt_path=None, **options):
    method = SHOT(toy_model(), seed=0)
    (trainer := quiet_trainer(**{"max_epochs": 1} | options)).fit(method, *data, ckpt_path=ckpt_path)
    return method, trainer


def test_as_datamodule_takes_the_stages_loader_or_a_stand_in():
    fit, predict = as_datamodule(first := Own()), as_datamodule(second := Own(), "predict")
    assert (first.calls, fit.num_images, fit.batch_size, fit.has_unlabelled) == (["prepare", "fit"], 16, 8, False)
    assert (second.calls, predict.num_images, predict.has_unlabelled) == (["prepare", "test"], 8, True)
    assert as_datamodule(fit) is fit


def test_the_batch_size_is_the_given_one_or_the_loaders_or_the_usual():
    def size(source, **options):
        return as_datamodule(source, usual_batch_size=32, **options).batch_size

    loader = DataLoader(TARGET, 4)
    assert (size(loader, batch_size=6), size(loader, batch_size=None), size(TARGET)) == (6, 4, 32)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"source": DataLoader(OTHER), "target": DataLoader(TARGET)}, r"loaders \['source', 'target'\]"),
        ({"train": TARGET, "test": OTHER}, "parts 'train', 'test'"),
        (L.LightningDataModule(), "no train_dataloader"),
    ],
)
def test_what_is_not_one_set_of_images_is_refused(source, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        as_datamodule(source)


@pytest.mark.filterwarnings("error:You defined a `validation_step`")
def test_every_source_trains_the_same_model():
    expected, _ = fitted(DatasetDataModule(TARGET, batch_size=8))
    for source in (DataLoader(TARGET, 8, shuffle=True), own := Own()):
        method, trainer = fitted(source)
        assert not differing(method.state_dict(), expected.state_dict())
    assert (own.calls, trainer.datamodule) == (["prepare", "fit", "teardown"], own)


def test_one_trainer_takes_one_source_after_another():
    method, trainer = fitted(DataLoader(TARGET, 8), DataLoader(OTHER, 8))
    assert (method.data.num_images, len(method.data.paths)) == (16, 8)
    validated = trainer.callback_metrics["val/accuracy"].item()
    assert trainer.test(method, own := Own(), verbose=False)[0]["test/accuracy"] == validated
    assert trainer.validate(method, OTHER, verbose=False)[0]["val/accuracy"] == validated
    outputs = Outputs.join(trainer.predict(method, [(image, "a name") for image in IMAGES[16:]]))
    assert (outputs.logits.argmax(1) == LABELS[16:]).float().mean() == validated
    assert own.calls == ["prepare", "test", "teardown"]
    with pytest.raises(TypeError, match="Give the Trainer the images"):
        quiet_trainer().fit(method)


def test_a_run_resumes(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole, _ = fitted(Own(), max_epochs=2, callbacks=[saver])
    resumed, _ = fitted(Own(), max_epochs=2, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert not differing(whole.state_dict(), resumed.state_dict())


def test_two_processes_train_what_they_would_on_our_datamodule():
    command = [sys.executable, "-m", "tests.data.test_foreign"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)


if __name__ == "__main__":
    sources = DatasetDataModule(TARGET, batch_size=8), Own(), DataLoader(TARGET, 8)
    first, *others = (fitted(source, devices=2, strategy="ddp_fork")[0].model.state_dict() for source in sources)
    assert differing(first, toy_model().state_dict())
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)
