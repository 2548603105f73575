"""The base of every callback that holds a method's state."""

from typing import TYPE_CHECKING, Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from sfda_lightning.outputs import Outputs, Step

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method


class State(Callback):
    """State that outlives a step. Its tensor attributes are checkpointed, restored and moved to the device.

    A fit has one callback for each `role`: one passed to the Trainer replaces the method's own. They run by
    rising `order`, so that labels follow the census and thresholds follow labels.
    """

    role: str
    order = 10
    reads_target = False
    stateless = False  # a checkpoint resumes with or without such a one

    @property
    def state_key(self) -> str:
        return f"sfda_lightning/{self.role}"

    def reset(self, method: "Method") -> None:
        """Forget any earlier fit. A checkpoint is restored after this."""

    def before_loss(self, step: Step) -> None:
        """See the global batch before the loss does."""

    def after_loss(self, step: Step) -> None:
        """See the global batch after the loss has."""

    def summary(self) -> dict[str, Tensor]:
        """Scalars to log with each step."""
        return {}

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def state_dict(self) -> dict[str, Any]:
        return self.tensors()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        vars(self).update({name: tensor.to(pl_module.device) for name, tensor in self.tensors().items()})


class Reader(State):
    """State that is computed from the pass over the whole target: before the first step, then `every` so many steps.

    `every=None` means each epoch, or as much more often as gives `at_least` refreshes in the run.
    """

    reads_target = True
    refreshed_at: int | None = None

    def __init__(self, every: int | None = None, at_least: int = 1) -> None:
        if (every is not None and every < 1) or at_least < 1:
            raise ValueError(f"A refresh needs an interval and a count of 1 or more, not {every} and {at_least}.")
        self.every, self.at_least = every, at_least

    def refresh(self, target: Outputs, method: "Method") -> None:
        """Recompute from every target image's eval-mode outputs, which are the same on all processes."""
        raise NotImplementedError

    def is_due(self, method: "Method") -> bool:
        interval = self.every or max(1, min(method.steps_per_epoch, method.total_steps // self.at_least))
        return self.refreshed_at is None or method.global_step // interval > self.refreshed_at // interval

    def reset(self, method: "Method") -> None:
        self.refreshed_at = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"refreshed_at": self.refreshed_at}
