import copy
import pickle

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F

from sfda_lightning.models import Classifier

CLASSES = ["cat", "dog", "owl"]
SETTINGS = {"image_size": 32, "mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(1))
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


class Own(nn.Module):
    """Its head is not its last attribute, has two names and no bias, and its `.view` rules out channels-last."""

    def __init__(self):
        super().__init__()
        self.out = self.alias = nn.Linear(8, 3, bias=False)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 4, 4))
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight

    def forward(self, images):
        features = self.second(self.first(self.body(images).view(len(images), -1)))
        return self.alias(features), features


def small(*last):
    return nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.Flatten(), *last)


def with_head(network, name):
    network.set_submodule(name, nn.Linear(network.get_submodule(name).in_features, 3))
    return network


def hugging_face_resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=5)
    return with_head(transformers.ResNetForImageClassification(config), "classifier.1")


def changed_activation():
    network = timm.create_model("test_resnet", num_classes=3)
    network.act1 = nn.Tanh()
    return network


NETWORKS = {
    "timm resnet": ("timm", lambda: with_head(timm.create_model("test_resnet"), "fc")),
    "timm max pool": ("timm", lambda: timm.create_model("test_resnet", num_classes=3, global_pool="max")),
    "timm vit": ("timm", lambda: timm.create_model("test_vit", num_classes=3, img_size=32)),
    "timm, changed": ("custom", changed_activation),
    "torchvision": ("torchvision", lambda: with_head(torchvision.models.mnasnet0_5(), "classifier.1")),
    "hugging face resnet": ("transformers", hugging_face_resnet),
    "hugging face vit": (
        "transformers",
        lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(**VIT, intermediate_size=8, num_labels=3, attn_implementation="eager")
        ),
    ),
    "own class": ("custom", Own),
    "weight norm": ("custom", lambda: small(nn.utils.weight_norm(nn.Linear(8, 3)))),
}


def logits_of(network):
    output = network.eval()(4 * IMAGES - 2)
    return output if isinstance(output, torch.Tensor) else output[0]


def adapt(model):
    optimiser = torch.optim.SGD(model.train().encoder.parameters(), lr=0.01)
    F.cross_entropy(model(IMAGES), torch.tensor([0, 1, 2, 0])).backward()
    optimiser.step()
    return model.eval()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("kind", NETWORKS)
def test_in_through_a_file_and_back_out(kind, tmp_path):
    torch.manual_seed(0)
    library, make = NETWORKS[kind]
    network = make()
    before = logits_of(network)
    model = Classifier.wrap(network, CLASSES, **SETTINGS)
    assert model.architecture.library == library
    assert '"format_version": 1' in model.describe()
    torch.testing.assert_close(model(IMAGES), before)
    torch.testing.assert_close(model.features(IMAGES) @ model.head.weight.T + model.head.bias, before)

    after = adapt(model)(IMAGES)
    assert not torch.equal(after, before)
    assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(model)))(IMAGES), after)

    model.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model", module=network if library == "custom" else None)
    assert torch.equal(loaded(IMAGES), after)
    assert torch.equal(logits_of(network), before)

    unwrapped = loaded.unwrap()
    assert type(unwrapped) is type(network)
    network.load_state_dict(unwrapped.state_dict())
    torch.testing.assert_close(logits_of(unwrapped), logits_of(network))
    torch.testing.assert_close(logits_of(network), after, rtol=1e-4, atol=1e-5)


def test_the_original_is_untouched_and_the_copy_is_trainable_fp32():
    network = timm.create_model("test_resnet", num_classes=3).half().requires_grad_(False).train()
    state, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        model = Classifier.wrap(network, CLASSES, **SETTINGS)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(weight.requires_grad and weight.dtype == torch.float32 for weight in adapt(model).parameters())
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0, check_stride=True)
    assert all(layer.training for layer in network.modules())
    assert not any(weight.requires_grad for weight in network.parameters())


@pytest.mark.parametrize("shell", [nn.DataParallel, lambda network: torch.compile(network, backend="eager")])
def test_shells_are_removed(shell):
    network = Own()
    unwrapped = Classifier.wrap(shell(network), CLASSES, **SETTINGS).unwrap()
    torch.testing.assert_close(unwrapped.state_dict(), network.state_dict())


def test_auxiliary_heads_rest_in_training_and_come_back():
    network = with_head(torchvision.models.googlenet(init_weights=False, transform_input=True), "fc")
    model = Classifier.wrap(network, CLASSES, **SETTINGS)
    assert model.architecture.name == "googlenet"
    assert model.train()(IMAGES).shape == (4, 3)
    torch.testing.assert_close(model.unwrap().aux1.state_dict(), network.aux1.state_dict())


def test_an_own_class_needs_a_fitting_module(tmp_path):
    Classifier.wrap(Own(), CLASSES, **SETTINGS).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"Own.*module="):
        Classifier.load(tmp_path / "model")
    with pytest.raises(ValueError, match="no linear layer named 'out'"):
        Classifier.load(tmp_path / "model", module=small(nn.Linear(8, 3)))


def tied_head():
    network = small(nn.Linear(8, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    network[4].weight = network[3].weight
    return network


class Detach(nn.Module):
    def forward(self, features):
        return features.detach()


class Noise(nn.Module):
    def forward(self, features):
        return F.dropout(features)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (small(nn.Linear(8, 6), nn.AvgPool1d(2)), "no nn.Linear or nn.Conv2d with as many"),
        (nn.Conv2d(3, 3, 16, 16), "one row of logits"),
        (small(nn.Linear(8, 1)), "two names"),
        (small(nn.Linear(8, 3), Detach()), "nothing could adapt"),
        (nn.Sequential(nn.Conv2d(1, 2, 16, 16), nn.Flatten(), nn.Linear(18, 3)), r"shape \(2, 1, 32, 32\)"),
        (small(nn.Linear(8, 4)), "4 logits"),
        (small(nn.Linear(18, 3)), "image_size="),
        (small(Noise(), nn.Linear(8, 3)), "random numbers"),
        (small(Detach(), nn.Linear(8, 3)), "nothing could adapt"),
        (tied_head(), "shares weights"),
        (Own().state_dict(), "load its weights"),
    ],
)
def test_what_cannot_be_wrapped_says_why(network, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Classifier.wrap(network, CLASSES, **SETTINGS)


def test_only_a_wrapped_model_unwraps():
    with pytest.raises(ValueError, match="original class"):
        Classifier.from_timm("test_resnet", CLASSES, pretrained=False).unwrap()
