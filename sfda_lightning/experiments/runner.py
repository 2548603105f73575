"""Carries out runs, and keeps source models, checkpoints and records in one folder."""

import json
import platform
import time
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lightning as L
import torch
from filelock import FileLock
from lightning.pytorch.callbacks import ModelCheckpoint

import sfda_lightning
from sfda_lightning import Classifier, Views, data
from sfda_lightning.experiments.run import Run, Stage
from sfda_lightning.files import atomic
from sfda_lightning.methods.module import ClassifierModule

FORMAT_VERSION = 1
PACKAGES = ("sfda-lightning", "torch", "torchvision", "lightning", "timm", "pot", "pillow")


@dataclass
class Runner:
    """Reads images from `root` and writes under `out`. Several processes may share one `out`."""

    root: Path
    out: Path
    data_options: dict[str, Any] = field(default_factory=dict)
    trainer_options: dict[str, Any] = field(default_factory=dict)

    def record_path(self, run: Run) -> Path:
        return self.out / "records" / f"{run.key}.json"

    def record(self, run: Run) -> dict[str, Any]:
        """The run's record, after carrying it out if there is none yet."""
        path = self.record_path(run)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock(run.key):
            if not path.exists():
                record = self._carry_out(run)
                with atomic(path) as temporary:
                    temporary.write_text(json.dumps(record, indent=1) + "\n")
                self._checkpoint(run.key).unlink(missing_ok=True)
        return json.loads(path.read_text())

    def source_model(self, run: Run) -> Classifier:
        """The run's source model, trained if it is not there yet."""
        path = self.out / "sources" / f"{run.source_key}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock(run.source_key):
            if not path.exists():
                images = self._data(run, run.source)
                torch.manual_seed(run.seed)
                module = self._module(run, run.source, Classifier.from_timm(classes=images.classes, **run.model))
                self._fit(run, run.source, run.source_key, module, images)
                module.model.save(path)
                self._checkpoint(run.source_key).unlink(missing_ok=True)
        return Classifier.load(path)

    def _carry_out(self, run: Run) -> dict[str, Any]:
        module, images = self._module(run, run.target, self.source_model(run)), self._data(run, run.target)
        started = time.monotonic()
        trainer = self._fit(run, run.target, run.key, module, images)
        [metrics] = trainer.test(module, images, verbose=False)
        return {
            "format_version": FORMAT_VERSION,
            "settings": asdict(run),
            "arguments": dict(module.hparams),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
            "device": f"{trainer.world_size} x {trainer.strategy.root_device.type}",
            "files": {"source": self._data(run, run.source).fingerprint, "target": images.fingerprint},
            "images": images.num_images,
            "steps": trainer.global_step,
            "seconds": round(time.monotonic() - started),
            "metrics": {name.removeprefix("test/"): value for name, value in metrics.items()},
            "per_class": module.evaluation.per_class,
            "epochs": module.history.epochs,
        }

    def _fit(self, run: Run, stage: Stage, key: str, module: ClassifierModule, images: Any) -> L.Trainer:
        checkpoint = self._checkpoint(key)
        options = {"logger": False, "num_sanity_val_steps": 0, "enable_model_summary": False, "devices": 1}
        trainer = L.Trainer(
            max_epochs=stage.epochs,
            max_steps=stage.steps or -1,
            precision=run.precision,  # type: ignore[arg-type]
            callbacks=[ModelCheckpoint(checkpoint.parent, checkpoint.stem, enable_version_counter=False)],
            **options | self.trainer_options,
        )
        if stage.epochs or stage.steps:
            trainer.fit(module, images, ckpt_path=checkpoint if checkpoint.exists() else None)
        return trainer

    def _module(self, run: Run, stage: Stage, model: Classifier) -> ClassifierModule:
        options = stage.options | {"views": Views(**stage.options.get("views", {})), "seed": run.seed}
        return getattr(sfda_lightning, stage.method)(model, **options)

    def _data(self, run: Run, stage: Stage) -> data.DomainDataModule:
        return getattr(data, run.datamodule)(self.root, **stage.data, **self.data_options)

    def _checkpoint(self, key: str) -> Path:
        return self.out / "unfinished" / key / "epoch.ckpt"

    def _lock(self, key: str) -> FileLock:
        return FileLock(self.out / "unfinished" / f"{key}.lock")
