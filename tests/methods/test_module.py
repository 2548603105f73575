import multiprocessing
import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import TensorDataset

from sfda_lightning import EBPR, SHOT, AaD, Classifier, CRCo, SourceModel
from sfda_lightning.callbacks import EMATeacher, LabelFreeScores, MemoryBank, NonFiniteError
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.fit.trainers import freeze_unused, refuse_unsupported
from sfda_lightning.methods.optimisers import build_optimizer
from sfda_lightning.testing.toys import CLASSES, AfterStep, differing, quiet_trainer, toy_data, toy_images, toy_model


def checkpoint_of(method, folder):
    quiet_trainer(max_epochs=1, callbacks=[ModelCheckpoint(folder, "run")]).fit(method, toy_data())
    return folder / "run.ckpt"


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_other_precisions_are_refused(precision):
    with pytest.raises(ValueError, match="must stay in fp32"):
        quiet_trainer(precision=precision).fit(SHOT(toy_model()), toy_data())


def test_sync_batchnorm_is_refused_where_it_would_drop_activations():
    model = Classifier.from_timm("test_efficientnet", CLASSES, 16, pretrained=False)
    with pytest.raises(ValueError, match="convert_sync_batchnorm"):
        refuse_unsupported(quiet_trainer(strategy="ddp", devices=2, sync_batchnorm=True), model)


def test_one_image_is_refused():
    with pytest.raises(ValueError, match="Add images"):
        quiet_trainer().fit(SHOT(toy_model()), toy_data(1))


def test_two_callbacks_in_one_role_are_refused():
    subclass = type("Mine", (MemoryBank,), {"state_key": "mine"})
    with pytest.raises(ValueError, match="two callbacks in the role 'bank'"):
        quiet_trainer(callbacks=[MemoryBank(), subclass()]).fit(AaD(toy_model()), toy_data())


def test_a_test_without_labels_says_so():
    with pytest.raises(ValueError, match="predict"):
        quiet_trainer().test(SHOT(toy_model()), DatasetDataModule(TensorDataset(toy_images(8)[0])))


def test_parameters_that_no_logit_uses_are_frozen_for_ddp():
    network = timm.create_model("test_vit", num_classes=3, img_size=16)
    network.spare = torch.nn.Parameter(torch.ones(1))
    model = Classifier.wrap(network, CLASSES)
    freeze_unused(model)
    assert [name for name, weight in model.named_parameters() if not weight.requires_grad] == ["encoder.network.spare"]


def test_weights_that_are_not_finite_stop_the_run():
    def spoil(method):
        if method.global_step == 3:
            method.model.bottleneck.state_dict().popitem(last=False)[1].fill_(torch.inf)

    with pytest.raises(NonFiniteError, match="weights were not finite after step 2"):
        quiet_trainer(max_epochs=1, callbacks=[AfterStep(spoil)]).fit(SHOT(toy_model()), toy_data())


def test_numpy_arguments_leave_a_checkpoint_loadable(tmp_path):
    checkpoint = checkpoint_of(EBPR(toy_model(), ect_weight=np.float64(0.5), rounds=np.int64(2)), tmp_path)
    loaded = EBPR.load_from_checkpoint(checkpoint)
    assert (loaded.ect_weight, loaded.labels.rounds) == (0.5, 2)


@pytest.mark.parametrize(
    ("other", "cause"),
    [(SHOT, "by CRCo, not SHOT"), (lambda model: CRCo(model, "aad"), "with the callbacks")],
)
def test_resuming_another_method_is_refused(tmp_path, other, cause):
    checkpoint = checkpoint_of(CRCo(toy_model()), tmp_path)
    with pytest.raises(ValueError, match=cause):
        quiet_trainer(max_epochs=2).fit(other(toy_model()), toy_data(), ckpt_path=checkpoint)


def test_a_checkpoint_is_tested_on_other_images(tmp_path):
    method = CRCo(toy_model())
    checkpoint, other = checkpoint_of(method, tmp_path), toy_data(13, seed=3)
    restored = CRCo(toy_model())
    assert quiet_trainer().test(restored, other, checkpoint, False) == quiet_trainer().test(method, other, None, False)
    assert differing(restored.state_dict(), method.state_dict()) == []


def test_checkpoint_format_2(tmp_path):
    checkpoint = torch.load(checkpoint_of(CRCo(toy_model(), "aad", seed=7), tmp_path), weights_only=True)
    ours = checkpoint["sfda_lightning"]
    assert list(ours) == [
        "format_version",
        "method",
        "classifier",
        "arguments",
        "images",
        "roles",
        "seed",
        "guide",
        "labels",
    ]
    assert (ours["format_version"], ours["method"], ours["seed"]) == (2, "CRCo", 7)
    assert checkpoint["callbacks"]["sfda_lightning/bank"].keys() == {
        "features",
        "probabilities",
        "refreshed_at",
        "steps_between",
    }
    ours["format_version"] = 3
    torch.save(checkpoint, tmp_path / "newer.ckpt")
    with pytest.raises(ValueError, match="Upgrade"):
        CRCo.load_from_checkpoint(tmp_path / "newer.ckpt")


def test_a_reused_trainer_keeps_the_first_checkpoint_and_gives_each_method_its_length(tmp_path):
    trainer = quiet_trainer(limit_train_batches=1, limit_val_batches=0, callbacks=[ModelCheckpoint(tmp_path)])
    source = SourceModel(toy_model())
    trainer.fit(source, toy_data())
    trainer.fit(SHOT(source.model), toy_data())
    assert sorted(torch.load(path)["global_step"] for path in tmp_path.iterdir()) == [15, 20]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (SHOT, {}, {"lr": 0.01, "weight_decay": 0.001, "label_weight": 0.3, "refresh_every": 3}),
        (CRCo, {}, {"lr": 0.03, "decay_power": 0.0, "confidence": 0.95}),
        (CRCo, {"optimizer": "adam"}, {"lr": 0.01, "weight_decay": 0.0, "decay_power": 0.75}),
        (EBPR, {"optimizer": lambda groups: torch.optim.AdamW(groups, 3e-4)}, {"lr": 3e-4, "balance": 0.06}),
    ],
)
def test_a_logger_gets_the_settings_as_they_were_resolved(tmp_path, kind, options, expected):
    logger = CSVLogger(tmp_path)
    quiet_trainer(max_epochs=1, logger=logger).fit(kind(toy_model(), **options), toy_data())
    logged = yaml.safe_load((Path(logger.log_dir) / "hparams.yaml").read_text())
    assert logged.items() >= expected.items()
    assert logged["seed"] == torch.initial_seed() and logged["views"]["flip"] is False


@pytest.mark.filterwarnings("ignore")
def test_sigterm_does_not_exit_as_a_success():
    stop = AfterStep(lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as exit:
        quiet_trainer(max_epochs=1, callbacks=[stop]).fit(SHOT(toy_model()), toy_data())
    assert exit.value.code == 143


def test_any_logger_gets_the_terms_and_thresholds(tmp_path):
    quiet_trainer(max_epochs=1, logger=CSVLogger(tmp_path), log_every_n_steps=1).fit(EBPR(toy_model()), toy_data())
    columns = set(next(tmp_path.rglob("metrics.csv")).read_text().splitlines()[0].split(","))
    names = ["loss", "pseudo_label", "ect", "reliable_share", "global_threshold", "mean_class_threshold"]
    assert {f"{when}/{name}" for when in ("train", "epoch") for name in names} | {"val/accuracy"} <= columns


@pytest.mark.parametrize("scale", [1, 12])
def test_the_relative_optimiser_moves_weights_by_a_share_of_their_size(scale):
    model = SourceModel(toy_model()).model
    weight = next(model.encoder.parameters())
    weight.data *= scale
    start, optimizer = weight.detach().clone(), build_optimizer(model, model.encoder, "relative", None, None, 0.1)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert float((weight.detach() - start).norm() / start.norm()) == pytest.approx(3e-3, rel=1e-2)


def test_a_skipped_first_step_and_clipping_work_in_fp16():
    scaler, method = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-34), SHOT(toy_model("vit"), seed=0)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    quiet_trainer(accelerator="cpu", max_epochs=1, plugins=[plugin], gradient_clip_val=1.0).fit(method, toy_data())
    momenta = [state["momentum_buffer"] for state in method.trainer.optimizers[0].state.values()]
    assert scaler.get_scale() == 64
    assert 0 < torch.nn.utils.get_total_norm(momenta) < 3


def test_a_fit_on_other_images_starts_over():
    trainer, method = quiet_trainer(max_epochs=1), AaD(toy_model())
    trainer.fit(method, toy_data())
    trainer.fit(method, toy_data(17, seed=1))
    assert (method.global_step, len(method.bank.features)) == (2, 17)
    trainer.fit(method, toy_data(17, seed=1))  # nothing is left to do
    assert not method.model.training


def test_a_checkpoint_names_the_images_that_were_fitted_and_not_those_tested(tmp_path):
    trainer, method = quiet_trainer(max_epochs=1), AaD(toy_model())
    trainer.fit(method, toy_data())
    trainer.test(method, toy_data(seed=1), verbose=False)
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    assert torch.load(tmp_path / "run.ckpt")["sfda_lightning"]["images"] == toy_data().fingerprint


def test_a_users_callback_stays_theirs():
    mine, first, second = EMATeacher(0.5), CRCo(toy_model()), CRCo(toy_model())
    quiet_trainer(max_steps=1, callbacks=[mine]).fit(first, toy_data())
    quiet_trainer().test(first, toy_data(), verbose=False)
    quiet_trainer(max_steps=1, callbacks=[mine]).fit(second, toy_data())
    assert second.teacher is mine


def test_one_trainer_trains_a_source_model_and_then_scores_an_adaptation():
    stopper = EarlyStopping("epoch/loss", patience=1, min_delta=100)
    trainer = quiet_trainer(max_epochs=5, callbacks=[LabelFreeScores(), stopper])
    trainer.fit(SourceModel(toy_model()), toy_data())
    trainer.fit(method := SHOT(toy_model()), toy_data())
    assert ["scores/confidence" in epoch for epoch in method.history.epochs] == [True, True]


class Projected(SHOT):
    def __init__(self, model, **options):
        super().__init__(model, train_head=True, **options)
        self.projection = torch.nn.Linear(16, 2)

    def loss(self, step):
        return {"projected": self.projection(step.student["weak"].features).square().mean()}


def test_a_subclass_trains_its_own_layers_and_loads(tmp_path):
    method = Projected(toy_model(), lr=0.02)
    start = method.projection.weight.clone()
    loaded = Projected.load_from_checkpoint(checkpoint_of(method, tmp_path))
    assert loaded.lr == 0.02
    assert loaded.projection.weight.equal(method.projection.weight) and not start.equal(method.projection.weight)


def test_an_argument_given_at_loading_takes_effect(tmp_path):
    loaded = CRCo.load_from_checkpoint(checkpoint_of(CRCo(toy_model()), tmp_path), inter_weight=0)
    assert loaded.relationships.equal(torch.eye(3))


def test_the_history_has_accuracy_only_for_epochs_that_were_validated():
    quiet_trainer(max_epochs=3, check_val_every_n_epoch=2).fit(method := SHOT(toy_model()), toy_data())
    assert ["val/accuracy" in epoch for epoch in method.history.epochs] == [False, True, False]


def test_a_compiled_shell_is_refused_because_it_renames_the_weights():
    with pytest.raises(ValueError, match=r"model\.compile\(\)"):
        SHOT(torch.compile(toy_model()))
    method = SHOT(toy_model())
    method.model.encoder = torch.compile(method.model.encoder)
    with pytest.raises(ValueError, match=r"model\.compile\(\)"):
        quiet_trainer().fit(method, toy_data())


def test_clipping_works_in_bf16():
    method = SHOT(toy_model("vit"), seed=0, weight_decay=0.0)
    quiet_trainer(max_steps=1, precision="bf16-mixed", gradient_clip_val=1e-3).fit(method, toy_data())
    momenta = [state["momentum_buffer"] for state in method.trainer.optimizers[0].state.values()]
    assert torch.nn.utils.get_total_norm(momenta) == pytest.approx(1e-3, rel=1e-2)


def test_workers_start_once_and_end_with_the_fit():
    workers, before = set(), set(multiprocessing.active_children())
    watch = AfterStep(lambda _: workers.update(set(multiprocessing.active_children()) - before))
    trainer = quiet_trainer(max_epochs=3, limit_val_batches=0, callbacks=[watch])
    trainer.fit(SHOT(toy_model()), toy_data(num_workers=1))
    assert len(workers) == 2  # for training, and for the passes
    assert not any(worker.is_alive() for worker in workers)


def test_workers_end_with_a_fit_that_raises():
    workers, before = set(), set(multiprocessing.active_children())

    def fail(_):
        workers.update(set(multiprocessing.active_children()) - before)
        raise MemoryError

    trainer = quiet_trainer(max_epochs=3, callbacks=[AfterStep(fail)])
    with pytest.raises(MemoryError):
        trainer.fit(SHOT(toy_model()), toy_data(num_workers=1))
    assert len(workers) == 3  # for training, validation and the passes
    assert not any(worker.is_alive() for worker in workers)


def test_an_estimated_partial_set_takes_one_pass_with_each_kind_of_statistics():
    method, passed = SHOT(toy_model(), label_weight=0, setting="partial"), []
    method.model.encoder.register_forward_hook(lambda net, _, out: passed.append(0 if net.training else len(out)))
    quiet_trainer(max_epochs=3, limit_val_batches=0).fit(method, toy_data())
    assert sum(passed) == 2 * 25


def test_bf16_is_refused_where_torch_would_give_wrong_gradients():
    with pytest.raises(ValueError, match="1 x 1 map"):
        quiet_trainer(accelerator="cpu", precision="bf16-mixed").fit(SHOT(toy_model()), toy_data())
