import copy

import pytest
import torch
from lightning import Callback
from torch.testing import assert_close

from sfda_lightning import CRCo
from tests.methods import tiny


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu().double()


class Students(Callback):
    def __init__(self):
        self.weights = {}

    def on_train_batch_end(self, trainer, method, *_):
        self.weights[trainer.global_step] = weights(method.model)


@pytest.mark.parametrize(("arguments", "momentum", "accumulation"), [({}, 0.9, 1), ({"teacher_momentum": 0.6}, 0.6, 2)])
def test_the_teacher_is_a_moving_average_over_optimiser_steps(arguments, momentum, accumulation):
    students, method = Students(), tiny.build(CRCo, lr=0.1, **arguments)
    tiny.fit(method, 3, [students], accumulate_grad_batches=accumulation)
    start = expected = weights(tiny.model())
    for step in (1, 2, 3):
        expected = momentum * expected + (1 - momentum) * students.weights[step]
    assert (expected - start).abs().max() > 1e-4
    assert_close(weights(method.teacher.model), expected, atol=1e-6, rtol=0)


def test_the_teacher_runs_its_views_as_one_batch_with_its_own_statistics():
    method, inputs = tiny.build(CRCo, teacher_momentum=1.0), []

    class Inputs(Callback):
        def on_train_start(self, trainer, method):
            method.teacher.model.encoder.register_forward_pre_hook(lambda _, images: inputs.extend(images))

    tiny.fit(method, 2, [Inputs()])
    assert [len(images) for images in inputs] == [3 * tiny.BATCH] * 2
    expected = copy.deepcopy(tiny.model()).train()
    with torch.no_grad():
        for images in inputs:
            expected.bottleneck(expected.encoder(images.cpu()))
    assert_close(method.teacher.model.cpu().state_dict(), expected.state_dict())
