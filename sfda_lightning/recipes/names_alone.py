"""The row that shows how much of a guided result the guide knew already."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from torch import Tensor

from sfda_lightning.callbacks import Guide
from sfda_lightning.data import Batch
from sfda_lightning.functional.consensus import Votes
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.models import Classifier
from sfda_lightning.outputs import Outputs
from sfda_lightning.target import GuideModel
from sfda_lightning.target.guides import SIGLIP2
from sfda_lightning.target.shares import assumptions


class NamesAlone(ClassifierModule):
    """Tests a guide's reading of the class names, on one device. Of `model` it takes only those names."""

    def __init__(
        self,
        model: Classifier | str | Path,
        *,
        guide: Guide | str = SIGLIP2,
        descriptions: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.guide = guide if isinstance(guide, Guide) else Guide(guide)
        if guide is None or type(self.guide.model).vote is GuideModel.vote:
            raise ValueError(f"NamesAlone needs a guide that reads text, such as {SIGLIP2}.")
        self.assumptions = assumptions(self.model, "uniform", self.setting, self.rejection, descriptions or {})

    def on_test_start(self) -> None:
        if self.data.validates_on_training_images:
            self.guide.on_train_start(self.trainer, self)  # the guided rows cache these same embeddings

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if not self.data.validates_on_training_images:
            as_the_guide = SimpleNamespace(classes=self.model.classes, preprocessing=self.guide.model.preprocessing)
            self.data.bind(as_the_guide, self.setting)

    def evaluate(self, batch: Batch) -> tuple[Outputs, Tensor]:
        reader = self.guide.model
        if self.data.validates_on_training_images:
            embeddings = self.guide.features[batch.indices]
        else:
            embeddings = reader.embed(self.views.test(batch.images, reader.preprocessing.image_size)).float()
        votes = cast(Votes, reader.vote(embeddings, self.assumptions.names))
        return Outputs(batch.indices, embeddings, votes.names), batch.labels
