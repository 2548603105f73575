import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from sfda_lightning import SHOT, AaD, Classifier, Consensus, adapt, predict
from sfda_lightning.callbacks import GuideUnavailableError
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.internals import batch_norms
from sfda_lightning.reporting import read_predictions
from sfda_lightning.testing.toys import CLASSES, AfterStep, differing, quiet_trainer, toy_data, toy_images, toy_model
from tests.methods import tiny
from tests.toy_guide import MeanColour, Reads, toy_guide

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


def unlabelled(images):
    return DatasetDataModule(TensorDataset(images), batch_size=16)


def named(*names):
    model = copy.deepcopy(toy_model())
    model.classes = list(names)
    return model


@pytest.mark.parametrize(("prior", "allowed"), [("uniform", [0, 1, 2, 3]), (["a", "c", "d"], [0, 2, 3])])
def test_the_loss_is_smoothed_cross_entropy_on_the_consensus(prior, allowed):
    method = tiny.build(Consensus, guide=MeanColour(), prior=prior)
    (step,) = tiny.record(method, 1)
    labels = method.guide.consensus[step.indices][:, allowed].cpu().double()
    logits = step.student["weak"].logits[:, allowed]
    step.assert_loss({"pseudo_label": F.cross_entropy(logits, labels, label_smoothing=0.1)})


def test_the_rate_warms_up_and_then_follows_a_cosine():
    method, rates = tiny.build(Consensus, guide=MeanColour()), []
    tiny.fit(method, 20, [AfterStep(lambda method: rates.append(method.lr_factor()))])
    assert rates[:2] == [1, 1] and rates[10] == pytest.approx(0.5) and rates[-1] == pytest.approx(0)
    assert rates[4] == pytest.approx((1 + math.cos(math.pi / 6)) / 2)
    assert method.trainer.lr_scheduler_configs[0].scheduler.lr_lambdas[0](None) == rates[-1]


def test_half_of_the_backbone_stays_as_it_is_but_only_for_this_fit():
    method = Consensus(toy_model(), guide=MeanColour(), seed=0)
    quiet_trainer(max_epochs=1).fit(method, toy_data())
    before, after = (dict(model.encoder.named_parameters()) for model in (toy_model(), method.model))
    assert differing(before, after) == sorted(list(before)[len(before) // 2 :])
    assert all(weight.requires_grad for weight in method.model.parameters())
    with pytest.raises(ZeroDivisionError):
        quiet_trainer(callbacks=[AfterStep(lambda _: 1 / 0)]).fit(method, toy_data())
    assert all(weight.requires_grad for weight in method.model.parameters())


def test_adapt_mends_a_model_that_predicts_one_class_and_keeps_nothing_of_the_guide(tmp_path):
    (images, labels), model = toy_images(48, seed=1, noise=0.1), copy.deepcopy(toy_model())
    model.head.weight_g.data *= 0.2
    model.head.bias.data[0] += 3
    result = adapt(model, unlabelled(images), tmp_path, guide=Reads(), epochs=20, trainer_options=QUIET)
    assert type(result.method) is Consensus and result.notes == []
    assert result.before.predictions.unique().tolist() == [0] and result.after.predictions.equal(labels)
    assert Classifier.load(tmp_path / "model.safetensors").state_dict().keys() == model.state_dict().keys()


def test_the_report_says_that_names_were_set_aside(tmp_path):
    images, labels = toy_images(48, seed=1, noise=0.1)
    model = named("class_0", "class_1", "class_2")
    result = adapt(model, unlabelled(images), tmp_path, guide=Reads(), trainer_options=QUIET)
    assert "sees nothing" in result.notes[0] and "names were set aside" in (tmp_path / "report.html").read_text()
    assert result.after.predictions.equal(labels)


@pytest.mark.parametrize(
    ("names", "note"), [(("green", "blue", "red"), "contradicts"), (("green", "red", "blue"), "order")]
)
def test_names_in_the_wrong_order_are_noted_and_do_no_harm(names, note):
    images, labels = toy_images(96, seed=1, noise=0.1)
    method = Consensus(named(*names), guide=Reads(), seed=0)
    quiet_trainer(max_steps=1).fit(method, unlabelled(images))
    assert note in method.guide.note and method.labels.labels.cpu().equal(labels)


def test_the_adapted_model_rejects_what_the_guide_found_unknown(tmp_path):
    def images(seed):
        grey = torch.randint(200, 240, (16, 1, 18, 18), generator=torch.Generator().manual_seed(seed))
        return unlabelled(torch.cat([toy_images(48, seed, noise=0.1)[0], grey.byte().expand(-1, 3, -1, -1)]))

    model = copy.deepcopy(toy_model())
    model.head.weight_g.data *= 0.2  # unsure of every image
    result = adapt(model, images(1), tmp_path, guide=Reads(), setting="open", epochs=25, trainer_options=QUIET)
    predict(result.model, images(2), tmp_path / "later.csv", open_set=True, trainer_options=QUIET)
    for file in ("predictions.csv", "later.csv"):
        unknown = sorted(int(path) for path, name, _ in read_predictions(tmp_path / file) if name not in CLASSES)
        assert unknown == list(range(48, 64))


def test_an_open_set_that_is_mostly_unknown_keeps_its_names():
    grey = torch.arange(170, 251).byte().view(-1, 1, 1, 1).expand(-1, 3, 18, 18)
    model = copy.deepcopy(toy_model())
    model.head.weight_g.data *= 0.2
    method = Consensus(model, guide=Reads(), setting="open")
    quiet_trainer(max_steps=1).fit(method, unlabelled(torch.cat([toy_images(15, 1, noise=0.1)[0], grey])))
    assert method.guide.note is None and method.census.known.tolist() == [True] * 15 + [False] * 81


def test_an_open_set_of_one_class_is_refused():
    with pytest.raises(ValueError, match="two or more classes"):
        SHOT(toy_model(), setting="open", prior=["red"])


def test_a_guide_among_the_callbacks_spares_adapt_the_default_one(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    options = QUIET | {"callbacks": [guide := toy_guide()]}
    assert adapt(toy_model(), toy_data(), tmp_path, epochs=1, trainer_options=options).method.guide is guide


def test_an_open_set_of_unknown_images_alone():
    model, grey = copy.deepcopy(toy_model()), torch.arange(200, 216).byte().view(-1, 1, 1, 1).expand(-1, 3, 18, 18)
    model.head.weight_g.data *= 0.01

    method = Consensus(model, guide=Reads(), setting="open")
    quiet_trainer(max_steps=2).fit(method, unlabelled(grey))
    assert method.census.prior.isfinite().all()


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"guide": None}, SHOT), ({"method": AaD}, AaD), ({"guide": None, "method": Consensus}, Consensus)],
)
def test_adapt_needs_no_download_without_a_guide_or_without_labels(tmp_path, options, kind):
    result = adapt(toy_model(), toy_data(), tmp_path, epochs=1, trainer_options=QUIET, **options)
    assert type(result.method) is kind and not result.method.guided
    assert differing(result.model.state_dict(), toy_model().state_dict())


def test_a_guide_that_cannot_be_had_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("lightning.Trainer.predict", pytest.fail)
    with pytest.raises(GuideUnavailableError, match="guide=None"):
        adapt(toy_model(), toy_data(), tmp_path, trainer_options=QUIET)


@pytest.mark.parametrize(("steps", "left"), [(2, 0.9**30), (40, 0.9**40)])
def test_a_short_run_forgets_the_source_s_statistics_too(steps, left):
    means = []
    for offset in (0, 100):
        method = Consensus(toy_model(), guide=Reads(), prior="uniform", lr=1e-12, seed=0)
        (first := batch_norms(method.model)[0]).running_mean += offset
        quiet_trainer(max_steps=steps, limit_val_batches=0).fit(method, toy_data())
        means.append(first.running_mean)
    assert torch.allclose(means[1] - means[0], torch.tensor(100 * left), rtol=1e-3) and first.momentum == 0.1
