"""The teacher's latest outputs, as negatives."""

import torch
from torch import Tensor

from sfda_lightning.fit.state import Host, State
from sfda_lightning.outputs import Outputs, Step


class Queue(State):
    """The teacher's outputs for the last `size` images of earlier steps, in one `view`. It starts empty."""

    indices: Tensor
    features: Tensor
    logits: Tensor

    def __init__(self, view: str, size: int = 512) -> None:
        if size < 1:
            raise ValueError(f"A queue needs a size of 1 or more, not {size}.")
        self.role, self.view, self.size = f"{view}_queue", view, size

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.indices, self.features, self.logits)

    def reset(self, method: Host) -> None:
        classes, width = method.model.head.weight.shape
        self.indices = torch.empty(0, dtype=torch.long)
        self.features, self.logits = torch.empty(0, width), torch.empty(0, classes)

    def after_loss(self, step: Step) -> None:
        if self.view in step.teacher:
            latest = Outputs.join([step.teacher[self.view], self.outputs])
            self.indices, self.features, self.logits = latest.rows(slice(self.size))
