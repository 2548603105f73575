"""Whether a target is uneven, and all that this changes. On an even target each method is its paper's."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from sfda_lightning.functional.priors import unevenness
from sfda_lightning.internals import batch_norms
from sfda_lightning.target.description import Setting, Target
from sfda_lightning.target.shares import estimated_shares

SGD_SLOWDOWN, OTHER_SLOWDOWN = 10, 3
ONE_CLASS = 0.9  # of the images


def unequal_shares(target: Target, shifted: bool) -> Tensor | None:
    """The shares, if they are not equal. Under a severe shift the predictions say nothing of them, but a guide does."""
    as_assumed = target.assumptions.prior == "stated" or (shifted and not target.guided) or not target.known.any()
    shares = target.prior if as_assumed else estimated_shares(target.known_rows())
    return shares if unevenness(shares) > 1e-6 else None


def needs_source_statistics(prior: Tensor, uneven: bool, shifted: bool) -> bool:
    """A batch's statistics carry its class mix. Under a severe shift they still do better, unless it is one class."""
    return uneven and (not shifted or bool(prior.max() > ONE_CLASS))


def expected_shares(prior: Tensor, uneven: bool) -> Tensor | None:
    """Losses spread the predictions to the shares, and not evenly."""
    return prior if uneven else None


def spreads(uneven: bool, guided: bool, setting: Setting) -> bool:
    """No loss spreads them against a guide's labels, which know the shares better, or in the papers' partial sets."""
    return not guided and (uneven or setting != "partial")


def trusted(labels: Tensor, target: Target) -> Tensor | bool:
    """A model's own clusters of unequal classes mislead, so their labels count only where the prediction agrees."""
    return labels == target.predictions if target.uneven and not target.guided else True


def keep_statistics(model: nn.Module) -> bool:
    """Any BatchNorm keeps the source's statistics. A batch's own would remove what its few classes have in common."""
    for layer in (layers := batch_norms(model)):
        layer.training = False
    return bool(layers)


def slow_down(optimizer: Optimizer) -> int:
    """With fixed statistics nothing undoes a change of scale, and the usual rates overshoot. Lower them, once."""
    divisor = SGD_SLOWDOWN if isinstance(optimizer, SGD) else OTHER_SLOWDOWN
    for group in optimizer.param_groups:
        if "lr_divisor" not in group:  # it is checkpointed with the rates
            group |= {"lr": group["lr"] / divisor, "lr_divisor": divisor}
    return divisor


@contextmanager
def usual_rates(optimizer: Optimizer) -> Iterator[None]:
    """Undo `slow_down` for a scheduler's step, so that any scheduler works on its own rates."""
    slowed = [group for group in optimizer.param_groups if "lr_divisor" in group]
    for group in slowed:
        group["lr"] = group["lr"] * group["lr_divisor"]
    yield
    for group in slowed:
        group["lr"] = group["lr"] / group["lr_divisor"]
