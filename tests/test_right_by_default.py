"""Situations in which a default once gave a wrong result with no error."""

from functools import cache, partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import TensorDataset

from examples.own_method import SelfTraining
from sfda_lightning import EBPR, SHOT, AaD, Classifier, CRCo, Outputs, SourceModel, Views, adapt, predict
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.functional.metrics import decide, order_note
from sfda_lightning.functional.priors import severely_shifted
from sfda_lightning.hardware import fast_precision
from sfda_lightning.reporting import Report, read_predictions
from sfda_lightning.testing.operations import Operations
from sfda_lightning.testing.toys import CLASSES, differing, quiet_trainer, toy_data, toy_images, toy_model
from tests.toy_guide import toy_guide

METHODS = [SHOT, AaD, CRCo, EBPR]
PIXELS = {"image_size": 16, "resize": 18, "mean": (0.5,) * 3, "std": (0.25,) * 3}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


def data_of(images, *labels, batch_size=16):
    return DatasetDataModule(TensorDataset(images, *labels), batch_size=batch_size)


def fitted(method, data, **options):
    quiet_trainer(**{"max_epochs": 2, "limit_val_batches": 0} | options).fit(method, data)
    return method


def predicted(method, data):
    return Outputs.join(quiet_trainer().predict(method, data)).predictions


def small(classes=CLASSES):
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return Classifier.wrap(nn.Sequential(*body, nn.Linear(8, len(classes))), classes, **PIXELS)


@cache
def by_colour():
    source = SourceModel(small(), optimizer="adam", lr=0.05, backbone_factor=1, seed=0)
    return fitted(source, data_of(*toy_images(96, noise=0.1)), max_epochs=10).model


# The prior


@pytest.mark.parametrize("kind", METHODS)
def test_a_severe_shift_that_looks_like_one_class_is_adapted_as_the_papers_do(kind):
    images, labels = toy_images(48, seed=1, noise=0.1)
    data = data_of(images // 4 + torch.tensor([110, 70, 70], dtype=torch.uint8).view(3, 1, 1))  # a red haze
    assert predicted(kind(by_colour()), data).unique().tolist() == [0]
    default = fitted(kind(by_colour(), seed=0), data, max_epochs=10)
    uniform = fitted(kind(by_colour(), seed=0, prior="uniform"), data, max_epochs=10)
    assert differing(default.model.state_dict(), uniform.model.state_dict()) == []
    assert predicted(default, data).equal(labels)


@pytest.mark.parametrize("kind", METHODS)
def test_a_target_that_is_one_class_keeps_it(kind):
    data = data_of(toy_images(96, seed=1, noise=0.1)[0][::3])
    assert predicted(fitted(kind(by_colour(), seed=0), data, max_epochs=10), data).unique().tolist() == [0]


@pytest.mark.parametrize(
    ("classes", "confidence", "shifted"),
    [(8, 0.53, True), (8, 0.51, False), (2, 0.46, True), (2, 0.44, False), (4, 0.46, False)],
)
def test_the_confidence_that_the_targets_statistics_need(classes, confidence, shifted):
    def logits(count, top):
        return torch.where(F.one_hot(torch.arange(16) % count, 8).bool(), top, (1 - top) / 7).log()

    assert severely_shifted(logits(classes, 0.5), logits(8, confidence)) == shifted


def test_a_users_method_keeps_its_batchnorm_and_its_rates():
    data = data_of(toy_images(96, seed=1, noise=0.1)[0][::3])
    before = by_colour().state_dict()
    method = fitted(SelfTraining(by_colour(), seed=0, decay_power=0), data, max_steps=1)
    assert method.census.uneven
    assert any("running_mean" in name for name in differing(method.model.state_dict(), before))
    weight, name = method.model.encoder.network[0].weight, "encoder.network.0.weight"
    nesterov_step = 1e-3 * 1.9 * method.trainer.optimizers[0].state[weight]["momentum_buffer"]
    torch.testing.assert_close(before[name] - weight, nesterov_step, atol=1e-7, rtol=0.01)


@pytest.mark.parametrize("prior", [["red", "green"], {"red": 1, "green": 2, "blue": 0}])
@pytest.mark.parametrize("kind", METHODS)
def test_a_class_declared_absent_is_never_predicted(kind, prior, tmp_path):
    data = data_of(toy_images(48, noise=0.1)[0])
    method = fitted(kind(by_colour(), prior=prior, seed=0), data)
    method.model.save(tmp_path / "model.safetensors")
    loaded = Classifier.load(tmp_path / "model.safetensors", module=by_colour().unwrap())
    for each in (method, fitted(kind(loaded, prior="uniform"), data)):
        assert predicted(each, data).unique().tolist() == [0, 1]
    assert predicted(kind(loaded, prior=CLASSES), data).unique().tolist() == [0, 1, 2]
    assert kind is not EBPR or 0 < method.threshold.global_energy < 10


# Views


@pytest.mark.parametrize("view", ["weak", "strong"])
def test_nothing_is_mirrored_unasked(view):
    ramp = torch.linspace(0, 255, 18).byte().expand(200, 3, 18, 18)
    for views, mirrored in (
        (SourceModel(small()).views, False),
        (SHOT(small()).views, False),
        (Views(flip=True), True),
    ):
        drawn = getattr(Views(views.flip, operations=0), view)(ramp, 16)
        assert (drawn[..., 0] > drawn[..., -1]).any() == mirrored


# Open sets


def test_an_open_set_decides_for_each_image_by_itself():
    logits = torch.tensor([[9.0, 0, 0], [0, 4, 0], [0, 0, 3], [0, 0.5, 0]])
    assert decide(logits, True).tolist() == [int(decide(row[None], True)) for row in logits] == [0, 1, 2, 3]
    assert decide(logits[:3], "two-means").tolist() == [0, 1, 3]
    assert decide(F.pad(torch.zeros(1, 2), (0, 8), value=-1e4), True).tolist() == [10]  # eight classes are absent


@pytest.mark.parametrize("grey", [0, 12])
def test_an_open_set_rejects_only_the_unknown(grey, tmp_path):
    images = torch.cat([toy_images(48, seed=1, noise=0.1)[0], torch.full((grey, 3, 18, 18), 72, dtype=torch.uint8)])
    predict(by_colour(), data_of(images), tmp_path / "p.csv", open_set=True, trainer_options=QUIET)
    unknown = [int(path) for path, name, _ in read_predictions(tmp_path / "p.csv") if name not in CLASSES]
    assert unknown == list(range(48, 48 + grey))
    assert fitted(SHOT(by_colour(), setting="open"), data_of(images), max_steps=1).census.known.sum() == 48


# Class names


@pytest.mark.parametrize(
    ("names", "sign"),
    [
        ([0, 1, 2, 3, 4, 5], None),
        ([0, 0, 2, 3, 4, 5], None),  # a model that merges two classes is only poor
        ([1, 0, 2, 3, 4, 5], "most images of 'a' as 'b', and of 'b' as 'a'"),
        ([1, 2, 3, 4, 5, 0], "most images of 'a' as 'b', and of 'b' as 'c'"),
        ([1, 1, 1, 1, 1, 1], "right on 5 of 30 labelled images"),
    ],
)
def test_signs_of_names_in_the_wrong_order(names, sign):
    labels = torch.arange(6).repeat(5)
    note = order_note(F.pad(torch.tensor(names)[labels], (0, 9)), F.pad(labels, (0, 9), value=-1), list("abcdef"))
    assert note is None if sign is None else sign in note


def test_adapt_and_a_test_say_that_the_order_is_wrong(tmp_path):
    model = Classifier.wrap(by_colour().unwrap(), ["green", "blue", "red"], **PIXELS)
    [note] = adapt(model, toy_data(), tmp_path, guide=None, epochs=1, trainer_options=QUIET).notes
    assert "order of its logits" in note and "order of its logits" in (tmp_path / "report.html").read_text()
    with pytest.warns(UserWarning, match="order of its logits"):
        quiet_trainer().test(SHOT(model), toy_data(), verbose=False)


# Lightning's tools


@pytest.mark.parametrize("kind", [SHOT, SourceModel])
@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_the_tuner_is_refused_and_leaves_the_trainer_usable(kind, search, tmp_path):
    method, trainer = kind(toy_model(), seed=0), quiet_trainer(max_epochs=1, default_root_dir=tmp_path)
    with pytest.raises(ValueError, match=f"Tuner.*{search}"):
        getattr(Tuner(trainer), search)(method, datamodule=toy_data())
    trainer.fit(method, toy_data())
    assert (
        differing(method.state_dict(), fitted(kind(toy_model(), seed=0), toy_data(), max_epochs=1).state_dict()) == []
    )


@pytest.mark.filterwarnings("ignore:SWA is currently")
def test_swa_trains_a_source_model_and_is_refused_in_adaptation():
    images, labels = toy_images(48, noise=0.1)
    swa, data = partial(StochasticWeightAveraging, 1e-3, 2, 1), data_of(images, labels)
    assert predicted(fitted(SourceModel(by_colour()), data, max_epochs=3, callbacks=[swa()]), data).equal(labels)
    with pytest.raises(ValueError, match="StochasticWeightAveraging"):
        fitted(SHOT(by_colour()), data, callbacks=[swa()])


@pytest.mark.skipif(not hasattr(L.pytorch.callbacks, "WeightAveraging"), reason="Lightning has it from 2.6.")
def test_labels_do_not_come_from_the_average_that_weight_averaging_validates():
    average = L.pytorch.callbacks.WeightAveraging
    first, second = (
        fitted(SHOT(toy_model(), seed=0, lr=0.1), toy_data(), max_epochs=3, callbacks=[average()], **options)
        for options in ({}, {"limit_val_batches": 1.0})
    )
    assert differing(first.state_dict(), second.state_dict()) == []


# Memory and precision


@pytest.mark.parametrize("kind", [*METHODS, partial(SHOT, guide=toy_guide()), partial(SHOT, setting="open")])
def test_nothing_grows_with_the_square_of_the_classes(kind):
    classes, (images, labels) = 3000, toy_images(20)
    method, data = kind(small([f"class {number}" for number in range(classes)])), data_of(images, labels)
    try:
        with Operations() as operations:
            fitted(method, data, limit_val_batches=1.0, deterministic=True)
            outputs = Outputs.join(quiet_trainer().predict(method, data))
            if kind is CRCo:
                Report(method, data, outputs, outputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert operations.largest < classes**2 / 4


@pytest.mark.parametrize(("strides", "precision"), [(5, "bf16-mixed"), (6, "32-true")])
def test_bf16_is_chosen_only_where_its_gradients_are_right(monkeypatch, strides, precision):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)
    halving = [nn.Conv2d(3, 3, 3, 2, 1) for _ in range(strides)]
    network = nn.Sequential(*halving, nn.Flatten(), nn.Linear(3, 3))
    model = Classifier.wrap(network, CLASSES, **PIXELS | {"image_size": 32, "resize": 32})
    assert fast_precision(model, "cpu") == precision
