"""What the network says about a set of images."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Outputs(NamedTuple):
    """Features and logits in fp32, and each image's row in its data set."""

    indices: Tensor
    features: Tensor
    logits: Tensor

    @property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(1)

    @property
    def predictions(self) -> Tensor:
        return self.logits.argmax(1)

    def rows(self, selection: Tensor | slice) -> "Outputs":
        return Outputs(*(column[selection] for column in self))

    def cpu(self) -> "Outputs":
        return Outputs(*(column.detach().cpu() for column in self))

    @staticmethod
    def join(batches: Iterable["Outputs"]) -> "Outputs":
        """One `Outputs` from many, such as those that `Trainer.predict` returns."""
        return Outputs(*map(torch.cat, zip(*batches, strict=True)))


@dataclass(frozen=True)
class Step:
    """What a loss gets: the outputs of the global batch, by the name of the view. It holds no labels."""

    indices: Tensor
    student: dict[str, Outputs]
    teacher: dict[str, Outputs]
