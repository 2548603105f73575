"""Whether a target is uneven, and all that this changes. On an even target each method is its paper's."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from sfda_lightning.functional.priors import unevenness
from sfda_lightning.internals import batch_norms
from sfda_lightning.target.description import Setting, Target
from sfda_lightning.target.shares import estimated_shares

SGD_SLOWDOWN, OTHER_SLOWDOWN = 10, 3


def with_shares(target: Target) -> Target:
    """Decide the shares. Under a severe shift the predictions say nothing of them, so only a guide can tell."""
    shifted = target.shifted
    as_assumed = target.assumptions.prior == "stated" or (shifted and not target.guided) or not target.known.any()
    shares = target.prior if as_assumed else estimated_shares(target.known_rows())
    if unevenness(shares) <= 1e-6:
        return target
    return replace(target, prior=shares, uneven=True, source_statistics=not shifted)


def expected_shares(prior: Tensor, uneven: bool) -> Tensor | None:
    """Losses spread the predictions to the shares, and not evenly."""
    return prior if uneven else None


def spreads(uneven: bool, guided: bool, setting: Setting) -> bool:
    """No loss spreads them against a guide's labels, which know the shares better, or in the papers' partial sets."""
    return not guided and (uneven or setting != "partial")


def trusted(labels: Tensor, target: Target) -> Tensor | bool:
    """A model's own clusters of unequal classes mislead, so their labels count only where the prediction agrees."""
    return labels == target.predictions if target.uneven and not target.guided else True


def keep_statistics(model: nn.Module) -> None:
    """BatchNorm keeps the source's statistics. A batch's own would remove what its few classes have in common."""
    for layer in batch_norms(model):
        layer.training = False


def slow_down(optimizer: Optimizer, schedules: Iterable[object]) -> int:
    """With fixed statistics nothing undoes a change of scale, and the usual rates overshoot. Lower them, once."""
    divisor = SGD_SLOWDOWN if isinstance(optimizer, SGD) else OTHER_SLOWDOWN
    if "slowed" not in optimizer.param_groups[0]:  # the mark is checkpointed with the rates
        for group in optimizer.param_groups:
            group |= {name: rate / divisor for name, rate in group.items() if name.split("_")[-1] == "lr"}
            group["slowed"] = True
        for schedule in schedules:
            if rates := getattr(schedule, "base_lrs", None):
                rates[:] = [rate / divisor for rate in rates]
    return divisor
