"""The early layers of a backbone, kept as they are for one fit."""

from typing import Any

from lightning import Trainer
from torch import nn

from sfda_lightning.fit.state import State


class FrozenLayers(State):
    """Keeps a `share` of the backbone's tensors, from the input on, from training until the fit ends."""

    role = "frozen"
    optional = True

    def __init__(self, share: float = 0.5) -> None:
        if not 0 <= share < 1:
            raise ValueError(f"The frozen share of the backbone is from 0 up to but not including 1, not {share}.")
        self.share = share
        self._paused: list[nn.Parameter] = []

    def setup(self, trainer: Trainer, method: Any, stage: str) -> None:
        backbone = list(method.model.encoder.parameters()) if stage == "fit" else []
        for weight in backbone[: int(self.share * len(backbone))]:
            if weight.requires_grad:
                self._paused.append(weight)
                weight.requires_grad_(False)

    def teardown(self, *_: Any, **__: Any) -> None:
        while self._paused:  # or the next method that is given this model would leave them frozen too
            self._paused.pop().requires_grad_(True)

    def on_exception(self, *_: Any) -> None:
        self.teardown()
