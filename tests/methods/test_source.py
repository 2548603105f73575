"""The source model, and the optimiser that every method shares."""

from functools import partial

import pytest
import torch
from lightning import Callback

from sfda_lightning import EBPR, SHOT, AaD, CRCo, SourceModel
from tests.functional import naive
from tests.methods import tiny


class Steps(Callback):
    """Each step's logits, labels, loss and rates."""

    def __init__(self):
        self.logits, self.labels, self.losses, self.rates = [], [], [], []

    def on_train_start(self, trainer, module):
        module.model.head.register_forward_hook(
            lambda _, __, logits: self.logits.append(logits.detach().cpu().double())
        )

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append([group["lr"] for group in optimizer.param_groups])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.labels.append(tiny.labels()[batch.indices.cpu()])
        self.losses.append(float(outputs["loss"]))


@pytest.mark.parametrize(("arguments", "smoothing"), [({}, 0.1), ({"label_smoothing": 0}, 0)])
def test_the_loss_is_smoothed_cross_entropy(arguments, smoothing):
    steps = Steps()
    tiny.fit(SourceModel(tiny.model(), seed=0, **arguments), 2, [steps])
    assert len(steps.losses) == 2
    for logits, labels, loss in zip(steps.logits, steps.labels, steps.losses, strict=True):
        expected = sum(
            ((1 - smoothing) * (k == label) + smoothing / tiny.CLASSES) * naive.cross_entropy(row, k)
            for row, label in zip(logits, labels.tolist(), strict=True)
            for k in range(tiny.CLASSES)
        )
        assert loss == pytest.approx(float(expected) / tiny.BATCH, rel=1e-5)


def test_every_part_trains_even_a_head_that_adaptation_froze():
    frozen = tiny.build(SHOT).model
    before, after = frozen.state_dict(), tiny.fit(SourceModel(frozen, seed=0)).model.state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert {name.partition(".")[0] for name in changed} == {"encoder", "bottleneck", "head"}


def test_unlabelled_images_and_open_sets_are_refused():
    with pytest.raises(ValueError, match="needs a label for every image"):
        tiny.fit(SourceModel(tiny.model()), datamodule=tiny.data(tiny.labels() - 1))
    with pytest.raises(ValueError, match="trains on known classes"):
        tiny.fit(SourceModel(tiny.model(), setting="open"))


@pytest.mark.parametrize("kind", [SourceModel, SHOT, AaD, CRCo, EBPR])
def test_the_default_optimiser(kind):
    method = tiny.fit(kind(tiny.model()) if kind is SourceModel else kind(tiny.model(), prior="uniform"))
    model, (optimizer,) = method.model, method.trainer.optimizers
    backbone, rest = optimizer.param_groups
    assert type(optimizer) is torch.optim.SGD
    assert set(backbone["params"]) == set(model.encoder.parameters())
    assert set(rest["params"]) == {
        *model.bottleneck.parameters(),
        *list(model.head.parameters()) * (kind is SourceModel),
    }
    for group, rate in zip((backbone, rest), (3e-3, 3e-2) if kind in (CRCo, EBPR) else (1e-3, 1e-2), strict=True):
        assert group["initial_lr"] == pytest.approx(rate)
        assert group["lr"] == pytest.approx(rate if kind is CRCo else rate * 11**-0.75)
        assert (group["momentum"], group["nesterov"], group["weight_decay"]) == (0.9, True, 1e-3)


@pytest.mark.parametrize(
    ("arguments", "rates", "factor", "weight_decay"),
    [
        ({}, [1e-3, 1e-2], lambda x: (1 + 10 * x) ** -0.75, 1e-3),
        ({"lr": 1e-3, "decay_power": 0, "weight_decay": 0}, [1e-4, 1e-3], lambda x: 1, 0),
        ({"optimizer": "adam", "decay_rate": 2, "decay_power": 1}, [1e-3, 1e-2], lambda x: 1 / (1 + 2 * x), 0),
        (
            {"optimizer": partial(torch.optim.AdamW, lr=4e-4, weight_decay=0.05), "backbone_factor": 0.5},
            [2e-4, 4e-4],
            lambda x: (1 + 10 * x) ** -0.75,
            0.05,
        ),
    ],
)
def test_the_rates_at_each_step(arguments, rates, factor, weight_decay):
    steps, count = Steps(), tiny.EPOCH + 2
    method = tiny.fit(SourceModel(tiny.model(), seed=0, **arguments), count, [steps])
    assert steps.rates == [pytest.approx([rate * factor(t / count) for rate in rates]) for t in range(count)]
    assert [group["weight_decay"] for group in method.trainer.optimizers[0].param_groups] == [weight_decay] * 2


@pytest.mark.parametrize(("optimizer", "rate"), [("adam", 1e-2), (partial(torch.optim.SGD, lr=2e-4), 2e-4)])
def test_crcos_own_rates_are_for_the_default_optimiser_alone(optimizer, rate):
    method = tiny.fit(CRCo(tiny.model(), prior="uniform", optimizer=optimizer))
    assert method.trainer.optimizers[0].param_groups[1]["lr"] == pytest.approx(rate * 11**-0.75)


@pytest.mark.parametrize(
    ("arguments", "last"), [({"setting": "open"}, 1e-2 * 11**-0.75), ({"decay_power": 1}, 0.03 / 11)]
)
def test_crcos_rate_decays_in_an_open_set_or_when_asked(arguments, last):
    method = tiny.fit(CRCo(tiny.model(), prior="uniform", **arguments))
    assert method.trainer.optimizers[0].param_groups[1]["lr"] == pytest.approx(last)


@pytest.mark.parametrize(
    ("change", "rates"),
    [({}, (0.03, 0.0)), ({"setting": "open"}, (0.01, 0.75)), ({"optimizer": "adam"}, (0.01, 0.75))],
)
def test_a_loaded_crco_picks_its_rates_afresh(change, rates, tmp_path):
    tiny.fit(CRCo(tiny.model(), prior="uniform")).trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = CRCo.load_from_checkpoint(tmp_path / "last.ckpt", **change)
    assert (loaded.lr, loaded.decay_power) == rates
