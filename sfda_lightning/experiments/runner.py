"""Carries out runs, and keeps source models, checkpoints and records in one folder."""

import logging
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import lightning as L
import torch
from filelock import FileLock, Timeout

from sfda_lightning import Classifier, Views, data
from sfda_lightning.callbacks import Guide, NonFiniteError
from sfda_lightning.experiments import records
from sfda_lightning.experiments.records import Record, Results
from sfda_lightning.experiments.tracking import Tracking
from sfda_lightning.methods.checkpoints import plain
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.recipes.run import Cell, Run, Stage, defaults, digest, method_class, own_code
from sfda_lightning.resuming import exit_on_sigterm, fit_or_resume, resumable_trainer

POLL_SECONDS = 1.0
TRAINER_DEFAULTS: dict[str, Any] = {"num_sanity_val_steps": 0, "enable_model_summary": False, "devices": 1}
REMEDY = "Use another output folder, or delete it to make it again."
log = logging.getLogger(__name__)


class SourceFailed(RuntimeError):
    """A source model could not be trained, so every run that starts from it fails."""


@dataclass
class Runner:
    """Reads images from `root` and writes under `out`. A run takes one device; several processes may share one `out`.

    Args:
        root: The benchmark's folder. With None, records can only be read.
        out: Gets `records/`, `sources/`, `guides/` and `unfinished/`.
        data_options: For every DataModule. Records don't hold them, so they must not change the result.
        trainer_options: The same, for every Trainer.
        tracking: Logs each fit to W&B.
    """

    root: Path | None
    out: Path
    data_options: dict[str, Any] = field(default_factory=dict)
    trainer_options: dict[str, Any] = field(default_factory=dict)
    tracking: Tracking | None = None

    def __post_init__(self) -> None:
        self.out = Path(self.out).expanduser()
        self._hashes: dict[str, dict[str, str]] = {}  # hashing a large domain takes minutes

    # Many runs

    @exit_on_sigterm()
    def run_all(self, runs: Mapping[Cell, Run]) -> Results:
        """Carry out the runs that have no record, and wait for those of other processes. A failure stops no other."""
        failures: dict[Cell, str] = {}
        failed_sources: dict[str, str] = {}
        waiting = dict(runs)
        while waiting:
            for cell, run in list(waiting.items()):
                try:
                    if run.source_key in failed_sources and not self.read(run):
                        failures[cell] = failed_sources[run.source_key]
                    else:
                        self.record(run, str(cell), wait=False)
                except Timeout:
                    continue
                except Exception as error:
                    failures[cell] = f"{type(error).__name__}: {error}"
                    if isinstance(error, SourceFailed):
                        failed_sources[run.source_key] = failures[cell]
                    explained = isinstance(error.__cause__ or error, ValueError | OSError | NonFiniteError)
                    log.error("Failed: %s: %s", cell, error, exc_info=not explained)
                del waiting[cell]
            time.sleep(POLL_SECONDS if waiting else 0)
        results = self.read_all(runs)
        results.failures |= failures
        return results

    def read_all(self, runs: Mapping[Cell, Run]) -> Results:
        """The records that exist, with no training or writing. A record that cannot be used counts as a failure."""
        results = Results(dict.fromkeys(runs))
        for cell, run in runs.items():
            try:
                results.records[cell] = self.read(run)
            except ValueError as error:
                results.failures[cell] = f"{type(error).__name__}: {error}"
            if results.records[cell] and not (self._at_hand(run, "source") and self._at_hand(run, "target")):
                results.checked = False
        return results

    # One run

    def record_path(self, run: Run) -> Path:
        return self.out / "records" / f"{run.key}.json"

    def read(self, run: Run) -> Record | None:
        """The run's record, if there is one. Raises if it was made from other images, or under other defaults."""
        record, place = records.find(self.record_path(run))
        if record is None:
            return None
        self._refuse_other_files(place, record["files"], self._at_hand(run, "source") | self._at_hand(run, "target"))
        if own_code(run.target.method):  # the key covers this method's code, and so its defaults
            return record
        unset = {name: value for name, value in defaults(run.target.method).items() if name not in run.target.options}
        now = plain(unset | _protocol(run.target))
        recorded = record["arguments"].items()
        if changed := {name: was for name, was in recorded if records.other_default(was, now.get(name))}:
            raise ValueError(f"{place} was made when the defaults were {changed}. {REMEDY}")
        return record

    @exit_on_sigterm()
    def record(self, run: Run, name: str | None = None, wait: bool = True) -> Record:
        """The run's record, after carrying it out if there is none yet.

        `name` is for the log and W&B. Without `wait`, raises `filelock.Timeout` if another process has the run.
        """
        with self._working_on(run.key, wait):
            if self.read(run) is None:
                records.write(self.record_path(run), self._carry_out(run, name or run.key, wait))
        return self.read(run)  # type: ignore[return-value]

    @exit_on_sigterm()
    def source_model(self, run: Run, wait: bool = True) -> Classifier:
        """The run's source model, trained if it is not there yet. Once it is, the source's images may be absent."""
        path = self._source_path(run)
        with self._working_on(run.source_key, wait):
            if not path.exists():
                try:
                    self._train_source(run)
                except Exception as error:
                    raise SourceFailed(f"The source model could not be trained: {error}") from error
        if not path.with_suffix(".json").exists():
            warnings.warn(f"{path} has no .json file beside it, so its training images are unknown.", stacklevel=2)
        self._refuse_other_files(str(path), self._source_files(run), self._at_hand(run, "source"))
        return Classifier.load(path)

    def _train_source(self, run: Run) -> None:
        images, files = self._prepared(run, "source")
        domain = run.source.data["domain"]
        name = f"source model {domain if isinstance(domain, str) else '+'.join(domain)} seed {run.seed}"
        torch.manual_seed(run.seed)
        module = self._module(run, run.source, Classifier.from_timm(classes=images.classes, **run.model))
        settings = asdict(run) | {"target": None}
        with self._logger(name, "source", settings) as logger:
            self._fit(run, run.source, self._checkpoint(run.source_key, files), module, images, logger)
        path = self._source_path(run)
        note = {"settings": settings, "files": files, "epochs": module.history.epochs}
        records.write(path.with_suffix(".json"), note)
        module.model.save(path)  # last, since it marks the work as done

    def _carry_out(self, run: Run, name: str, wait: bool) -> Record:
        images, target_files = self._prepared(run, "target")  # first, so that a wrong folder costs no training
        module = self._module(run, run.target, self.source_model(run, wait))
        files = (self._source_files(run) or self._at_hand(run, "source")) | target_files
        started = time.monotonic()
        with self._logger(name, run.target.method, asdict(run) | {"key": run.key}) as logger:
            trainer = self._fit(run, run.target, self._checkpoint(run.key, files), module, images, logger)
            [metrics] = trainer.test(module, images, verbose=False)
        return {
            "settings": asdict(run),
            "arguments": module.settings,
            "device": f"{trainer.world_size} x {trainer.strategy.root_device.type}",
            "files": files,
            "images": images.num_images,
            "steps": trainer.global_step,
            "seconds": round(time.monotonic() - started),
            "metrics": {name.removeprefix("test/"): value for name, value in metrics.items()},
            "per_class": module.evaluation.per_class,
            "epochs": module.history.epochs,
        }

    def _fit(self, run: Run, stage: Stage, checkpoint: Path, module: Any, images: Any, logger: Any) -> L.Trainer:
        trainer = resumable_trainer(
            checkpoint,
            max_epochs=stage.epochs,
            max_steps=stage.steps or -1,
            precision=run.precision,
            **{"logger": logger} | TRAINER_DEFAULTS | self.trainer_options,
        )
        if trainer.num_devices * trainer.num_nodes > 1:  # the other ranks would wait for this one's lock
            raise ValueError("A run takes one device. Start one process for each, all with the same output folder.")
        if stage.epochs or stage.steps:
            fit_or_resume(trainer, module, images, checkpoint)
        return trainer

    def _module(self, run: Run, stage: Stage, model: Classifier) -> ClassifierModule:
        options: dict[str, Any] = stage.options | _protocol(stage) | {"seed": run.seed}
        if "guide" in options:
            options["guide"] = Guide(stage.options["guide"], cache=self.out / "guides")
        return method_class(stage.method)(model, **options)

    def _logger(self, name: str, job_type: str, config: dict[str, Any]) -> AbstractContextManager[Any]:
        log.info("Running: %s", name)
        return self.tracking.logger(name, job_type, config) if self.tracking else nullcontext(False)

    # The images, and their hashes

    def _data(self, run: Run, stage: Stage) -> data.DomainDataModule:
        if self.root is None:
            raise FileNotFoundError("Training needs the benchmark's images. Give their folder as the root.")
        return getattr(data, run.datamodule)(self.root, **stage.data, **self.data_options)

    def _prepared(self, run: Run, side: str) -> tuple[data.DomainDataModule, dict[str, str]]:
        images = self._data(run, getattr(run, side))
        with self._working_on("images", wait=True):  # or each process would download its own copy
            images.prepare_data()
        return images, records.file_hashes(side, images)

    def _at_hand(self, run: Run, side: str) -> dict[str, str]:
        """The hashes of the "source" or "target" images, or none where those are absent."""
        stage = getattr(run, side)
        if (key := digest([side, run.datamodule, stage.data])) not in self._hashes:
            with suppress(FileNotFoundError):
                self._hashes[key] = records.file_hashes(side, self._data(run, stage))
        return self._hashes.get(key, {})

    def _source_files(self, run: Run) -> dict[str, str]:
        note, _ = records.find(self._source_path(run).with_suffix(".json"))
        return note["files"] if note else {}

    def _refuse_other_files(self, place: str, saved: dict[str, str], current: dict[str, str]) -> None:
        if side := records.other_files(saved, current):
            raise ValueError(f"{place} was made from other {side} images or labels than {self.root} holds. {REMEDY}")

    # The output folder

    def _source_path(self, run: Run) -> Path:
        return self.out / "sources" / f"{run.source_key}.safetensors"

    def _checkpoint(self, key: str, files: dict[str, str]) -> Path:
        return self.out / "unfinished" / key / f"{digest([key, files])}.ckpt"  # other images start afresh

    @contextmanager
    def _working_on(self, key: str, wait: bool) -> Iterator[None]:
        """Keep other processes from this work, and delete its checkpoints if it succeeds."""
        with FileLock(self.out / "unfinished" / f"{key}.lock", blocking=wait):
            yield
            shutil.rmtree(self.out / "unfinished" / key, ignore_errors=True)


def _protocol(stage: Stage) -> dict[str, Any]:
    """The papers mirror images and reject by 2-means, unlike the library's defaults. A row may say otherwise."""
    protocol: dict[str, Any] = {"views": Views(**{"flip": True} | stage.options.get("views", {}))}
    if stage.options.get("setting") == "open":
        protocol["rejection"] = stage.options.get("rejection", "two-means")
    return protocol
