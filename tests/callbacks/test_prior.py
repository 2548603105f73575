import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from sfda_lightning import SHOT
from sfda_lightning.functional.losses import dispersion, diversity
from sfda_lightning.functional.priors import doubt, evident_shares, unevenness
from sfda_lightning.testing.toys import quiet_trainer
from tests.methods import tiny
from tests.toy_guide import toy_guide


@pytest.fixture(autouse=True)
def mild_shift(monkeypatch):
    monkeypatch.setattr("sfda_lightning.fit.passes.renormalised", lambda *_: None)


def blobs(sizes, mistakes, seed=0):
    """Clear clusters of four classes, and a model that names a random class for a share of the images."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(4).repeat_interleave(torch.tensor(sizes))
    features = F.one_hot(labels, 16) + 0.1 * torch.randn(len(labels), 16, generator=generator)
    wrong = torch.rand(len(labels), generator=generator) < mistakes
    named = torch.where(wrong, torch.randint(4, labels.shape, generator=generator), labels)
    return tiny.outputs(features, 3 * F.one_hot(named, 4))


def census_of(outputs, prior="estimate", **beliefs):
    return tiny.census_of(tiny.target(outputs.features, outputs.logits, prior, **beliefs))


@pytest.mark.parametrize("seed", range(5))
def test_classes_that_only_mistakes_name_are_dropped(seed):
    target = blobs([150, 0, 50, 0], 0.3, seed)
    assert target.predictions.unique().tolist() == [0, 1, 2, 3]
    assert evident_shares(target.features, target.probabilities).tolist() == [0.75, 0, 0.25, 0]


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


def test_a_severe_shift_leaves_the_shares_as_assumed_and_frees_batchnorm():
    target = blobs([150, 0, 50, 0], 0.0)
    mild, severe = (census_of(target, renormalised=scale * target.logits) for scale in (1, 2))
    assert (mild.prior.tolist(), mild.uneven, mild.shifted) == ([0.75, 0, 0.25, 0], True, False)
    assert (severe.prior.tolist(), severe.uneven, severe.shifted) == ([0.25] * 4, False, True)
    stated = census_of(target, {"a": 3, "c": 1}, renormalised=2 * target.logits)
    assert (stated.prior.tolist(), stated.uneven, stated.shifted) == ([0.75, 0, 0.25, 0], True, True)
    described = tiny.target(target.features, target.logits)
    assert [it.fill(described).source_statistics for it in (mild, severe, stated)] == [True, False, False]
    assert census_of(target, {"a": 19, "c": 1}, renormalised=2 * target.logits).fill(described).source_statistics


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
    assert method.labels.usable.cpu().equal(method.labels.labels.cpu() == step.target.predictions)
    assert 1 not in method.labels.labels and not method.labels.usable.all()


@pytest.mark.parametrize(("sizes", "shares"), [([70, 50, 40, 40], [0.25] * 4), ([150, 0, 50, 0], [0.75, 0, 0.25, 0])])
def test_a_guides_labels_give_the_shares_unless_they_are_nearly_equal(sizes, shares):
    consensus = torch.eye(4).repeat_interleave(torch.tensor(sizes), 0)
    assert census_of(blobs([200, 0, 0, 0], 0.0), consensus=consensus).prior.tolist() == shares


@pytest.mark.parametrize(("guide", "terms"), [(None, {"diversity"}), (toy_guide(), set())])
def test_on_an_uneven_target_a_guides_labels_replace_the_diversity(guide, terms):
    (step,) = tiny.record(tiny.build(SHOT, prior={"a": 2, "c": 1}, guide=guide), 1)
    assert step.terms.keys() == {"entropy", "pseudo_label"} | terms


def test_fixed_statistics_lower_the_rates_of_any_scheduler():
    class Scheduled(SHOT):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.model.encoder.parameters(), 1e-3)
            parts = [LinearLR(optimizer, 0.5, total_iters=2), CosineAnnealingLR(optimizer, 4, eta_min=5e-4)]
            return [optimizer], [{"scheduler": SequentialLR(optimizer, parts, [2]), "interval": "step"}]

    def rates(prior):
        method, used = tiny.build(Scheduled, prior=prior), []
        method.on_before_optimizer_step = lambda optimizer: used.append(optimizer.param_groups[0]["lr"])
        assert tiny.fit(method, 6).settings.items() >= {"optimizer": "SGD", "lr": 1e-3, "weight_decay": 0}.items()
        return used

    assert rates({"a": 2, "c": 1}) == pytest.approx([rate / 10 for rate in rates("uniform")])


@pytest.mark.parametrize(("optimizer", "share"), [("sgd", 1 / 10), ("adam", 1 / 3)])
def test_fixed_statistics_lower_the_rates_once_where_a_logger_sees_it(optimizer, share, tmp_path):
    def fit(steps, resume=None):
        method = tiny.build(SHOT, prior={"a": 2, "c": 1}, optimizer=optimizer, decay_power=0.0)
        monitor, saver = LearningRateMonitor("step"), ModelCheckpoint(tmp_path, "run", every_n_train_steps=2)
        trainer = quiet_trainer(
            max_steps=steps, logger=CSVLogger(tmp_path), log_every_n_steps=1, callbacks=[monitor, saver]
        )
        trainer.fit(method, tiny.data(), ckpt_path=resume)
        assert method.settings["lr_divisor"] == pytest.approx(1 / share)
        return list(monitor.lrs.values())[-1]

    assert fit(2) == pytest.approx([1e-3 * share] * 2)
    assert fit(4, tmp_path / "run.ckpt") == pytest.approx([1e-3 * share] * 2)
