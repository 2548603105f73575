"""A frozen model whose view of the target decides the pseudo-labels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from lightning import Trainer
from torch import Tensor

from sfda_lightning.fit.embeddings import EmbeddingCache
from sfda_lightning.fit.state import Clock, Host, Reader
from sfda_lightning.target import GuideModel, Target, TimmGuide
from sfda_lightning.target.guides import DINOV2_SMALL


class Guide(Reader):
    """Embeds the target once with a frozen model. Only the centred unit `features` are kept, and checkpointed.

    Args:
        name: Any timm model, or a `GuideModel` of your own.
        image_size: The size that a timm model sees, whatever the adapting model's.
        weights: A file of its weights, in place of a download.
        cache: A folder in which embeddings are kept for later runs on the same images, or on some of them.
    """

    role = "guide"
    features: Tensor

    def __init__(
        self,
        name: str | GuideModel = DINOV2_SMALL,
        image_size: int = 224,
        weights: str | Path | None = None,
        cache: str | Path | None = None,
    ) -> None:
        super().__init__()
        self.model = name if isinstance(name, GuideModel) else TimmGuide(name, image_size, weights)
        self._cache = EmbeddingCache(cache)

    @property
    def arguments(self) -> dict[str, Any]:
        """What decides its features, as plain data. `classes` names any class of the user's that it is made of."""
        own = [kind.__qualname__ for kind in (type(self), type(self.model)) if kind not in (Guide, TimmGuide)]
        return self.model.describe() | ({"classes": own} if own else {})

    def reset(self, method: Host) -> None:
        vars(self).pop("features", None)

    def on_train_start(self, trainer: Trainer, method: Any) -> None:
        if not hasattr(self, "features"):  # a checkpoint brings them
            embeddings = self._cache.embeddings(self.model, method.data, trainer)
            self.model.release()
            self.features = F.normalize(embeddings - embeddings.mean(0), dim=1).to(trainer.strategy.root_device)

    def is_due(self, clock: Clock) -> bool:
        return False

    def fill(self, target: Target) -> Target:
        return replace(target, embeddings=self.features)

    def settings(self) -> dict[str, Any]:
        return {"guide": self.arguments}
