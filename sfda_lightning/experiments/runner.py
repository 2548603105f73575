"""Carries out runs, and keeps source models, checkpoints and records in one folder."""

import json
import logging
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import lightning as L
import torch
from filelock import FileLock, Timeout

from sfda_lightning import Classifier, Views
from sfda_lightning.callbacks import Guide, NonFiniteError
from sfda_lightning.experiments import preflight, records
from sfda_lightning.experiments.images import Images
from sfda_lightning.experiments.records import Record, Results
from sfda_lightning.experiments.tracking import Tracking
from sfda_lightning.methods.checkpoints import plain
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.recipes import trees
from sfda_lightning.recipes.checks import within
from sfda_lightning.recipes.run import (
    BENCHMARKS,
    Cell,
    Run,
    Stage,
    defaults,
    digest,
    method_class,
    own_code,
)
from sfda_lightning.resuming import exit_on_sigterm, fit_or_resume, resumable_trainer
from sfda_lightning.target.guides import GuideUnavailableError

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
        root: The benchmark's folder, or the trees that a recipe is run `on`. With None, records can only be read.
        out: Gets `records/`, `sources/`, `guides/` and `unfinished/`.
        data_options: For every DataModule. Records don't hold them, so they must not change the result.
        trainer_options: The same, for every Trainer.
        tracking: Logs each fit to W&B.
    """

    root: Path | Sequence[Path] | None
    out: Path
    data_options: dict[str, Any] = field(default_factory=dict)
    trainer_options: dict[str, Any] = field(default_factory=dict)
    tracking: Tracking | None = None

    def __post_init__(self) -> None:
        self.out = Path(self.out).expanduser()
        self._images = Images(self.root, self.data_options, self.out / "unfinished" / "images.lock")

    # Many runs

    @exit_on_sigterm()
    def run_all(self, runs: Mapping[Cell, Run]) -> Results:
        """Carry out the runs that have no record, and wait for those of other processes. A failure stops no other."""
        self.check(runs)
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

    def check(self, runs: Mapping[Cell, Run]) -> None:
        """List the images and build the modules of the runs that have no record. A mistake raises a ValueError."""
        self._refuse_other_trees({run.tree for run in runs.values() if run.tree})
        known, passed = self.read_all(runs), set()

        @lru_cache(1)
        def untrained(options: str, *names: str) -> Classifier:
            with within("[model]", Exception):
                return Classifier.from_timm(classes=names, **json.loads(options) | {"pretrained": False})

        for cell, run in runs.items():
            if known.records[cell] or cell in known.failures:
                continue
            with within(f"the task {cell.task}", (ValueError, TypeError, OSError)):
                source, target = self._classes(run, "source"), self._classes(run, "target")
                if source is None or target is None:
                    continue
                preflight.check_classes(cell.task, source, target, run.target.options.get("setting", "closed"))
            for place, stage in (("[source]", run.source), (f"the row {cell.row!r}", run.target)):
                if (key := digest([run.model, source, stage.method, stage.options])) not in passed:
                    model = untrained(json.dumps(run.model), *source)
                    with within(place, (ValueError, TypeError, GuideUnavailableError)):
                        preflight.check_module(self._module(run, stage, model))
                    passed.add(key)

    def recorded_trees(self) -> dict[str, list[str]]:
        """The name and the domains of each tree that the records were made from."""
        found: dict[str, set[str]] = {}
        for tree, record in self._tree_records():
            found.setdefault(tree, set()).update(record["domains"])
        return {tree: sorted(found[tree]) for tree in sorted(found)}

    def read_all(self, runs: Mapping[Cell, Run]) -> Results:
        """The records that exist, with no training or writing. A record that cannot be used counts as a failure."""
        results = Results(dict.fromkeys(runs))
        for cell, run in runs.items():
            try:
                results.records[cell] = self.read(run)
            except ValueError as error:
                results.failures[cell] = f"{type(error).__name__}: {error}"
            if results.records[cell] and not (
                self._images.hashes(run, "source") and self._images.hashes(run, "target")
            ):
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
        current = self._images.hashes(run, "source") | self._images.hashes(run, "target")
        self._refuse_other_files(run, place, record["files"], current)
        if own_code(run.target.method):  # the key covers this method's code, and so its defaults
            return record
        unset = {name: value for name, value in defaults(run.target.method).items() if name not in run.target.options}
        now = plain(unset | _protocol(run, run.target))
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
        self._refuse_other_files(run, str(path), self._source_files(run), self._images.hashes(run, "source"))
        return Classifier.load(path)

    def _train_source(self, run: Run) -> None:
        files = records.file_hashes("source", images := self._images.fetched(run, "source"))
        domain = run.source.data["domain"]
        domain = (f"{run.tree}/" if run.tree else "") + (domain if isinstance(domain, str) else "+".join(domain))
        name = f"source model {domain} seed {run.seed}"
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
        images = self._images.fetched(run, "target")  # first, so that a wrong folder costs no training
        target_files = records.file_hashes("target", images)
        module = self._module(run, run.target, self.source_model(run, wait))
        files = (self._source_files(run) or self._images.hashes(run, "source")) | target_files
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
        } | ({"domains": trees.domains_in(self._images.root(run))} if run.tree else {})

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
        options: dict[str, Any] = stage.options | _protocol(run, stage) | {"seed": run.seed}
        if options.get("guide") is not None:
            options["guide"] = Guide(stage.options["guide"], cache=self.out / "guides")
        return method_class(stage.method)(model, **options)

    def _logger(self, name: str, job_type: str, config: dict[str, Any]) -> AbstractContextManager[Any]:
        log.info("Running: %s", name)
        return self.tracking.logger(name, job_type, config) if self.tracking else nullcontext(False)

    # The images

    def _classes(self, run: Run, side: str) -> list[str] | None:
        """None where the images are absent, and either a benchmark's or no longer needed."""
        try:
            return self._images.classes(run, side)
        except FileNotFoundError:
            if run.datamodule in BENCHMARKS or (side == "source" and self._source_path(run).exists()):
                return None
            raise

    def _tree_records(self) -> Iterator[tuple[str, Record]]:
        every = records.read_every(self.out / "records")
        return ((it["settings"]["source"]["data"]["tree"], it) for it in every if "domains" in it)

    def _refuse_other_trees(self, names: set[str]) -> None:
        """All records under a tree's name are of that one tree, so that a table can be made of them alone."""
        for tree, record in self._tree_records() if names else ():
            if tree in names:
                run = Run.of(record["settings"])
                now = self._images.hashes(run, "source") | self._images.hashes(run, "target")
                root = self._images.root(run)
                if records.other_files(record["files"], now) or not any(
                    (root / it).is_dir() for it in record["domains"]
                ):
                    raise ValueError(
                        f"{self.out} has records of a tree named {tree!r} with other images or labels than {root} "
                        "holds. Use another output folder, or give this tree another name."
                    )

    def _source_files(self, run: Run) -> dict[str, str]:
        note, _ = records.find(self._source_path(run).with_suffix(".json"))
        return note["files"] if note else {}

    def _refuse_other_files(self, run: Run, place: str, saved: dict[str, str], current: dict[str, str]) -> None:
        if side := records.other_files(saved, current):
            root = self._images.root(run)
            raise ValueError(f"{place} was made from other {side} images or labels than {root} holds. {REMEDY}")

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


def _protocol(run: Run, stage: Stage) -> dict[str, Any]:
    """On their benchmarks the papers mirror images and reject by 2-means, unlike the library. A row may differ."""
    papers = run.datamodule in BENCHMARKS
    protocol: dict[str, Any] = {"views": Views(**{"flip": papers} | stage.options.get("views", {}))}
    if papers and stage.options.get("setting") == "open":
        protocol["rejection"] = stage.options.get("rejection", "two-means")
    return protocol
