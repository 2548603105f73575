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
from sfda_lightning.methods import Method
from sfda_lightning.models import Classifier
from sfda_lightning.outputs import Outputs
from sfda_lightning.reporting import Report, Verdict, write_predictions
from sfda_lightning.resuming import fit_or_resume
from sfda_lightning.rounds import reader, rows_of, spare_labels, that_teach, write_labels
from sfda_lightning.workshop import LABELS_USED, MODEL, PREDICTIONS, REPORT, TO_LABEL, Workshop, refuse_replacing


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

    def outputs(self) -> Outputs:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not have many workers")  # images are decoded ahead, in threads
            batches: Any = self.trainer.predict(self.module, self.data)
        if not batches or not (outputs := Outputs.join(batches)).indices.equal(torch.arange(len(self.data.paths))):
            raise ValueError("The Trainer did not predict every image. Check trainer_options and their callbacks.")
        return outputs

    def write_predictions(self, file: Path, outputs: Outputs, before: Outputs | None = None, **options: Any) -> None:
        paths, classes, open_set = self.data.paths, self.module.model.classes, self.module.open_set
        # A Dataset's rows stay in its own order: its paths are numbers, and users zip the two.
        order = sorted(range(len(paths)), key=paths.__getitem__ if self.data.files else int)
        earlier = None if before is None else before.logits[order]
        write_predictions(
            file, [paths[at] for at in order], outputs.logits[order], classes, open_set, earlier, **options
        )


def _run_apart(job: Job, file: Path) -> None:
    result = job.run()
    if job.trainer.local_rank == 0:
        states = {name: it.state_dict() for name, it in vars(job.module).items() if isinstance(it, State)}
        torch.save((result, job.module.state_dict(), states), file)


@dataclass
class PredictJob(Job):
    file: Path
    overwrite: bool

    def run(self) -> None:
        outputs = self.outputs()
        if self.trainer.is_global_zero:
            refuse_replacing([self.file], self.overwrite)  # it may have appeared meanwhile
            self.write_predictions(self.file, outputs)
        self.trainer.strategy.barrier()


@dataclass
class AdaptJob(Job):
    workshop: Workshop
    guard: CollapseGuard
    logger: Logger | None
    upload_images: bool

    def launch(self) -> Adaptation:
        return Adaptation(self.module, self.data.paths, *super().launch())

    def run(self) -> tuple[Outputs, Outputs, list[str], Verdict]:
        self.before = self.outputs()
        with suppress(NonFiniteError), warnings.catch_warnings():  # the guard has gone back to sound weights
            warnings.filterwarnings("ignore", ".*does not have many workers")
            warnings.filterwarnings("ignore", "Total length of `list`")  # unlabelled images have no validation
            fit_or_resume(self.trainer, self.module, self.data, self.workshop.checkpoint)
        self.after = self.outputs()
        conclusions: Any = self._deliver() if self.trainer.is_global_zero else None
        notes, verdict = self.trainer.strategy.broadcast(conclusions)  # so the others also wait for the files
        return self.before, self.after, notes, verdict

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
                PREDICTIONS: lambda file: self.write_predictions(file, self.after, self.before, taught=taught),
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
