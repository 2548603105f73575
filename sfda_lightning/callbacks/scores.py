"""Whether adaptation is going well, as far as that shows without labels."""

from typing import TYPE_CHECKING, Any

from lightning import Trainer
from torch import Tensor

from sfda_lightning.callbacks.state import Reader
from sfda_lightning.functional.scores import label_free_scores
from sfda_lightning.outputs import Outputs

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method


class LabelFreeScores(Reader):
    """Logs `scores/v_measure`, `scores/effective_classes`, `scores/source_agreement` and `scores/confidence`.

    They come at the end of each epoch and validation, from the pass that labels or validation need anyway.
    `source` holds the source model's outputs, and `initial` its scores.
    """

    role = "scores"
    indices: Tensor
    features: Tensor
    logits: Tensor
    _scored_at: int | None = None

    @property
    def source(self) -> Outputs:
        return Outputs(self.indices, self.features, self.logits)

    @property
    def initial(self) -> dict[str, float]:
        return self._scores(self.source)

    def is_due(self, method: "Method") -> bool:
        return self.refreshed_at is None

    def refresh(self, target: Outputs, method: "Method") -> None:
        self.indices, self.features, self.logits = target
        self._scored_at = None

    def on_train_epoch_end(self, trainer: Trainer, method: Any) -> None:
        if self._scored_at != trainer.global_step:
            self._latest, self._scored_at = self._scores(method.target_pass.outputs(method)), trainer.global_step
        method.log_dict(self._latest, sync_dist=True)

    def on_validation_epoch_end(self, trainer: Trainer, method: Any) -> None:
        # A checkpoint that is saved after a validation must not monitor the last epoch's scores.
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.on_train_epoch_end(trainer, method)

    def _scores(self, outputs: Outputs) -> dict[str, float]:
        scores = label_free_scores(outputs.features, outputs.logits, self.logits)
        return {f"scores/{name}": value for name, value in scores.items()}
