"""Fused steps under fp16's loss scaler, and checkpoints from a Trainer of another kind."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from sfda_lightning import SHOT
from sfda_lightning.methods.optimisers import build_optimizer
from sfda_lightning.testing.operations import Operations, WatchStep
from sfda_lightning.testing.toys import FixedViews, quiet_trainer, toy_data, toy_model


def in_fp16(optimizer, resume=None, **options):
    """A fit whose first step overflows, and is skipped."""
    scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-34)
    method = SHOT(toy_model("vit"), seed=0, optimizer=optimizer, views=FixedViews(), prior="uniform")
    plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
    quiet_trainer(accelerator="cpu", plugins=plugins, limit_val_batches=0, **options).fit(
        method, toy_data(), ckpt_path=resume
    )
    assert scaler.get_scale() == 64
    return method.model.head.state_dict() | dict(method.model.encoder.network.blocks[0].mlp.state_dict())


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("optimizer", ["sgd", "relative"])
def test_a_scaled_step_never_waits_and_equals_an_unfused_one(optimizer, tmp_path):
    unfused, watch = {"gradient_clip_val": 1e9}, WatchStep()
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    expected = in_fp16(optimizer, max_steps=3, callbacks=[saver], **unfused)
    torch.testing.assert_close(in_fp16(optimizer, max_steps=3, callbacks=[watch]), expected, atol=1e-4, rtol=0)
    assert watch.operations.count and watch.operations.waits == []
    for step in (1, 2):
        resumed = in_fp16(optimizer, tmp_path / f"step={step}.ckpt", max_steps=3)
        torch.testing.assert_close(resumed, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("choice", ["sgd", "adam"])
def test_state_that_was_saved_in_another_layout_gives_the_same_step(choice):
    def step(network, optimizer):
        network.weight.grad = network.weight.detach().square()
        optimizer.step()

    first = torch.nn.Conv2d(3, 4, 3, bias=False).to(memory_format=torch.channels_last)
    step(first, optimizer := build_optimizer(first, first, choice, None, None, 1))
    second = copy.deepcopy(first).to(memory_format=torch.contiguous_format)
    resumed = build_optimizer(second, second, choice, None, None, 1)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(first, optimizer)
    step(second, resumed)
    torch.testing.assert_close(second.weight, first.weight)


@pytest.mark.parametrize("weight_decay", [None, 0.1])
@pytest.mark.parametrize("backbone_factor", [0.0, 0.1])
def test_the_relative_optimiser_is_adam_with_a_rate_for_each_tensor_in_a_few_operators(weight_decay, backbone_factor):
    model = toy_model("vit").requires_grad_()
    plain_model = copy.deepcopy(model)
    ours = build_optimizer(model, model.encoder, "relative", None, weight_decay, backbone_factor)
    twins = dict(zip(model.parameters(), plain_model.parameters(), strict=True))
    groups = [{"params": [twins[it["params"][0]]], "lr": it["lr"]} for it in ours.param_groups]
    plain = torch.optim.Adam(groups, weight_decay=weight_decay or 0)
    for _ in range(3):
        for weight, twin in list(twins.items())[1:]:  # one gets no gradient
            weight.grad = twin.grad = torch.randn_like(weight)
        plain.step()
        with Operations() as operations:
            ours.step()
    torch.testing.assert_close(model.state_dict(), plain_model.state_dict())
    assert operations.count <= 10 < len(ours.param_groups)
