"""A frozen model that helps decide the pseudo-labels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from lightning import Trainer
from torch import Tensor

from sfda_lightning.fit.embeddings import EmbeddingCache
from sfda_lightning.fit.state import Host, Reader
from sfda_lightning.functional.consensus import Agreement, consensus
from sfda_lightning.target import Assumptions, GuideModel, ImageTextGuide, Target, TimmGuide
from sfda_lightning.target.guides import DINOV2_SMALL, SIGLIP2

CAUSES = {
    "meaningless": "the guide sees nothing in these images that they name. `descriptions=` can say what each class is.",
    "contradicted": "the source model contradicts the guide's reading of them. Check that they are in the order of its "
    "logits. If they are, the guide may misread them, and `descriptions=` can say what each class is.",
}


class Guide(Reader):
    """Labels the target once, by the `consensus` of the source model, the class names and a frozen model's `features`.

    `note` says why the names were set aside, if they were. A checkpoint holds all this, and not the frozen model.

    Args:
        name: A CLIP-like model of transformers, by its name on the hub or its folder; a timm model; or a `GuideModel`.
            None is SigLIP 2, or DINOv2-small if `image_size` or `weights` is given.
        image_size: The size that a timm model sees, whatever the adapting model's. None is 224.
        weights: A file of a timm model's weights, in place of a download.
        cache: A folder in which embeddings are kept for later runs on the same images, or on some of them.
            True is one that all runs share, which holds at most 1 GB.
    """

    role = "guide"
    once = True
    features: Tensor
    consensus: Tensor
    known: Tensor
    doubt: Tensor
    choices: Tensor
    note: str | None = None
    reads_names = True

    def __init__(
        self,
        name: str | Path | GuideModel | None = None,
        image_size: int | None = None,
        weights: str | Path | None = None,
        cache: str | Path | bool | None = None,
    ) -> None:
        super().__init__()
        for_timm, self._cache = bool(image_size or weights), EmbeddingCache(cache)
        name = name or (DINOV2_SMALL if for_timm else SIGLIP2)
        if isinstance(name, str) and "/" not in name.removeprefix("timm/") and (for_timm or not Path(name).is_dir()):
            self.model: GuideModel = TimmGuide(name.removeprefix("timm/"), image_size or 224, weights)
        elif for_timm:
            raise ValueError(f"image_size and weights are for a timm model, which {name!r} is not.")
        else:
            self.model = name if isinstance(name, GuideModel) else ImageTextGuide(name)
        if cache and not self.model.describe():
            raise ValueError(f"A cache could not tell two of {type(self.model).__name__} apart. Write its `describe`.")

    @property
    def arguments(self) -> dict[str, Any]:
        """What decides its labels, as plain data. `classes` names any class of the user's that it is made of."""
        ours = (Guide, ImageTextGuide, TimmGuide)
        own = [kind.__qualname__ for kind in (type(self), type(self.model)) if kind not in ours]
        return self.model.describe() | ({"classes": own} if own else {})

    def reset(self, method: Host) -> None:
        super().reset(method)
        vars(self).pop("features", None)
        self.reads_names = True

    def must_embed(self, method: Any) -> bool:
        """Whether neither a checkpoint nor the cache has the images' embeddings. All processes call this together."""
        return not hasattr(self, "features") and not self._cache.holds(self.model, method.data, method.trainer)

    def on_train_start(self, trainer: Trainer, method: Any) -> None:
        if not hasattr(self, "features"):  # a checkpoint brings them
            if self.reads_names:
                self._cache.recall_names(self.model, method.assumptions.names, trainer)
            embeddings = self._cache.embeddings(self.model, method.data, trainer)
            self.features = F.normalize(embeddings, dim=1).to(trainer.strategy.root_device)

    def needs_renormalised(self, assumptions: Assumptions) -> bool:
        return True

    def refresh(self, target: Target, method: Any = None) -> None:
        assumed = target.assumptions
        votes = self.model.vote(self.features, assumed.names) if self.reads_names else None
        if not all(part.isfinite().all() for part in votes or ()):
            raise ValueError(f"The votes of the guide {type(self.model).__name__} are not finite. Check its weights.")
        self.model.release()
        stated = assumed.prior == "stated" or (assumed.prior == "uniform" and assumed.setting != "partial")
        agreed = consensus(
            target.logits,
            target.renormalised,
            self.features,
            votes,
            features=target.features,
            allowed=target.present,
            prior=target.prior if stated else None,
            open_set=assumed.setting == "open",
            given=target.given,
        )
        self.consensus, self.known, self.note = agreed.labels, agreed.known, _note(agreed, assumed.names)
        self.doubt, self.choices = agreed.doubt, agreed.choices

    def fill(self, target: Target) -> Target:
        return replace(target, embeddings=self.features, consensus=self.consensus, known=self.known)

    def settings(self) -> dict[str, Any]:
        return {"guide": self.arguments}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"note": self.note}


def _note(agreed: Agreement, names: list[str]) -> str | None:
    if agreed.names_set_aside:
        return f"The class names were set aside: {CAUSES[agreed.names_set_aside]}"
    pairs = [f"{names[at]!r} and {names[other]!r}" for at, other in enumerate(agreed.swapped.tolist()) if other > at]
    swapped = f"The source model and the guide swap {', '.join(pairs)}, so the source model told them apart."
    return f"{swapped} Check the order of the class names." if pairs else None
