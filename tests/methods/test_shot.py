import pytest

from sfda_lightning import SHOT
from tests.functional import naive
from tests.methods import tiny


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"label_weight": 0},
        {"label_weight": 1.0, "refresh_every": 2},
        {"warmup_epochs": 1},
        {"setting": "partial"},
        {"setting": "open"},
    ],
    ids=str,
)
def test_every_step_follows_the_formula(arguments):
    weight, setting = arguments.get("label_weight", 0.3), arguments.get("setting", "closed")
    for t, step in enumerate(tiny.record(tiny.build(SHOT, **arguments), tiny.EPOCH + 1)):
        if t % arguments.get("refresh_every", tiny.EPOCH) == 0:
            known, classes = naive.census(step.target.logits, setting)
            assert (all(known), len(classes) == tiny.CLASSES) == (setting != "open", setting != "partial")
            p = naive.softmax(step.target.logits)
            labels = naive.spread_over(naive.centroid_labels(step.target.features[known], p[known], classes), known)

        logits = step.student["weak"].logits
        expected = naive.information_maximisation(logits, [known[row] for row in step.indices])
        if setting == "partial":
            del expected["diversity"]
        if weight and t >= arguments.get("warmup_epochs", 0) * tiny.EPOCH:
            losses = [naive.cross_entropy(logits[i], labels[row]) for i, row in enumerate(step.indices) if known[row]]
            expected["pseudo_label"] = weight * naive.mean(losses)
        assert list(step.student) == ["weak"]
        step.assert_loss(expected)


@pytest.mark.parametrize("train_head", [False, True])
def test_the_head_is_frozen_unless_asked_for(train_head):
    arguments = {"train_head": True} if train_head else {}
    before, after = tiny.model().state_dict(), tiny.fit(tiny.build(SHOT, **arguments)).model.state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert {name.partition(".")[0] for name in changed} == {"encoder", "bottleneck", *["head"] * train_head}
    assert all(name in changed for name in before if name.endswith("running_mean"))


def test_an_epoch_logs_the_mean_of_its_steps():
    method = tiny.build(SHOT)
    steps = tiny.record(method, tiny.EPOCH)
    for name in ("loss", "entropy", "diversity", "pseudo_label"):
        expected = naive.mean([float(step.logged[f"train/{name}"]) for step in steps])
        assert method.history.epochs[0][f"epoch/{name}"] == pytest.approx(expected, abs=1e-5)
