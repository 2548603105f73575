"""The layers before the head, kept as they are for one fit."""

import re
from typing import Any

from lightning import Trainer
from torch import nn

from sfda_lightning.callbacks.frozen import FrozenLayers
from sfda_lightning.models import Classifier

# Libraries write their own normalisation layers, which share only a name: ConvNextLayerNorm, RmsNorm2d, EvoNorm2dS0.
NORMALISATION = re.compile(r"Norm(\dd\w*)?$")


def normalisation_weights(model: Classifier) -> list[nn.Parameter]:
    """The scales and shifts of the normalisation layers before the head."""
    return [
        weight
        for layer in (*model.encoder.modules(), *model.bottleneck.modules())
        if any(NORMALISATION.search(kind.__name__) for kind in type(layer).__mro__)
        for weight in layer.parameters(recurse=False)
    ]


class FrozenBody(FrozenLayers):
    """Keeps the backbone and the bottleneck from training until the fit ends.

    Args:
        train_normalisation: Whether the normalisation layers' scales and shifts still train.
    """

    role = "frozen_body"

    def __init__(self, train_normalisation: bool = False) -> None:
        super().__init__()
        self.train_normalisation = train_normalisation

    def setup(self, trainer: Trainer, method: Any, stage: str) -> None:
        if stage == "fit":
            model = method.model
            spared = {*model.head.parameters(), *(normalisation_weights(model) if self.train_normalisation else ())}
            self._paused += [weight for weight in model.parameters() if weight.requires_grad and weight not in spared]
            for weight in self._paused:
                weight.requires_grad_(False)
