"""Logging a table's runs, and the table, to W&B."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from sfda_lightning.experiments.table import Table


@dataclass(frozen=True)
class Tracking:
    """Makes one W&B run for each fit and one for the table, all in `group`, with their files under `folder`."""

    project: str
    group: str
    folder: Path

    @contextmanager
    def logger(self, name: str, job_type: str, config: dict[str, Any]) -> Iterator[WandbLogger]:
        """A logger with a run of its own. A bare `WandbLogger` would join any run that the process has open."""
        import wandb

        self.folder.mkdir(parents=True, exist_ok=True)
        place: dict[str, Any] = {"project": self.project, "group": self.group, "dir": self.folder}
        with wandb.init(name=name, job_type=job_type, config=config, reinit="create_new", **place) as run:
            run.define_metric("*", step_metric="trainer/global_step")
            yield WandbLogger(experiment=run, save_dir=self.folder)

    def log_table(self, table: Table) -> None:
        """Log the figures of the table's CSV form."""
        header, *lines = table.values()
        with self.logger("table", "table", {"protocol": table.title, "notes": table.notes}) as logger:
            logger.log_table("results", header, lines)
