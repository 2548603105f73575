"""A report in a Weights & Biases run."""

import io
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from PIL import Image

from sfda_lightning.models import Classifier
from sfda_lightning.reporting.blocks import Block, Card, Chart, Charts, Gallery, Matrix, Measure, Section, Table
from sfda_lightning.reporting.figures import COLOUR_NAMES
from sfda_lightning.reporting.verdict import Verdict


@rank_zero_only
def log_summary(
    logger: WandbLogger, config: dict[str, Any], summary: list[Measure], notes: list[str], verdict: Verdict
) -> None:
    if not isinstance(logger, WandbLogger):
        raise TypeError(f"Report.log needs a WandbLogger, not {type(logger).__name__}. For a file, use Report.write.")
    run = logger.experiment
    logger.log_hyperparams(config)
    for measure in summary:
        run.summary[f"report/{measure.key}_after"] = measure.after
        if measure.before is not None:
            run.summary[f"report/{measure.key}_before"] = measure.before
    run.summary["report/verdict"] = verdict.outcome
    run.summary["report/verdict_why"] = " ".join([verdict.headline, *verdict.reasons])
    for when, accuracy in zip(("before", "after"), verdict.accuracies or (), strict=False):
        run.summary[f"report/accuracy_{when}_low"] = accuracy.low
        run.summary[f"report/accuracy_{when}_high"] = accuracy.high
    if notes:
        run.summary["report/notes"] = " ".join(notes)


@rank_zero_only
def log_sections(logger: WandbLogger, sections: list[Section], page: str | None) -> None:
    """Thumbnails and file names are sent only together with the `page`, which holds them too."""
    media = dict(item for section in sections for block in section.blocks for item in _media(block, page is not None))
    if page is not None:
        media["page"] = wandb.Html(io.StringIO(page), inject=False)
    # A user's metric can name a curve, and W&B makes a file of each key.
    logger.log_metrics({"report/" + re.sub(r"\W", "_", key): value for key, value in media.items()})


@rank_zero_only
def log_model(logger: WandbLogger, model: Classifier, method: str) -> None:
    run = logger.experiment
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, "model.safetensors"))
        artifact = wandb.Artifact(f"adapted-model-{run.id}", "model", metadata={"method": method})
        artifact.add_file(str(file))  # takes a copy
        run.log_artifact(artifact)


def _media(block: Block, images: bool) -> Iterator[tuple[str, Any]]:
    match block:
        case Table():
            yield block.key, wandb.Table([column.title for column in block.columns], [list(row) for row in block.rows])
        case Gallery():
            rows = [_row(card, images) for card in block.cards]
            yield block.key, wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
        case Charts():
            legend = [f"{COLOUR_NAMES[colour]}: {meaning}" for colour, meaning in block.legend]
            yield from (_captioned(chart, legend) for chart in block.charts)
        case Matrix():
            yield _captioned(block.chart, [f"{number}: {name}" for number, name in block.names])


def _row(card: Card, images: bool) -> dict[str, Any]:
    row = {name: value for name, value in card._asdict().items() if name not in ("jpeg", "path")}
    return {"image": wandb.Image(Image.open(io.BytesIO(card.jpeg))), "path": card.path, **row} if images else row


def _captioned(chart: Chart, legend: list[str]) -> tuple[str, wandb.Image]:
    return chart.key, wandb.Image(Image.open(io.BytesIO(chart.png)), caption=" · ".join([chart.title, *legend]))
