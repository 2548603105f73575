"""Whether adaptation helped. Only labels that did not teach can say so."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

Outcome = Literal["better", "worse", "cannot tell yet"]
LEVEL = 0.05  # the most that luck may explain of "better", and again of "worse"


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


def by_labels(before: Tensor, after: Tensor, changed: float) -> Verdict:
    """An exact sign test on the images that only one of the two models gets right.

    Args:
        before: For each labelled image, whether the source model is right.
        after: The same for the adapted model.
        changed: The share of all the images on which the two differ.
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
        reasons.insert(1, _how_to_tell(changed))
    return Verdict(outcome, headline, reasons, outcome == "cannot tell yet" and changed > 0, (old, new))


def _how_to_tell(changed: float) -> str:
    if not changed:
        return "No prediction changed, so on these images the two models are alike."
    return (
        f"The two models differ on {changed:.1%} of all the images, and their accuracies by no more than that. "
        "More labels that check would narrow it down."
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
