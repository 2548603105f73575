"""Validation and test metrics."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from sfda_lightning.data.batch import UNKNOWN, UNLABELLED
from sfda_lightning.distributed import make_equal
from sfda_lightning.fit.state import State
from sfda_lightning.functional.metrics import accuracies, class_accuracies, decide, order_note
from sfda_lightning.outputs import Outputs


class Evaluation(State):
    """Logs `val/...` and `test/...` over the labelled images, each counted once.

    Afterwards `outputs` holds every image's outputs, and `per_class` the accuracy of each class that has images.
    """

    role = "evaluation"
    outputs: Outputs
    per_class: dict[str, float]

    def on_validation_epoch_start(self, trainer: Trainer, module: Any) -> None:
        make_equal(module.model.buffers(), trainer)
        self._batches: list[tuple[Outputs, torch.Tensor]] = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._batches.append((outputs["outputs"], outputs["labels"]))

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        outputs, label_batches = zip(*self._batches, strict=True)
        self.outputs, labels, self._batches = Outputs.join(outputs), torch.cat(label_batches), []
        labelled, open_set = labels != UNLABELLED, module.open_set
        if not labelled.any():
            if trainer.testing:
                raise ValueError("None of these images has a label to test against. Use `Trainer.predict` instead.")
            return
        if trainer.testing and (note := order_note(self.outputs.predictions, labels, module.model.classes)):
            rank_zero_warn(note)
        predictions, labels = decide(self.outputs.logits, open_set)[labelled], labels[labelled]
        names = module.model.classes + [UNKNOWN] * bool(open_set)
        per_class = zip(names, class_accuracies(predictions, labels, len(names)), strict=True)
        self.per_class = {name: float(accuracy) for name, accuracy in per_class if not accuracy.isnan()}
        for name, value in accuracies(predictions, labels, len(module.model.classes), open_set).items():
            stage = "test" if trainer.testing else "val"
            module.log(f"{stage}/{name}", value, prog_bar=name == "accuracy", sync_dist=True, reduce_fx="max")

    def on_test_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self.on_validation_epoch_start(trainer, module)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args, **kwargs)

    def on_test_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.on_validation_epoch_end(trainer, module)
