"""Whether adaptation is going well, as far as that shows without labels."""

from typing import Any

from torch import Tensor

from sfda_lightning.fit.state import Host, Watcher
from sfda_lightning.functional.scores import label_free_scores
from sfda_lightning.outputs import Outputs
from sfda_lightning.target import Target


class LabelFreeScores(Watcher):
    """Logs `scores/v_measure`, `scores/effective_classes`, `scores/source_agreement` and `scores/confidence`.

    They come at the end of each epoch and validation, from the pass that labels or validation need anyway.
    `source` holds the source model's outputs, and `initial` its scores.
    """

    role = "scores"
    reviews_validations = True  # a checkpoint that is saved after one must not monitor the last epoch's scores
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

    def refresh(self, target: Target, method: Any = None) -> None:
        self.indices, self.features, self.logits = target
        self._scored_at = None

    def review(self, target: Target, method: Host) -> dict[str, float]:
        if self._scored_at != method.global_step:
            self._latest, self._scored_at = self._scores(target), method.global_step
        return self._latest

    def _scores(self, outputs: Outputs | Target) -> dict[str, float]:
        scores = label_free_scores(outputs.features, outputs.logits, self.logits)
        return {f"scores/{name}": value for name, value in scores.items()}
