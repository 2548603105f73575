"""The report of one adaptation."""

import base64
import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sfda_lightning.data import DomainDataModule
from sfda_lightning.files import atomic
from sfda_lightning.functional.metrics import order_note
from sfda_lightning.outputs import Outputs
from sfda_lightning.reporting.blocks import readable
from sfda_lightning.reporting.comparison import Comparison

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger

    from sfda_lightning.methods import Method


class Report:
    """What adaptation changed. Make it on one process; it needs no other, and runs no network.

    Args:
        method: The method after its fit.
        data: The DataModule that it was given.
        before: The source model's outputs, as from `Outputs.join(trainer.predict(method, data))`.
        after: The adapted model's.
        notes: Sentences to show at the top.
        training_images: Whether the outputs are of the training images, where those are not the ones predicted on.
    """

    def __init__(
        self,
        method: "Method",
        data: DomainDataModule,
        before: Outputs,
        after: Outputs,
        notes: Sequence[str] = (),
        *,
        training_images: bool = False,
    ) -> None:
        from sfda_lightning.reporting import method_sections, sections  # these import matplotlib and scikit-learn

        notes = [notes] if isinstance(notes, str) else list(notes)
        images, paths = data.scoring_images, data.paths
        if training_images:
            images, paths, scored_paths = *data.training_images, paths
            if paths != scored_paths:
                notes.append("These are the training images. Only the validation curves are about the held-out ones.")
        both = Comparison(images, paths, method.model.classes, method.open_set, before, after)
        if note := getattr(method.states.get("guide"), "note", None):
            notes.append(note)
        if note := order_note(both.before.outputs.predictions, both.labels, both.classes):
            notes.append(note)
        self.model, self.image_count, self.labelled_count = method.model, len(both), int(both.labelled.sum())
        self.notes = [readable(note) for note in notes]
        self.config = {
            **method.settings,
            "method": type(method).__name__,
            "model": json.loads(method.model.describe()) | {"classes": both.classes},
        }
        self.summary = sections.summary(both)
        parts = [
            sections.galleries(both),
            sections.accuracy(both),
            sections.predicted_classes(both),
            method_sections.assumed_shares(method, both.classes),
            sections.feature_maps(both),
            method_sections.curves(method),
            method_sections.energies(method, both.classes),
            method_sections.relationships(method, both.classes, both.after.counts),
        ]
        self.sections = [section for section in parts if section is not None]

    def html(self) -> str:
        """The whole page, with its thumbnails inside."""
        import jinja2

        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters |= {"base64": lambda data: base64.b64encode(data).decode(), "shown_as": _shown_as}
        return templates.get_template("report.html.jinja").render(report=self)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file that needs nothing else, atomically."""
        with atomic(path) as temporary:
            temporary.write_text(self.html(), encoding="utf-8", errors="backslashreplace")

    def log(self, logger: "WandbLogger", images: bool = False) -> None:
        """Log the figures, the tables, the config and the model to W&B.

        Only `images=True` also sends the galleries' thumbnails and file names, and the page that holds them.
        """
        from sfda_lightning.reporting.wandb_run import log_model, log_sections, log_summary

        log_summary(logger, self.config, self.summary, self.notes)
        log_sections(logger, self.sections, self.html() if images else None)
        log_model(logger, self.model, self.config["method"])


def _shown_as(value: float, kind: str) -> str:
    return format(value, {"count": ",", "share": ".1%", "number": ".2f" if value < 100 else ".0f"}[kind])
