import pytest

from sfda_lightning import NRC
from tests.functional import naive
from tests.methods import tiny


@pytest.mark.parametrize(
    "arguments", [{}, {"neighbours": 5, "weak_affinity": 0.3}, {"setting": "partial"}, {"setting": "open"}], ids=str
)
def test_every_step_follows_the_formula(arguments):
    count, weak_affinity = arguments.get("neighbours", 3), arguments.get("weak_affinity", 0.1)
    setting, steps = arguments.get("setting", "closed"), tiny.record(tiny.build(NRC, **arguments), 3)
    features, bank = steps[0].target.features.clone(), naive.softmax(steps[0].target.logits)
    known, _ = naive.census(steps[0].target.logits, setting)
    mutual = set()
    for step in steps:
        weak = step.student["weak"]
        p, bank = naive.softmax(weak.logits), bank.clone()
        features[step.indices], bank[step.indices] = weak.features.detach(), p.detach()
        pulls = []
        for i, own in zip(step.indices, p, strict=True):
            pull = 0
            for j in naive.neighbours(features, i, count):
                further = naive.neighbours(features, j, count)
                mutual.add(i in further)
                pull -= (1 if i in further else weak_affinity) * own @ bank[j]
                pull -= weak_affinity * sum(own @ bank[m] for m in further)
            pulls += [pull] if known[i] else []
        expected = {"attraction": naive.mean(pulls), "diversity": -naive.entropy(naive.mean(p))}
        if setting == "partial":
            del expected["diversity"]
        step.assert_loss(expected)
    assert mutual == {False, True}


def test_it_needs_a_neighbour():
    with pytest.raises(ValueError, match="neighbours must be positive"):
        tiny.build(NRC, neighbours=0)
