import pytest
import torch
import torch.nn.functional as F

from sfda_lightning import SHOT
from sfda_lightning.functional.losses import dispersion, diversity
from sfda_lightning.functional.priors import doubt, evident_shares, unevenness
from tests.methods import tiny
from tests.toy_guide import ToyGuide


@pytest.fixture(autouse=True)
def mild_shift(monkeypatch):
    monkeypatch.setattr("sfda_lightning.callbacks.TargetPass.with_batch_statistics", lambda *_: None)


def blobs(sizes, mistakes, seed=0):
    """Clear clusters of four classes, and a model that names a random class for a share of the images."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(4).repeat_interleave(torch.tensor(sizes))
    features = F.one_hot(labels, 16) + 0.1 * torch.randn(len(labels), 16, generator=generator)
    wrong = torch.rand(len(labels), generator=generator) < mistakes
    named = torch.where(wrong, torch.randint(4, labels.shape, generator=generator), labels)
    return tiny.outputs(features, 3 * F.one_hot(named, 4))


def census_of(target, **options):
    method = tiny.fit(tiny.build(SHOT, **{"prior": "estimate"} | options))
    method.census.reset(method)
    method.census.refresh(target, method)
    return method.census


@pytest.mark.parametrize("seed", range(5))
def test_classes_that_only_mistakes_name_are_dropped(seed):
    target = blobs([150, 0, 50, 0], 0.3, seed)
    assert target.predictions.unique().tolist() == [0, 1, 2, 3]
    assert evident_shares(target.features, target.probabilities, 2).tolist() == [0.75, 0, 0.25, 0]


def test_doubt_and_unevenness_by_hand():
    features = torch.tensor([[1, 0], [1, 0.1], [0, 1], [0.1, 1]])
    assert doubt(features, torch.tensor([0, 0, 1, 2])) == 0.5
    assert unevenness(torch.tensor([0.5, 0.5, 0, 0])) == 0.5


@pytest.mark.parametrize(("mistakes", "uneven"), [(0.0, True), (0.4, False)])
def test_a_slight_imbalance_is_believed_only_from_a_model_that_is_seldom_wrong(mistakes, uneven):
    census = census_of(blobs([60, 50, 50, 40], mistakes))
    assert census.uneven == uneven
    assert census.prior.tolist() == pytest.approx([0.3, 0.25, 0.25, 0.2] if uneven else [0.25] * 4)


@pytest.mark.parametrize("sizes", [[130, 30, 20, 20], [6, 4, 4, 4]])
def test_no_doubt_explains_a_gross_imbalance_or_evens_a_tiny_set(sizes):
    assert census_of(blobs(sizes, 0.5)).uneven


def test_stated_classes_and_shares():
    target = blobs([150, 0, 50, 0], 0.0)
    assert census_of(target, prior={"A": 1, "d": 3}).prior.tolist() == [0.25, 0, 0, 0.75]
    assert census_of(target, prior=["a", "c"]).prior.tolist() == [0.75, 0, 0.25, 0]
    assert census_of(target, prior=["a", "b", "c"]).present.tolist() == [True, True, True, False]
    assert not census_of(target, prior=dict.fromkeys("abcd", 1)).uneven


@pytest.mark.parametrize("prior", ["balanced", ["a", "z"], [], {"a": -1, "b": 2}, {"a": float("nan")}])
def test_a_bad_prior_is_refused(prior):
    with pytest.raises(ValueError, match="prior"):
        tiny.build(SHOT, prior=prior)


@pytest.mark.parametrize("loss", [diversity, lambda logits, prior=None: dispersion(logits.softmax(1), prior)])
def test_spreading_losses_are_least_at_the_prior(loss):
    prior = torch.tensor([0.6, 0.3, 0.1])
    others = torch.rand(20, 3, generator=torch.Generator().manual_seed(0)).log()
    assert all(loss(prior.log().repeat(8, 1), prior) < loss(other.repeat(8, 1), prior) for other in others)
    torch.testing.assert_close(loss(others, torch.full((3,), 1 / 3)), loss(others))


def test_an_uneven_target_trains_only_on_labels_that_the_prediction_shares():
    method = tiny.build(SHOT, prior={"a": 2, "c": 1, "d": 1})
    (step,) = tiny.record(method, 1)
    predictions = step.target.predictions
    assert method.labels.usable.equal(method.labels.labels == predictions)
    assert 1 not in method.labels.labels and not method.labels.usable.all()


@pytest.mark.parametrize(("prior", "expected"), [("estimate", [0, 0, 0, 1, 1]), (["a", "c"], [0] * 5)])
def test_a_guide_leaves_a_close_vote_to_the_model_unless_the_user_ruled_the_class_out(prior, expected):
    method = tiny.fit(tiny.build(SHOT, guide=ToyGuide(), prior=prior))
    target = tiny.outputs(torch.zeros(10, 2), 9 * F.one_hot(torch.tensor([0, 0, 0, 1, 1] + [2] * 5), 4))
    method.guide.features = torch.eye(2).repeat_interleave(5, 0)
    vars(method.census).update(uneven=True, prior=torch.tensor([0.5, 0, 0.5, 0]), known=torch.ones(10, dtype=bool))
    method.labels.reset(method)
    method.labels.refresh(target, method)
    assert method.labels.labels.tolist() == expected + [2] * 5

    # A later close vote goes to the earlier label, and not to the prediction that training has drifted to.
    method.labels.refreshed_at = 0
    method.labels.refresh(target._replace(logits=target.logits[[4, 3, 2, 1, 0, 5, 6, 7, 8, 9]]), method)
    assert method.labels.labels.tolist() == expected + [2] * 5


@pytest.mark.parametrize(("guide", "terms"), [(None, {"diversity"}), (ToyGuide(), set())])
def test_on_an_uneven_target_a_guides_labels_replace_the_diversity(guide, terms):
    (step,) = tiny.record(tiny.build(SHOT, prior={"a": 2, "c": 1}, guide=guide), 1)
    assert step.terms.keys() == {"entropy", "pseudo_label"} | terms


@pytest.mark.parametrize(("optimizer", "share"), [("sgd", 1 / 10), ("adam", 1 / 3)])
def test_fixed_statistics_lower_each_steps_rate_and_leave_the_schedule(optimizer, share):
    method, used = tiny.build(SHOT, prior={"a": 2, "c": 1}, optimizer=optimizer, decay_power=0.0), []
    configure = method.configure_optimizers
    method.configure_optimizers = lambda: configure()["optimizer"]  # with no schedule to set the rates afresh
    method.on_before_optimizer_step = lambda stepping: used.append(stepping.param_groups[-1]["lr"])
    tiny.fit(method, 2)
    assert used == pytest.approx([1e-3 * share] * 2)
    assert method.trainer.optimizers[0].param_groups[-1]["lr"] == 1e-3
