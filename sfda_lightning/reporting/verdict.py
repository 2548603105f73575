"""Whether adaptation helped. Only labels that did not teach can say so."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from sfda_lightning.data.batch import UNLABELLED

Outcome = Literal["better", "worse", "cannot tell yet"]
LEVEL = 0.05  # the most that luck may explain of "better", and again of "worse"
FEWEST = 5  # labels with which the test can decide
UNLIKELY, UNLIKE = 0.001, 0.25  # the chance and the total variation distance of a sample that is plainly not random


class Accuracy(NamedTuple):
    """A share of right answers, and its 95% Wilson interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%})"


@dataclass(frozen=True)
class Verdict:
    """Whether the adapted model is better than the source model on such images, and why. `str` gives all of it.

    Args:
        outcome: "better" and "worse" always rest on labels that did not teach.
        headline: The main reason.
        reasons: The others, and what to look at.
        needs_labels: Whether to label some images, or some more, before relying on the model.
        accuracies: Before and after, on the labels that did not teach, if there are any.
    """

    outcome: Outcome
    headline: str
    reasons: list[str]
    needs_labels: bool
    accuracies: tuple[Accuracy, Accuracy] | None = None

    def __str__(self) -> str:
        return "\n".join([f"Verdict: {self.outcome}. {self.headline}", *(f"- {reason}" for reason in self.reasons)])


def judged(before: Tensor, after: Tensor, labels: Tensor, taught: Tensor, given: Tensor) -> Verdict:
    """The verdict by the labels that did not teach, which decide nothing if they are plainly no random sample.

    Args:
        before: Each image's class by the source model.
        after: The same by the adapted model.
        labels: Its true class, or UNLABELLED.
        taught: Whether its label taught.
        given: Whether the user gave its label. Those are tried alone if the sub-folders' spoil the sample.
    """

    def is_random(sample: Tensor) -> bool:
        """Of all the images, as a first round's is, or of those that did not teach."""
        pools = (torch.ones_like(taught), ~taught)
        return any(not any(lopsided(classes[pool], sample[pool]) for classes in (before, after)) for pool in pools)

    labelled, changed = (labels != UNLABELLED) & ~taught, before != after
    fair = next((sample for sample in (labelled, labelled & given) if sample.any() and is_random(sample)), None)
    sample = labelled if fair is None else fair
    old, new = (before == labels)[sample], (after == labels)[sample]
    unchecked = int((changed & ~sample & ~taught).sum())
    found = by_labels(old, new, float(changed.double().mean()), unchecked > 0)
    if fair is not None:
        return found
    warning = "The labelled images are plainly no random sample: their classes are unlike those of the rest."
    if abs(int(new.sum() - old.sum())) > unchecked or not unchecked:  # the others could not turn the result round
        return replace(found, reasons=[f"{warning} The accuracies may not hold for the rest.", *found.reasons[:-1]])
    headline = f"{warning} Label the rows of to_label.csv that check."
    return Verdict("cannot tell yet", headline, [found.headline], True, found.accuracies)


def lopsided(groups: Tensor, sample: Tensor) -> bool:
    """Whether some of the `groups` are far commoner in the `sample` than outside it, and by more than luck."""
    from scipy.stats import hypergeom

    sizes, count = torch.bincount(groups), int(sample.sum())
    if count in (0, len(groups)):
        return False
    inside = torch.bincount(groups[sample], minlength=len(sizes))
    distance = (inside / count - (sizes - inside) / (len(groups) - count)).abs().sum() / 2
    luck = hypergeom.sf(inside.numpy() - 1, len(groups), sizes.numpy(), count).min() * int(sizes.count_nonzero())
    return bool(distance > UNLIKE and luck < UNLIKELY)


def by_labels(before: Tensor, after: Tensor, changed: float, unchecked: bool = True) -> Verdict:
    """An exact sign test on the images that only one of the two models gets right.

    Args:
        before: For each labelled image, whether the source model is right.
        after: The same for the adapted model.
        changed: The share of all the images on which the two differ.
        unchecked: Whether some of those have no label.
    """
    from scipy.stats import binom, binomtest

    fixed, broken, count = int((after & ~before).sum()), int((before & ~after).sum()), len(before)
    luck = float(binom.cdf(min(fixed, broken), fixed + broken, 0.5))
    outcome: Outcome = "cannot tell yet" if luck > LEVEL else "better" if fixed > broken else "worse"
    tests = (binomtest(int(right.sum()), count) for right in (before, after))
    old, new = (Accuracy(float(it.statistic), *map(float, it.proportion_ci(method="wilson"))) for it in tests)
    headline = f"On {counted(count, 'labelled image')} that did not teach, accuracy went from {old} to {new}."
    cause = "Luck alone may explain that" if luck > LEVEL else "That is too one-sided for luck"
    chance = "p < 0.001" if luck < 0.001 else f"p = {luck:.2g}"
    reasons = [
        f"{fixed:,} of them became right and {broken:,} became wrong. {cause} (paired sign test, {chance}).",
        "The intervals are at 95%, and take those images to be a random sample.",
    ]
    if outcome == "cannot tell yet":
        reasons.insert(1, _how_to_tell(changed, unchecked))
    return Verdict(outcome, headline, reasons, outcome == "cannot tell yet" and unchecked, (old, new))


def _how_to_tell(changed: float, unchecked: bool) -> str:
    if not changed:
        return "No prediction changed, so on these images the two models are alike."
    more = "More labels that check would narrow it down." if unchecked else "Each of those has a label already."
    return (
        f"The two models differ on {changed:.1%} of all the images, and their accuracies by no more than that. {more}"
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
