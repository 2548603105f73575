"""The report of one adaptation."""

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sfda_lightning.data import DomainDataModule
from sfda_lightning.files import atomic
from sfda_lightning.functional.metrics import order_note
from sfda_lightning.outputs import Outputs
from sfda_lightning.reporting.blocks import readable
from sfda_lightning.reporting.comparison import Comparison, among
from sfda_lightning.reporting.questions import questions
from sfda_lightning.reporting.signs import verdict
from sfda_lightning.rounds import rows_of
from sfda_lightning.spreadsheets import to_cell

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
        guide: Any = method.states.get("guide")
        given = getattr(method.states.get("given"), "found", {})
        both = Comparison(images, paths, method.model.classes, method.open_set, before, after, given)
        if note := getattr(guide, "note", None):
            notes.append(note)
        if note := order_note(both.before.outputs.predictions[both.labelled], both.labels[both.labelled], both.classes):
            notes.append(note)
        self.guide = guide and readable(str(guide.arguments.get("name", type(guide.model).__name__)))
        # No step may have run, or the fit may have been on other images.
        guide = guide if hasattr(guide, "doubt") and method.fitted_images == data.fingerprint else None
        self.questions = questions(both, data.training_images, guide, given)
        checking = {question.exact_path for question in self.questions if question.use == "check"}
        both.shown = ~among(paths, checking)
        witness = guide if paths == data.training_paths else None
        self.verdict = verdict(both, method.assumptions.shares, witness, bool(notes))
        self.names = both.names
        self.class_cells = [to_cell(name) for name in (*method.model.classes, *both.names[len(both.classes) :])]
        self.earlier_labels = [[to_cell(cell) for cell in row] for row in rows_of(given)]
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
        from sfda_lightning.reporting.page import render

        return render(self)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file that needs nothing else, atomically."""
        with atomic(path) as temporary:
            temporary.write_text(self.html(), encoding="utf-8", errors="backslashreplace")

    def log(self, logger: "WandbLogger", images: bool = False) -> None:
        """Log the figures, the tables, the config and the model to W&B.

        Only `images=True` also sends the galleries' thumbnails and file names, and the page that holds them.
        """
        from sfda_lightning.reporting.wandb_run import log_model, log_sections, log_summary

        log_summary(logger, self.config, self.summary, self.notes, self.verdict)
        log_sections(logger, self.sections, self.html() if images else None)
        log_model(logger, self.model, self.config["method"])
