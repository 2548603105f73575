"""What every method must do, whatever the Trainer."""

import copy
import math
import signal
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

from sfda_lightning import SHOT, Classifier, Method, Step, Views
from sfda_lightning.callbacks import Census, NonFiniteError, State
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.internals import batch_norms
from sfda_lightning.testing import processes
from sfda_lightning.testing.operations import WatchStep
from sfda_lightning.testing.toys import (
    ACCELERATOR,
    CLASSES,
    AfterStep,
    FixedViews,
    MakeMethod,
    Trainable,
    UpsideDownViews,
    differing,
    evaluated_batches,
    exact_arithmetic,
    quiet_trainer,
    snapshot,
    toy_data,
    toy_images,
    toy_model,
)

STEPS = 3  # in an epoch of the toy data


class MethodSuite:
    """Set `method` to your class, or to a `functools.partial` of it. Other processes must be able to import it.

    The tests run on a CUDA GPU if there is one. Those with several processes, or that watch operators, take the CPU.
    """

    method: MakeMethod
    start_method: Any = None  # of the processes in `test_ddp_spawn`. "spawn" itself takes ten seconds more.

    @pytest.fixture(autouse=True)
    def _exact_arithmetic(self) -> Iterator[None]:
        with exact_arithmetic():
            yield

    def source(self, kind: Any = "resnet") -> Classifier:
        """The toy model. The ViT gets a BatchNorm if the method refuses it with a ValueError that asks for one."""
        model = toy_model(kind)
        try:
            if kind == "vit":
                type(self).method(model)
        except ValueError as error:
            if "BatchNorm" not in str(error):
                raise
            model = copy.deepcopy(model)
            model.bottleneck = torch.nn.BatchNorm1d(model.head.weight.shape[1]).eval()
        return model

    def make(self, kind: Any = "resnet", **options: Any) -> Method:
        return type(self).method(self.source(kind), **{"seed": 0} | options)

    def fitted(self, method: Method | None = None, data: Any = None, resume: Any = None, **options: Any) -> Method:
        method = method or self.make()
        quiet_trainer(**options).fit(method, data or toy_data(), ckpt_path=resume)
        return method

    # Training

    @pytest.mark.parametrize("kind", ["resnet", "vit"])
    def test_trains_a_copy(self, kind: Any) -> None:
        source, watch = copy.deepcopy(self.source(kind).state_dict()), Trainable()
        method = self.fitted(self.make(kind, prior="uniform"), max_epochs=2, callbacks=[watch])
        changed = differing(source, method.model.state_dict())
        assert changed and (dict(method.model.named_parameters()).keys() - watch.names).isdisjoint(changed)
        assert any(name.startswith("encoder") and name.endswith("weight") for name in changed) == watch.backbone
        assert any(name.endswith("running_mean") for name in changed) == bool(batch_norms(method.model))
        assert differing(source, self.source(kind).state_dict()) == []
        assert not method.model.training
        assert math.isfinite(method.history.epochs[-1]["epoch/loss"])

    @pytest.mark.parametrize("count", [65, 20, 2])
    def test_trains_on_any_number_of_images(self, count: int) -> None:
        assert self.fitted(data=toy_data(count, batch_size=64), max_epochs=2).global_step == 2

    @pytest.mark.parametrize("setting", ["partial", "open"])
    def test_trains_in_other_settings(self, setting: str) -> None:
        options = {"setting": setting, "prior": "uniform", "rejection": "two-means"}
        method = self.fitted(self.make(**options), max_epochs=2, callbacks=[Census(min_count=2)])
        assert method.census.refreshed_at is not None
        assert method.census.known.all() == (setting == "partial")
        assert differing(toy_model().state_dict(), method.model.state_dict())

    def test_an_uneven_target_keeps_the_sources_statistics_if_asked_to(self, tmp_path: Path) -> None:
        images, labels = toy_images(48)
        data = DatasetDataModule(TensorDataset(images[labels < 2]), batch_size=8)
        saver, watch = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), Trainable()
        method = self.fitted(self.make(prior={"red": 3, "green": 1}), data, max_epochs=2, callbacks=[saver, watch])
        changed = differing(toy_model().state_dict(), method.model.state_dict())
        assert changed or not watch.backbone
        assert any("running" in name for name in changed) != ("statistics" in method.states)
        resumed = self.fitted(self.make(prior={"red": 3, "green": 1}), data, tmp_path / "epoch=0.ckpt", max_epochs=2)
        assert differing(snapshot(method), snapshot(resumed)) == []

    def test_labels_do_not_leak(self) -> None:
        images, labels = toy_images(25)
        labelled, *others = (
            snapshot(self.fitted(data=DatasetDataModule(TensorDataset(*columns), CLASSES, batch_size=8), max_epochs=2))
            for columns in [(images, labels), (images, labels.roll(1)), (images,)]
        )
        assert [differing(labelled, other) for other in others] == [[], []]

    def test_one_pass_serves_validation_and_state(self) -> None:
        passed = evaluated_batches(method := self.make())
        self.fitted(method, max_epochs=10, limit_train_batches=1, num_sanity_val_steps=0)
        assert sum(passed) <= 25 * (2 + 10)  # before the first step, one with each kind of BatchNorm statistics

    # Resuming

    @pytest.mark.parametrize(
        ("workers", "options"),
        [(0, {"max_epochs": 2}), (1, {"max_epochs": 2}), (0, {"max_steps": 4, "accumulate_grad_batches": 2})],
    )
    def test_resumes_exactly_from_an_epoch(self, tmp_path: Path, workers: int, options: dict[str, Any]) -> None:
        saver, data = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), toy_data(num_workers=workers)
        whole = self.fitted(data=data, callbacks=[saver], **options)
        resumed = self.fitted(self.make(seed=1), data, tmp_path / "epoch=0.ckpt", **options)
        assert differing(snapshot(whole), snapshot(resumed)) == []
        assert resumed.history.epochs == whole.history.epochs

    @pytest.mark.parametrize("step", [STEPS, STEPS + 1])
    def test_resumes_exactly_from_a_step(self, tmp_path: Path, step: int) -> None:
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=step)
        whole = self.fitted(max_epochs=3, callbacks=[saver])
        resumed = self.fitted(resume=tmp_path / f"step={step}.ckpt", max_epochs=3)
        assert differing(snapshot(whole), snapshot(resumed)) == []

    def test_the_same_trainer_goes_back_to_a_checkpoint(self, tmp_path: Path) -> None:
        method = self.fitted(max_epochs=3, callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
        whole = snapshot(method)
        method.trainer.fit(method, toy_data(), ckpt_path=tmp_path / "epoch=0.ckpt")
        assert differing(snapshot(method), whole) == []

    def test_resumes_after_a_kill(self, tmp_path: Path) -> None:
        job = partial(processes.fit_until_killed, self.make(), tmp_path, step=5)
        assert processes.run_processes(job) == [-signal.SIGKILL]
        resumed = self.fitted(resume=tmp_path / "latest.ckpt", max_epochs=3, accelerator="cpu")
        assert resumed.global_step == 3 * STEPS
        whole = self.fitted(max_epochs=3, accelerator="cpu")
        torch.testing.assert_close(snapshot(resumed), snapshot(whole), atol=1e-3, rtol=1e-3)

    def test_checkpoints_stand_alone(self, tmp_path: Path) -> None:
        method = self.make(lr=0.02, views=Views(flip=True))
        self.fitted(method, max_epochs=1, callbacks=[ModelCheckpoint(tmp_path, "run")])
        assert torch.load(tmp_path / "run.ckpt", weights_only=True)["global_step"] == STEPS
        again: dict[str, Any] = {"guide": method.guide} if method.guided else {}  # it may be code
        loaded = type(method).load_from_checkpoint(tmp_path / "run.ckpt", **again)
        assert (loaded.hparams, loaded.lr, loaded.views) == (method.hparams, 0.02, Views(flip=True))
        assert differing(loaded.state_dict(), method.state_dict()) == []
        with pytest.raises(ValueError, match="different set of images"):
            self.fitted(data=toy_data(seed=1), resume=tmp_path / "run.ckpt", max_epochs=2)

    # Precision

    @pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
    def test_only_the_network_runs_in_half_precision(self, precision: Any, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and ACCELERATOR == "cuda" and not torch.cuda.is_bf16_supported():
            pytest.skip("This GPU cannot even emulate bf16.")
        method = self.make("vit")
        network: set[torch.dtype] = set()
        losses: set[torch.dtype] = set()
        method.model.encoder.get_submodule("network.blocks.0.mlp").register_forward_hook(
            lambda module, inputs, output: network.add(output.dtype)
        )
        loss = method.loss

        def watched(step: Step) -> dict[str, torch.Tensor]:
            terms, outputs = loss(step), [*step.student.values(), *step.teacher.values()]
            products = [each.features @ each.features.T for each in outputs] + [each.logits for each in outputs]
            losses.update(tensor.dtype for tensor in [*terms.values(), *products])
            return terms

        method.loss = watched  # type: ignore[method-assign]
        # A Trainer turns "16-mixed" into bf16 on the CPU. The plugin itself does not.
        scaler = torch.amp.GradScaler(ACCELERATOR, 128) if dtype == torch.float16 else None
        self.fitted(method, max_epochs=2, plugins=[MixedPrecision(precision, ACCELERATOR, scaler)])
        assert (network, losses) == ({dtype}, {torch.float32})
        assert {tensor.dtype for tensor in snapshot(method).values() if tensor.is_floating_point()} == {torch.float32}

    def test_a_non_finite_loss_leaves_the_last_good_checkpoint(self, tmp_path: Path) -> None:
        method = self.make()
        loss = method.loss

        def poisoned(step: Step) -> dict[str, torch.Tensor]:
            logits = step.student[method.student_views[0]].logits
            return loss(step) | {"poison": logits.mean() * (math.nan if method.global_step == 4 else 0)}

        method.loss = poisoned  # type: ignore[method-assign]
        with pytest.raises(NonFiniteError, match=r"'poison' was not finite at step 4"):
            self.fitted(method, max_epochs=3, callbacks=[ModelCheckpoint(tmp_path, "run", every_n_train_steps=1)])
        checkpoint = torch.load(tmp_path / "run.ckpt", weights_only=True)
        assert checkpoint["global_step"] == 4
        assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())

    # Speed

    @pytest.mark.parametrize(
        "options", [{"prior": "uniform"}, {"prior": {"red": 3, "green": 1}, "setting": "open", "optimizer": "relative"}]
    )
    def test_a_step_never_waits_and_never_loops_over_images(self, options: dict[str, Any]) -> None:
        counts = set()
        for batch_size in (4, 8):
            watch, method = WatchStep(), self.make(views=FixedViews(), **options)
            data = toy_data(32, batch_size=batch_size)
            self.fitted(method, data, accelerator="cpu", callbacks=[watch], limit_val_batches=0)
            assert watch.operations.waits == []
            counts.add(watch.operations.count)
        assert len(counts) == 1 and 0 not in counts

    def test_a_compiled_network_runs_and_leaves_checkpoints_unchanged(self, tmp_path: Path) -> None:
        ran = []

        def backend(graph: torch.fx.GraphModule, inputs: Any) -> Any:
            def run(*tensors: torch.Tensor) -> Any:
                ran.append(torch.is_grad_enabled())
                return graph(*tensors)

            return run

        model = copy.deepcopy(self.source("vit"))
        model.compile(backend=backend)
        torch.compiler.reset()
        compiled = self.fitted(
            type(self).method(model, seed=0), toy_data(8), max_epochs=2, callbacks=[ModelCheckpoint(tmp_path, "run")]
        )
        plain = self.fitted(self.make("vit"), toy_data(8), max_epochs=2)
        assert ran.count(True) == 2
        torch.testing.assert_close(snapshot(compiled), snapshot(plain))
        torch.testing.assert_close(torch.load(tmp_path / "run.ckpt", "cpu")["state_dict"], plain.state_dict())

    # Schedules

    @pytest.mark.parametrize(
        ("options", "steps"),
        [
            ({"max_epochs": 2, "limit_val_batches": 0}, 6),
            ({"max_steps": 4}, 4),
            ({"max_steps": 4, "max_epochs": 1}, 3),
            ({"max_epochs": 2, "accumulate_grad_batches": 2}, 4),
            ({"max_epochs": 3, "limit_train_batches": 1, "limit_val_batches": 1}, 3),
            ({"max_epochs": 1, "val_check_interval": 1}, 3),
            ({"fast_dev_run": True}, 1),
            ({"limit_train_batches": 1, "limit_val_batches": 0}, None),
            ({"limit_train_batches": 1, "limit_val_batches": 0, "max_time": {"hours": 1}}, None),
        ],
    )
    def test_the_schedule_spans_the_run(self, options: dict[str, Any], steps: int | None) -> None:
        method = self.fitted(self.make(decay_power=1.0, decay_rate=9.0), **options)
        assert method.global_step == (steps or method.default_epochs)
        for group in method.trainer.optimizers[0].param_groups:
            assert group["lr"] == pytest.approx(group["initial_lr"] / 10 / method.settings.get("lr_divisor", 1))

    def test_the_teacher_moves_once_per_optimiser_step(self) -> None:
        method = self.make(lr=0.1)
        if not method.teacher_views:
            pytest.skip("This method has no teacher.")
        expected, steps = [weight.detach().clone() for weight in method.model.parameters()], {0}

        def check(method: Any) -> None:
            teacher = method.states["teacher"]
            if method.global_step not in steps:
                steps.add(method.global_step)
                for average, weight in zip(expected, method.model.parameters(), strict=True):
                    average.copy_(teacher.momentum * average + (1 - teacher.momentum) * weight.detach().cpu())
            torch.testing.assert_close([it.cpu() for it in teacher.model.parameters()], expected, atol=1e-6, rtol=1e-6)

        self.fitted(method, max_epochs=2, accumulate_grad_batches=2, callbacks=[AfterStep(check)])
        assert steps == {0, 1, 2, 3, 4}

    # The user's own parts

    @pytest.mark.parametrize("subclass", [False, True])
    def test_the_users_callbacks_replace_ours(self, subclass: bool) -> None:
        theirs = [state for state in vars(self.make()).values() if isinstance(state, State)]
        for state in theirs if subclass else []:
            state.__class__ = type("Theirs", (type(state),), {})
        method = self.fitted(max_epochs=1, callbacks=list(theirs))
        assert {c for c in method.trainer.callbacks if isinstance(c, State)} == set(theirs)
        assert differing(snapshot(method), snapshot(self.fitted(max_epochs=1))) == []

    def test_the_users_loader_optimiser_and_views(self) -> None:
        data = DatasetDataModule(DataLoader(TensorDataset(toy_images(25)[0]), batch_size=8))
        optimizer = partial(torch.optim.AdamW, lr=3e-4)
        fixed = self.fitted(self.make(optimizer=optimizer, views=UpsideDownViews()), data, max_epochs=1)
        assert type(fixed.trainer.optimizers[0]) is torch.optim.AdamW
        assert fixed.trainer.optimizers[0].param_groups[-1]["initial_lr"] == 3e-4
        assert differing(snapshot(fixed), snapshot(self.fitted(self.make(optimizer=optimizer), data, max_epochs=1)))

    @pytest.mark.parametrize("first", ["itself", "another"])
    def test_one_trainer_fits_two_methods(self, first: str) -> None:
        trainer, method = quiet_trainer(max_epochs=2), self.make()
        trainer.fit(self.make(seed=1) if first == "itself" else SHOT(toy_model()), toy_data(17, seed=1))
        trainer.fit(method, toy_data())
        assert differing(snapshot(method), snapshot(self.fitted(max_epochs=2))) == []

    # Several processes

    def test_ddp(self, tmp_path: Path) -> None:
        vit = self.source("vit")
        processes.run_ranks(partial(processes.fit_on_two_ranks, type(self).method, toy_model(), vit, tmp_path))
        gradient = processes.first_gradients(self.make("vit", views=FixedViews()), accelerator="cpu")
        alone = processes.evaluation(self.make(), accelerator="cpu")
        for rank in range(2):
            result = torch.load(tmp_path / f"rank{rank}.pt")
            if not batch_norms(vit):  # or else a split batch has other statistics
                largest = float(gradient.abs().max())
                assert largest > 1e-3
                torch.testing.assert_close(result["gradient"], gradient, atol=1e-4 * largest, rtol=1e-3)
            torch.testing.assert_close(result["predicted"], alone["predicted"], atol=1e-4, rtol=1e-4)
            assert result["metrics"] == alone["metrics"]
            assert rank or result["one_device"] == alone["metrics"]
            assert result["usual_share"] == 4
            assert result["resume_differs"] == []

    def test_ddp_spawn(self) -> None:
        agree = AfterStep(processes.assert_ranks_agree)
        strategy = DDPStrategy(start_method=self.start_method or processes.fork_server().get_start_method())
        options = {"strategy": strategy, "devices": 2, "callbacks": [processes.OwnWeights(), agree]}
        spawned = self.fitted(self.make("vit", views=FixedViews()), max_epochs=2, **options)
        assert differing(spawned.model.state_dict(), self.source("vit").state_dict())
        if not batch_norms(spawned.model):
            alone = self.fitted(self.make("vit", views=FixedViews()), max_epochs=2, accelerator="cpu")
            torch.testing.assert_close(spawned.model.state_dict(), alone.model.state_dict(), atol=1e-5, rtol=1e-4)
