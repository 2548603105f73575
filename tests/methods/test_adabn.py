import copy
from functools import partial

import pytest
import torch
from lightning import Callback
from torch import nn
from torch.testing import assert_close

from sfda_lightning import AdaBN
from sfda_lightning.testing import processes
from sfda_lightning.testing.toys import differing, quiet_trainer, toy_data, toy_model


def norms(model):
    return {name: it for name, it in model.named_modules() if isinstance(it, nn.BatchNorm1d | nn.BatchNorm2d)}


def statistics(model):
    return {name: torch.stack([it.running_mean, it.running_var]).cpu() for name, it in norms(model).items()}


def mean_statistics(batches):
    """Each layer's input mean and variance, averaged over the batches, with no dropout."""
    model, seen = copy.deepcopy(toy_model()), {}
    for name, layer in norms(model).items():
        layer.train().register_forward_pre_hook(lambda _, given, name=name: seen.setdefault(name, []).append(given[0]))
    for images in batches:
        model(images[..., 1:-1, 1:-1] / 255)
    by_channel = {name: [it.detach().transpose(0, 1).flatten(1) for it in inputs] for name, inputs in seen.items()}
    return {
        name: sum(torch.stack([it.mean(1), it.var(1)]) for it in inputs) / len(inputs)
        for name, inputs in by_channel.items()
    }


class Batches(Callback):
    def __init__(self):
        self.images = []

    def on_train_batch_start(self, trainer, method, batch, batch_idx):
        self.images.append(batch.images.cpu())


def fitted(method, data=None, **options):
    batches = Batches()
    quiet_trainer(callbacks=[batches], **options).fit(method, data or toy_data())
    return method.model, batches.images


@pytest.mark.parametrize("options", [{}, {"optimizer": "relative"}, {"weight_decay": 0.5}], ids=str)
def test_the_statistics_become_the_targets_and_nothing_else_changes(options):
    model, batches = fitted(AdaBN(toy_model(), seed=0, **options), accelerator="cpu")
    assert len(batches) == 3  # one epoch
    assert_close(statistics(model), mean_statistics(batches), atol=1e-4, rtol=1e-3)
    assert differing(dict(model.named_parameters()), dict(toy_model().named_parameters())) == []
    assert {layer.momentum for layer in norms(model).values()} == {0.1}
    assert all(weight.requires_grad for weight in model.parameters())


def save_own_share(folder):
    model, batches = fitted(AdaBN(toy_model(), seed=0), strategy="ddp", devices=2, max_epochs=2)
    torch.save((statistics(model), batches), folder / f"{torch.distributed.get_rank()}.pt")


def test_every_process_has_a_say(tmp_path):
    processes.run_ranks(partial(save_own_share, tmp_path))
    (first, batches), (second, others) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert differing(first, second) == []
    assert_close(first, mean_statistics(batches + others), atol=1e-4, rtol=1e-3)


def test_a_target_that_is_far_from_even_keeps_the_sources_statistics():
    method = AdaBN(toy_model(), prior={"red": 1})
    with pytest.warns(UserWarning, match="far from even.*prior='uniform'"):
        model, _ = fitted(method)
    assert differing(model.state_dict(), toy_model().state_dict()) == []
    assert method.settings["fixed_statistics"]


def test_a_slightly_uneven_target_does_not():
    method = AdaBN(toy_model(), prior={"red": 3, "green": 2, "blue": 2})
    model, _ = fitted(method)
    assert method.census.uneven and not method.settings["fixed_statistics"]
    assert set(differing(statistics(model), statistics(toy_model()))) == set(norms(model))


def test_an_interrupted_fit_leaves_the_model_trainable_and_its_momentum_as_it_was():
    method = AdaBN(toy_model(), prior="uniform")
    method.loss = lambda step: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fitted(method)
    assert {layer.momentum for layer in norms(method.model).values()} == {0.1}
    assert all(weight.requires_grad for weight in method.model.parameters())


def test_a_model_with_no_batchnorm_is_refused():
    with pytest.raises(ValueError, match="BatchNorm's running statistics, and this model has none"):
        AdaBN(toy_model("vit"))
