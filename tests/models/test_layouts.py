import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sfda_lightning.models import Classifier, layouts


class Pool(nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()
        self.args, self.kwargs = args, kwargs

    def forward(self, maps):
        return F.avg_pool2d(maps, *self.args, **self.kwargs)


def wrapped(pool):
    layers = [nn.Conv2d(3, 4, 3), pool, nn.Conv2d(4, 4, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)]
    return Classifier.wrap(nn.Sequential(*layers), ["a", "b"], image_size=8, mean=0, std=1)


@pytest.mark.parametrize(
    ("pool", "device", "channels_last"),
    [
        (nn.AvgPool2d(3, 1, 1), "cpu", True),
        (nn.AvgPool2d(3, 1, 1), "cuda", False),
        (Pool(3, stride=1, padding=(0, 1)), "cuda", False),
        (Pool(2), "cuda", True),
        (nn.MaxPool2d(3, 1, 1), "cuda", True),
        (nn.Identity(), "mps", False),
    ],
)
def test_a_move_chooses_the_layout_and_changes_nothing_else(pool, device, channels_last, monkeypatch):
    model, images, seen = wrapped(pool), torch.rand(2, 3, 8, 8), []
    logits, description, allows = model(images), model.describe(), layouts.allows_channels_last
    model.encoder.network[2].register_forward_pre_hook(lambda layer, inputs: seen.extend([layer.weight, inputs[0]]))
    with monkeypatch.context() as patch:
        patch.setattr(layouts, "allows_channels_last", lambda _, pads: allows(torch.device(device), pads))
        nn.Sequential(model).to("cpu")
    torch.testing.assert_close(model(images.contiguous(memory_format=torch.channels_last)), logits)
    assert [tensor.is_contiguous() for tensor in seen[-2:]] == [not channels_last] * 2
    assert model.describe() == description
    assert model.cpu().memory_format == torch.channels_last


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_padded_pools_gradients_on_cuda_are_the_cpus():
    images, gradients = torch.rand(2, 3, 8, 8, dtype=torch.float64), []
    model = wrapped(nn.AvgPool2d(3, 1, 1)).double()
    for device in ("cpu", "cuda"):
        logits = model.to(device)(images.to(device))
        gradients.append(torch.autograd.grad(logits.square().sum(), model.encoder.network[0].weight)[0].cpu())
    torch.testing.assert_close(*gradients)
