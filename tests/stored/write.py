"""Writes a release's files into a new folder, once: `python -m tests.stored.write tests/stored/v2`.

The files in v1 are from commit 7af7945. Never write a folder again.
"""

import gzip
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file

from sfda_lightning import Classifier
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.experiments import Runner
from sfda_lightning.recipes import Recipe
from sfda_lightning.target import TimmGuide
from sfda_lightning.testing.toys import quiet_trainer
from tests.stored import scenes


def write_models(out, data):
    custom = Classifier.wrap(scenes.network(), scenes.CLASSES, **scenes.PIXELS)
    data.bind(custom)
    batch, optimizer = data.scoring_images[list(range(24))], torch.optim.Adam(custom.train().parameters(), 0.02)
    for _ in range(25):
        F.cross_entropy(custom(batch.images[..., :16, :16] / 270), batch.labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    wrapped = Classifier.wrap(transformers.ResNetForImageClassification(config), scenes.CLASSES, **scenes.PIXELS)
    new = Classifier.from_timm("test_resnet", scenes.CLASSES, 16, pretrained=False, bottleneck=8)
    for weight in new.parameters():
        weight.data.copy_(scenes.pattern(*weight.shape) - 0.45).div_(weight[0].numel() ** 0.5)
    models = {"custom": custom, "transformers": wrapped, "timm": new}
    for name, model in models.items():
        model.eval().save(out / f"{name}.safetensors")
    (out / "timm.safetensors.gz").write_bytes(gzip.compress((out / "timm.safetensors").read_bytes(), mtime=0))
    (out / "timm.safetensors").unlink()
    return {f"logits/{name}": model(scenes.pattern(2, 3, 16, 16)).detach() for name, model in models.items()}


def write_checkpoints(out, data, scratch):
    TimmGuide._network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    ends = {}
    for name in scenes.METHODS:
        method, saver = scenes.method(name, scenes.load_model(out)), ModelCheckpoint(name, "{epoch}", save_top_k=-1)
        quiet_trainer(max_epochs=scenes.EPOCHS, callbacks=[saver, *scenes.watchers(name, scratch)]).fit(method, data)
        shutil.copy(Path(name, "epoch=0.ckpt"), out / f"{name}.ckpt")
        ends |= {f"{name}/{key}": value.contiguous() for key, value in method.model.state_dict().items()}
    return ends


def write_record(out, scratch):
    for domain in ("amazon", "webcam"):
        scenes.write_images(scratch / "office31" / domain)
    (scratch / "tiny.toml").write_text(scenes.RECIPE)
    runs = Recipe.load(scratch / "tiny.toml").runs(["A:W"], ["source", "shot", "crco"], precision="32-true")
    Runner(scratch / "office31", scratch / "runs", trainer_options={"enable_progress_bar": False}).run_all(runs)
    shutil.copytree(scratch / "runs/records", out / "records")


if __name__ == "__main__":
    torch.manual_seed(0)
    out, scratch = Path(sys.argv[1]).absolute(), Path(tempfile.mkdtemp())
    out.mkdir()
    data = ImageFolderDataModule(scenes.write_images(scratch / "images"), batch_size=8)
    with chdir(scratch):
        expected = write_models(out, data) | write_checkpoints(out, data, scratch)
    save_file(expected, out / "expected.safetensors")
    write_record(out, scratch)
