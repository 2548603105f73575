"""What can be said of a run without labels. None of it shows that a prediction is right."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sfda_lightning.callbacks import Guide
from sfda_lightning.data.names import examples
from sfda_lightning.reporting.comparison import Comparison
from sfda_lightning.reporting.verdict import FEWEST, Verdict, counted, judged

MOST_DOUBT, LEAST_AGREEMENT = 0.15, 0.8
SWALLOWING = 0.2  # of the images at least, and three times the class's expected share
NAMED = 60  # classes in a sentence


class Sign(NamedTuple):
    text: str
    worrying: bool = False


def verdict(both: Comparison, shares: Tensor, guide: Guide | None, noted: bool) -> Verdict:
    """The verdict on a run.

    Args:
        both: The two models' answers.
        shares: Each class's expected share.
        guide: The run's guide, if it had one and saw these images.
        noted: Whether something went wrong in the run.
    """
    signs = [*_of_classes(both.after.counts, shares, both.classes), *_of_teaching(both)]
    signs += [Sign("See also the note on this run.", True)] * noted
    if too_few := int(both.labelled.sum()) < FEWEST:
        signs = _of_witnesses(both, guide) + signs
    reasons, needed = [sign.text for sign in signs], too_few and any(sign.worrying for sign in signs)
    if not both.labelled.any():
        return Verdict("cannot tell yet", _advice(both, needed), reasons, needed)
    found = judged(both.before.predictions, both.after.predictions, both.labels, both.taught, both.given)
    return replace(found, reasons=found.reasons + reasons, needs_labels=found.needs_labels or needed)


def _advice(both: Comparison, needed: bool) -> str:
    if both.taught.all():
        return "Every image's label taught the model, so only the labels of other images can check it."
    asked = "the images that to_label.csv asks about"
    if needed:
        return f"Labels are needed before you rely on this model: label {asked}."
    enough = asked if both.shown.all() else "the rows that check"  # a small folder has no such rows
    return f"The witnesses mostly agree, but only labels can show that they are right: label {enough}."


def _of_classes(counts: Tensor, shares: Tensor, classes: Sequence[str]) -> list[Sign]:
    total, counts = int(counts.sum()), counts[: len(classes)]
    most = (3 * shares).clamp(min=SWALLOWING).minimum((1 + shares) / 2)
    signs = [
        Sign(f"{classes[at]!r} gets {counts[at]:,} of the {total:,} images. It may be swallowing other classes.", True)
        for at in ((counts > most * total) & (counts >= 5)).nonzero()[:, 0].tolist()
    ]
    if unused := [classes[at] for at in ((counts == 0) & (shares > 0)).nonzero()[:, 0].tolist()]:
        signs.append(Sign(f"Never predicted: {examples(unused, NAMED)}. That is right only if there is no such image."))
    return signs


def _of_teaching(both: Comparison) -> list[Sign]:
    if not (taught := int(both.taught.sum())):
        return []
    missed = int((both.after.predictions != both.labels)[both.taught].sum())
    learnt = f"The adapted model still contradicts {missed:,}" if missed else "The adapted model has learnt them"
    return [Sign(f"{counted(taught, 'label')} taught, and cannot also check. {learnt}.", missed > taught / 10)]


def _of_witnesses(both: Comparison, guide: Guide | None) -> list[Sign]:
    signs = [Sign(f"Adaptation changed {both.changed.double().mean():.0%} of the predictions.")]
    if guide is None:
        return [*signs, Sign("The model is the only witness: no guide gave a second opinion of these images.", True)]
    known, after = guide.known.cpu(), both.after.predictions
    (source, *named), doubt = guide.choices.cpu(), float(guide.doubt[guide.known].mean().nan_to_num(1))

    def agree(one: Tensor, other: Tensor) -> float:
        return float((one == other)[known].double().mean().nan_to_num())

    text = f"Images that look alike overruled about {doubt:.0%} of the first guesses."
    signs.append(Sign(text, doubt > MOST_DOUBT))
    if not named:
        text = f"The class names had no vote. The adapted model agrees with the source's on {agree(after, source):.0%}."
        return [*signs, Sign(text, True)]
    names = named[0]
    text = (
        f"The source model and the guide's reading of the class names agree on {agree(source, names):.0%} of the "
        f"images. The adapted model sides with the first on {agree(after, source):.0%}, and with the second on "
        f"{agree(after, names):.0%}."
    )
    signs.append(Sign(text, agree(after, names) < LEAST_AGREEMENT))
    for witness, said in (("source model says", source), ("names say", names)):
        disputes = Counter(map(tuple, torch.stack([after, said], 1)[known & (after != said)].tolist()))
        for (ours, theirs), count in disputes.most_common(1):
            now, other = both.names[ours], both.names[theirs]
            signs += [Sign(f"Of the images that are now {now!r}, the {witness} {count:,} are {other!r}.")] * (count > 2)
    return signs
