"""The base of every callback that holds a method's state."""

from typing import Any, NamedTuple, Protocol

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from sfda_lightning.models import Classifier
from sfda_lightning.outputs import Step
from sfda_lightning.target import Assumptions, Target


class Host(Protocol):
    """All that the library's callbacks ask of a method. Your own are handed the whole method."""

    model: Classifier

    @property
    def global_step(self) -> int: ...


class Clock(NamedTuple):
    """Where a fit stands, for a reader to tell whether it is due."""

    step: int
    steps_per_epoch: int
    total_steps: int
    assumptions: Assumptions
    relabelling: bool | None = None  # whether the pseudo-labels are due, or None where there are none


class State(Callback):
    """State that outlives a step. Its tensor attributes are checkpointed, restored and moved to the device.

    A fit has one callback for each `role`: one passed to the Trainer replaces the method's own.
    `fit/roles.py` lists the order in which they run.
    """

    role: str
    reads_target = False  # such a callback is skipped while the Trainer fits a source model
    optional = False  # a checkpoint resumes with or without such a callback

    @property
    def state_key(self) -> str:
        return f"sfda_lightning/{self.role}"

    def reset(self, method: Host) -> None:
        """Forget any earlier fit. A checkpoint is restored after this."""

    def before_loss(self, step: Step) -> None:
        """See the global batch before the loss does."""

    def terms(self, step: Step) -> dict[str, Tensor]:
        """Named terms to add to the method's loss."""
        return {}

    def after_loss(self, step: Step) -> None:
        """See the global batch after the loss has."""

    def summary(self) -> dict[str, Tensor]:
        """Scalars to log with each step."""
        return {}

    def settings(self) -> dict[str, Any]:
        """What it has worked out for this fit, to be shown among the method's settings."""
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
    """State that is computed from the whole target: before the first step, then `every` so many steps.

    `every=None` means each epoch, or as much more often as gives `at_least` refreshes in the run.
    """

    reads_target = True
    once = False  # only before the first step
    passive = False  # it never starts a pass, and takes part in those that other readers start
    reads_encoded = False  # it needs `target.encoded`, which each pass then keeps
    refreshed_at: int | None = None
    steps_between: int | None = None

    def __init__(self, every: int | None = None, at_least: int = 1) -> None:
        if (every is not None and every < 1) or at_least < 1:
            raise ValueError(f"A refresh needs an interval and a count of 1 or more, not {every} and {at_least}.")
        self.every, self.at_least = every, at_least

    def refresh(self, target: Target, method: Any = None) -> None:
        """Recompute from the description of the target. Labellers and thresholds use nothing else."""
        raise NotImplementedError

    def fill(self, target: Target) -> Target:
        """The description with what this reader holds added to it, for the readers that come later."""
        return target

    def is_due(self, clock: Clock) -> bool:
        self.steps_between = self.every or max(1, min(clock.steps_per_epoch, clock.total_steps // self.at_least))
        if self.refreshed_at is None:
            return True
        return not self.once and clock.step // self.steps_between > self.refreshed_at // self.steps_between

    def needs_renormalised(self, assumptions: Assumptions) -> bool:
        """Whether its next refresh reads `target.renormalised`, which takes a second pass."""
        return False

    def reset(self, method: Host) -> None:
        self.refreshed_at = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"refreshed_at": self.refreshed_at, "steps_between": self.steps_between}


class Watcher(Reader):
    """A reader that keeps what it needs of the source model's outputs, and is shown the target after each epoch."""

    once = True
    reviews_validations = False  # then it is also shown the target after each validation

    def review(self, target: Target, method: Any) -> dict[str, float]:
        """Look at the description under the present weights, and return scalars to log."""
        raise NotImplementedError
