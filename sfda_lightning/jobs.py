"""What `adapt` and `predict` do once their arguments are checked, on each of the Trainer's processes."""

import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import Logger, WandbLogger

from sfda_lightning import internals
from sfda_lightning.callbacks import CollapseGuard, NonFiniteError, State
from sfda_lightning.data import DomainDataModule
from sfda_lightning.fit.passes import restoring
from sfda_lightning.methods import Consensus, Method
from sfda_lightning.models import Classifier
from sfda_lightning.outputs import Outputs
from sfda_lightning.reporting import Report, Verdict, write_predictions
from sfda_lightning.reporting.predictions import COLUMNS, prediction_rows
from sfda_lightning.resuming import fit_or_resume
from sfda_lightning.rounds import reader, rows_of, spare_labels, that_teach, write_labels
from sfda_lightning.spreadsheets import write_csv
from sfda_lightning.workshop import LABELS_USED, MODEL, PREDICTIONS, REPORT, TO_LABEL, Workshop, refuse_replacing

SKIPPED = "The Trainer did not predict every image. Check trainer_options and their callbacks."


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` returns. `before` and `after` are in the order of `paths`. `verdict` and `notes` head the report."""

    method: Method
    paths: list[str]
    before: Outputs
    after: Outputs
    notes: list[str]
    verdict: Verdict

    @property
    def model(self) -> Classifier:
        return self.method.model


@dataclass
class Job:
    """Several calls of one Trainer. Where its strategy spawns or forks, they share the same processes."""

    trainer: L.Trainer
    module: Method
    data: DomainDataModule

    def run(self) -> Any:
        raise NotImplementedError

    def launch(self) -> Any:
        if not (spawner := internals.take_spawner(self.trainer)):
            return self.run()
        with tempfile.TemporaryDirectory() as folder:  # Lightning's queue would block on so large a result
            spawner.launch(_run_apart, self, file := Path(folder, "result"))
            result, weights, states = torch.load(file, "cpu", weights_only=False)
        self.module.load_state_dict(weights)
        for name, state in states.items():
            getattr(self.module, name).load_state_dict(state)
        self.module.eval()
        return result

    def predict(self, **options: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not have many workers")  # images are decoded in threads
            return self.trainer.predict(self.module, self.data, **options)

    def order(self) -> list[int]:
        """That of a file's rows. A Dataset's stay in its own: its paths are numbers, and users zip the two."""
        paths = self.data.paths
        return sorted(range(len(paths)), key=paths.__getitem__ if self.data.files else int)


def _run_apart(job: Job, file: Path) -> None:
    result = job.run()
    if job.trainer.local_rank == 0:
        states = {name: it.state_dict() for name, it in vars(job.module).items() if isinstance(it, State)}
        torch.save((result, job.module.state_dict(), states), file)


class _Rows(L.Callback):
    """Turns each batch into rows of the file, so that no features or logits pile up."""

    def __init__(self, paths: list[str]) -> None:
        self.paths, self.rows = paths, list[tuple[str, ...]]()

    def on_predict_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Outputs, *_: Any, **__: Any) -> None:
        paths = [self.paths[at] for at in outputs.indices.tolist()]
        self.rows += prediction_rows(paths, outputs.logits, pl_module.model.classes, pl_module.open_set)


@dataclass
class PredictJob(Job):
    file: Path
    overwrite: bool

    def run(self) -> None:
        internals.callbacks(self.trainer).append(made := _Rows(self.data.paths))
        with restoring([self.data], "streams"):
            self.data.streams = True
            self.predict(return_predictions=False)
        if [row[0] for row in made.rows] != made.paths:
            raise ValueError(SKIPPED)
        if self.trainer.is_global_zero:
            refuse_replacing([self.file], self.overwrite)  # it may have appeared meanwhile
            write_csv(self.file, [COLUMNS, *(made.rows[at] for at in self.order())])
        self.trainer.strategy.barrier()


@dataclass
class AdaptJob(Job):
    workshop: Workshop
    guard: CollapseGuard
    logger: Logger | None
    upload_images: bool
    alone: bool  # no code of the user's runs, which might read each epoch's scores or change the model between steps

    def launch(self) -> Adaptation:
        return Adaptation(self.module, self.data.paths, *super().launch())

    def run(self) -> tuple[Outputs, Outputs, list[str], Verdict]:
        # Then the fit's own first and last pass are the predictions.
        same = self.data.scores_training_images and type(self.module).predict_step is Method.predict_step
        before = None if same else self._outputs()
        self._fit()
        self.after = (same and self.alone and self.module.target_pass.latest) or self._outputs()
        scores: Any = self.module.states["scores"]
        self.before = before or (self.after if scores.refreshed_at is None else scores.source.cpu())  # None: no step
        conclusions: Any = self._deliver() if self.trainer.is_global_zero else None
        notes, verdict = self.trainer.strategy.broadcast(conclusions)  # so the others also wait for the files
        return self.before, self.after, notes, verdict

    def _fit(self) -> None:
        trainer, module = self.trainer, self.module
        # A guide's labels are fixed, so a pass before the last epoch would only draw a curve.
        sparing = self.alone and isinstance(module, Consensus) and hasattr(module, "guide")
        if sparing and (trainer.check_val_every_n_epoch, trainer.val_check_interval) == (1, 1.0):
            trainer.check_val_every_n_epoch = trainer.max_epochs or 1
        with (
            restoring([module.target_pass], "reviews_each_epoch"),
            suppress(NonFiniteError),  # the guard has gone back to sound weights
            warnings.catch_warnings(),
        ):
            module.target_pass.reviews_each_epoch = not sparing
            warnings.filterwarnings("ignore", ".*does not have many workers")
            warnings.filterwarnings("ignore", "Total length of `list`")  # unlabelled images have no validation
            fit_or_resume(trainer, module, self.data, self.workshop.checkpoint)

    def _outputs(self) -> Outputs:
        batches = self.predict()
        if not batches or not (outputs := Outputs.join(batches)).indices.equal(torch.arange(len(self.data.paths))):
            raise ValueError(SKIPPED)
        return outputs

    def _write_predictions(self, file: Path, taught: dict[str, str]) -> None:
        paths, order, model = self.data.paths, self.order(), self.module.model
        after, before = self.after.logits[order], self.before.logits[order]
        write_predictions(file, [paths[at] for at in order], after, model.classes, self.module.open_set, before, taught)

    @cached_property
    def _report(self) -> Report:
        """Made last, once the model is safe."""
        notes = []
        if self.guard.cause:
            step = self.guard.sound_step
            kept = f"the model of step {step}, the last sound one" if step else "the source model"
            notes = [f"Adaptation collapsed: {self.guard.cause}. These results are from {kept}. A lower `lr` may help."]
        return Report(self.module, self.data, self.before, self.after, notes)

    def _deliver(self) -> tuple[list[str], Verdict]:
        model, labels = self.module.model.eval(), getattr(self.module.states.get("given"), "found", {})
        taught = that_teach(labels)
        spare_labels(self.workshop.out, labels, reader(self.data, model.classes, bool(self.module.open_set)))
        self.workshop.deliver(
            {
                MODEL: model.save,
                PREDICTIONS: lambda file: self._write_predictions(file, taught),
                **({LABELS_USED: lambda file: write_labels(file, rows_of(labels))} if labels else {}),
                TO_LABEL: lambda file: write_labels(
                    file, [(it.exact_path, "", it.use) for it in self._report.questions]
                ),
                REPORT: lambda file: self._report.write(file),
            }
        )
        if isinstance(self.logger, WandbLogger):
            self._report.log(self.logger, self.upload_images)
        return self._report.notes, self._report.verdict
