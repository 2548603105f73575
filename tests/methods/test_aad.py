import pytest

from sfda_lightning import AaD
from tests.functional import naive
from tests.methods import tiny

STEPS = tiny.EPOCH + 1


@pytest.mark.parametrize(
    "arguments", [{}, {"neighbours": 5, "beta": 0}, {"setting": "partial"}, {"setting": "open"}], ids=str
)
def test_every_step_follows_the_formula(arguments):
    setting, steps = arguments.get("setting", "closed"), tiny.record(tiny.build(AaD, **arguments), STEPS)
    features, bank = steps[0].target.features.clone(), naive.softmax(steps[0].target.logits)
    for t, step in enumerate(steps):
        if t % tiny.EPOCH == 0:
            known, _ = naive.census(step.target.logits, setting)
        weak = step.student["weak"]
        p, bank = naive.softmax(weak.logits), bank.clone()
        features[step.indices], bank[step.indices] = weak.features.detach(), p.detach()
        weight = (1 + 10 * t / STEPS) ** -arguments.get("beta", 2)
        expected = naive.attract_and_disperse(
            p,
            step.indices,
            features,
            bank,
            [known[row] for row in step.indices],
            arguments.get("neighbours", 3),
            weight,
        )
        if setting == "partial":
            del expected["dispersion"]
        step.assert_loss(expected)
