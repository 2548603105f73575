import pytest
import torch
from timm.layers import LayerNorm2d, RmsNorm2d
from torch import nn

from sfda_lightning import Classifier, Tent
from sfda_lightning.testing.toys import differing
from tests.functional import naive
from tests.methods import tiny


def around(layer):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 1), layer, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    return Classifier.wrap(network, list("abcd"), image_size=16, resize=18, mean=0.5, std=0.25)


@pytest.mark.parametrize("setting", ["closed", "open"])
def test_the_loss_is_the_mean_entropy_under_the_batchs_statistics(setting):
    (step,) = tiny.record(tiny.build(Tent, setting=setting), 1)
    logits, (known, _) = step.student["test"].logits, naive.census(step.target.logits, setting)
    on_the_batch = tiny.build(Tent).model.train()(tiny.centre_crops()[step.indices])
    torch.testing.assert_close(logits, on_the_batch.double(), atol=1e-3, rtol=1e-3)
    entropies = [naive.entropy(p) for row, p in zip(step.indices, naive.softmax(logits), strict=True) if known[row]]
    step.assert_loss({"entropy": naive.mean(entropies)})


def test_only_scales_and_shifts_train_and_only_for_this_fit():
    source, adapted = tiny.model(), tiny.fit(tiny.build(Tent, lr=0.1), 2).model
    norms = [name for name, layer in source.named_modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]
    changed = differing(dict(source.named_parameters()), dict(adapted.named_parameters()))
    assert set(changed) == {f"{name}.{part}" for name in norms for part in ("weight", "bias")}
    assert all(weight.requires_grad for weight in [*adapted.encoder.parameters(), *adapted.bottleneck.parameters()])


@pytest.mark.parametrize("layer", [nn.GroupNorm(2, 8), LayerNorm2d(8), RmsNorm2d(8)], ids=lambda it: type(it).__name__)
def test_other_kinds_of_normalisation_train(layer):
    source = around(layer)
    changed = differing(source.state_dict(), tiny.fit(Tent(source, prior="uniform", lr=1.0)).model.state_dict())
    assert set(changed) == {f"encoder.network.1.{name}" for name in layer.state_dict()}


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.BatchNorm2d(8, affine=False)], ids=lambda it: type(it).__name__)
def test_a_model_with_no_scales_is_refused(layer):
    with pytest.raises(ValueError, match="normalisation layers, and this model has none"):
        Tent(around(layer))
