import math

import pytest
import torch
import torch.nn.functional as F

from sfda_lightning import Outputs
from sfda_lightning.callbacks import Guide
from sfda_lightning.data import Label
from sfda_lightning.reporting.comparison import Comparison
from sfda_lightning.reporting.signs import verdict
from sfda_lightning.reporting.verdict import by_labels, judged, lopsided
from tests.toy_guide import MeanColour

CLASSES = ["comic book", "dog", "horse", "house", "guitar", "person", "giraffe"]


def paired(fixed, broken, right=0, wrong=0):
    counts = torch.tensor([fixed, broken, right, wrong])
    before, after = (torch.tensor(it).repeat_interleave(counts).bool() for it in ([0, 1, 1, 0], [1, 0, 1, 0]))
    return by_labels(before, after, changed=0.5)


@pytest.mark.parametrize(
    ("fixed", "broken", "outcome"),
    [(5, 0, "better"), (4, 0, "cannot tell yet"), (7, 1, "better"), (9, 3, "cannot tell yet"), (0, 5, "worse")],
)
def test_the_sign_test_by_hand(fixed, broken, outcome):
    found = paired(fixed, broken, right=10, wrong=5)
    assert found.outcome == outcome and found.needs_labels == (outcome == "cannot tell yet")


def test_wilson_s_intervals_by_hand():
    before, after = paired(7, 0, right=11, wrong=12).accuracies
    assert [*before, *after] == pytest.approx([11 / 30, 0.2187, 0.5449, 0.6, 0.4232, 0.7541], abs=1e-4)
    assert "from 37% (22% to 54%) to 60% (42% to 75%)" in str(paired(7, 0, right=11, wrong=12))


@pytest.mark.parametrize("differing", [1, 4, 5, 8, 11, 18, 30])
def test_of_two_equal_models_one_is_called_better_at_most_once_in_twenty(differing):
    said = [count for count in range(differing + 1) if paired(count, differing - count).outcome == "better"]
    assert sum(math.comb(differing, count) for count in said) / 2**differing <= 0.05


def collapsed(labelled, given=None):
    """The source model gets half of each of 4 classes right, and the adapted one says 0 of all 400 images."""
    truth, nothing = torch.arange(400) % 4, torch.zeros(400, dtype=torch.bool)
    before, given = (truth + torch.arange(400) // 200) % 4, nothing if given is None else given
    return judged(before, 0 * truth, truth.where(labelled | given, -1), nothing, given)


def test_labels_of_one_class_decide_nothing_but_a_sample_beside_them_does():
    found = collapsed(one_class := torch.arange(400) % 4 == 0)
    assert (found.outcome, found.needs_labels) == ("cannot tell yet", True) and "no random sample" in found.headline
    found = collapsed(one_class, given=torch.arange(400) % 13 == 0)
    assert "On 31 labelled images" in found.headline and "no random sample" not in str(found)
    assert collapsed(one_class | ~one_class).outcome == "worse"


def test_a_random_sample_is_hardly_ever_called_lopsided():
    generator = torch.Generator().manual_seed(0)
    groups = (torch.rand(200, generator=generator) ** 3 * 12).long()
    assert sum(lopsided(groups, torch.randperm(200, generator=generator) < 30) for _ in range(300)) <= 1


def test_no_more_labels_are_asked_for_where_they_could_tell_no_more():
    before, nothing = torch.arange(40) % 2, torch.zeros(40, dtype=torch.bool)
    found = judged(before, before.where(torch.arange(40) > 0, 1), before, nothing, nothing)
    assert (found.outcome, found.needs_labels) == ("cannot tell yet", False) and "has a label already" in str(found)


class Unlabelled:
    def __init__(self, count):
        self.labels = torch.full((count,), -1)

    def __len__(self):
        return len(self.labels)


def unlabelled(after, source=None, names=None, doubt=0.0, shares=None, given=None):
    outputs = Outputs(torch.arange(len(after)), torch.zeros(len(after), 1), F.one_hot(after, 7).float())
    both = Comparison(Unlabelled(len(after)), [*map(str, range(len(after)))], CLASSES, False, outputs, outputs, given)
    guide = Guide(MeanColour())
    guide.known, guide.doubt = after >= 0, torch.full(after.shape, doubt)
    guide.choices = torch.stack([it for it in (source, names) if it is not None] or [after])
    return verdict(
        both, torch.full((7,), 1 / 7) if shares is None else shares, None if source is None else guide, False
    )


EVEN = torch.arange(63) % 7


def test_agreement_alone_is_never_called_better():
    found = unlabelled(EVEN, (EVEN + (EVEN == 1)), EVEN)
    assert (found.outcome, found.needs_labels, found.accuracies) == ("cannot tell yet", False, None)
    assert "agree on 86%" in str(found) and "now 'dog', the source model says 9 are 'horse'" in str(found)


@pytest.mark.parametrize(
    "witnesses",
    [{}, {"source": EVEN}, {"source": EVEN, "names": EVEN // 2}, {"source": EVEN, "names": EVEN, "doubt": 0.3}],
)
def test_few_witnesses_or_a_dispute_call_for_labels(witnesses):
    assert unlabelled(EVEN, **witnesses).needs_labels


def test_one_label_does_not_silence_the_witnesses():
    found = unlabelled(EVEN, EVEN, EVEN // 2, given={"0": Label("comic book", "check")})
    assert found.needs_labels and "On 1 labelled image" in found.headline and "agree on 14%" in str(found)


def test_a_class_that_swallows_the_rest_and_those_never_predicted_are_named():
    after = torch.cat([torch.zeros(36), 1 + torch.arange(24) % 4]).long()
    found = unlabelled(after, after, after)
    assert found.needs_labels and "'comic book' gets 36 of the 60 images" in str(found)
    assert "Never predicted: 'person', 'giraffe'." in str(found)
    expected = unlabelled(after, after, after, shares=torch.tensor([0.6, 0.1, 0.1, 0.1, 0.1, 0, 0]))
    assert not expected.needs_labels and "Never" not in str(expected)
