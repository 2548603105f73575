"""Networks that do not just return the output of one linear layer, or that take other images."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from sfda_lightning.models import Classifier
from tests.models.networks import HEADS, IMAGES, NORMALISED, NOT_LINEAR, PIXELS, Net, names

CASES = [(kind, ends, 4) for kind in HEADS for ends in (None, "softmax")]
CASES += [("linear", ends, 4) for ends in ("log softmax", "sigmoid", "maps")]
CASES += [("linear", ends, 1) for ends in (None, "flat", "sigmoid", "squeezed sigmoid", "log sigmoid")]
CASES += [("two heads", "sigmoid", 1), ("two heads", "softmax", 2), ("convolution, max", "sigmoid", 1)]


def train(model):
    optimiser = torch.optim.SGD(model.train().parameters(), lr=0.05)
    F.cross_entropy(model(IMAGES), torch.tensor([0, 1, 1, 0, 1])).backward()
    optimiser.step()
    return model.eval()


@pytest.mark.parametrize(("kind", "ends", "outputs"), CASES)
def test_in_through_a_file_and_back_out(kind, ends, outputs, tmp_path):
    network = Net(kind, ends, outputs)
    model = Classifier.wrap(network, names(max(outputs, 2)), **PIXELS)
    assert model.architecture.is_linear == (kind not in NOT_LINEAR)

    def assert_same_logits():
        ours, theirs = model(IMAGES), network.logits(NORMALISED)
        if outputs == 1:
            theirs = torch.cat([-theirs, theirs], 1) / 2
        elif kind in NOT_LINEAR and ends == "softmax":
            theirs = theirs.log_softmax(1)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(model(IMAGES[:1]), ours[:1])
        torch.testing.assert_close(F.linear(model.features(IMAGES), model.head.weight, model.head.bias), ours)

    assert_same_logits()
    before, after = model(IMAGES), train(model)(IMAGES)
    assert not torch.allclose(before, after)
    assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(model)))(IMAGES), after)
    model.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model", module=network)
    assert torch.equal(loaded(IMAGES), after)
    network.load_state_dict(loaded.unwrap().state_dict())
    assert_same_logits()
    torch.testing.assert_close(loaded.unwrap()(NORMALISED), network(NORMALISED))


@pytest.mark.parametrize("kind", ["two heads", "convolution, relu"])
def test_freezing_the_head_freezes_the_last_layers(kind):
    network = Net(kind)
    model = copy.deepcopy(Classifier.wrap(network, names(4), **PIXELS))
    model.head.requires_grad_(False)
    old, new = network.state_dict(), train(model).unwrap().state_dict()
    assert {key.partition(".")[0] for key in old if not torch.equal(old[key], new[key])} == {"body"}


def test_a_saturated_softmax_keeps_its_logits():
    network = Net("linear", "softmax")
    network.fc.bias.data[0] = 500
    torch.testing.assert_close(Classifier.wrap(network, names(4), **PIXELS)(IMAGES), network.logits(NORMALISED))


class SoftmaxInEval(nn.Module):
    def forward(self, logits):
        return logits if self.training else logits.softmax(1)


def test_a_softmax_that_is_off_in_training_is_never_undone_there():
    network = Net("linear")
    model = Classifier.wrap(nn.Sequential(network, SoftmaxInEval()), names(4), **PIXELS)
    torch.testing.assert_close(model.train()(IMAGES), network.train()(NORMALISED))
    with pytest.raises(ValueError, match="only in eval mode"):
        Classifier.wrap(nn.Sequential(Net("convolution, max"), SoftmaxInEval()), names(4), **PIXELS)


def test_threads_can_share_a_model():
    model = Classifier.wrap(Net("two heads"), names(4), **PIXELS)
    with ThreadPoolExecutor(5) as pool:
        logits = list(pool.map(model, IMAGES.repeat(40, 1, 1, 1).split(1)))
    torch.testing.assert_close(torch.cat(logits), model(IMAGES).repeat(40, 1))


def test_compiled():
    model = Classifier.wrap(Net("two heads", "softmax"), names(4), **PIXELS)
    expected = model(IMAGES)
    model.compile(backend="eager")
    torch.testing.assert_close(model(IMAGES), expected)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: torchvision.models.squeezenet1_1(num_classes=3), 32),
        (lambda: timm.create_model("dla46_c", num_classes=3), 32),
        (lambda: timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, img_size=(32, 16)), (32, 16)),
        (lambda: timm.create_model("test_resnet", num_classes=3, in_chans=1), (16, 48)),
    ],
)
def test_a_librarys_network_loads_without_a_module(make, size, tmp_path):
    network = make().eval()
    Classifier.wrap(network, names(3), **PIXELS | {"image_size": size}).save(tmp_path / "model")
    model = Classifier.load(tmp_path / "model")
    images = torch.rand(2, 1, *model.preprocessing.crop_shape).expand(-1, 3, -1, -1)
    expected = network((4 * images - 2)[:, : 1 if model.architecture.grey else 3])
    torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-5)


def test_a_network_that_caches_what_it_computed_from_its_weights(tmp_path):
    small = {"img_size": 32, "embed_dim": (16, 32, 32), "num_heads": (1, 1, 1), "depth": (1, 1, 1)}
    network, images = timm.create_model("levit_128s", num_classes=3, **small).eval(), torch.rand(2, 3, 32, 32)
    network(images)
    model = Classifier.wrap(network, names(3), **PIXELS | {"image_size": 32})
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.5)
    logits = model(images)
    assert torch.equal(copy.deepcopy(model)(images), logits)
    model.save(tmp_path / "model")
    assert torch.equal(Classifier.load(tmp_path / "model", module=network)(images), logits)
    torch.testing.assert_close(model.unwrap()(4 * images - 2), logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("pixels", [{"mean": (0.4,), "std": [0.2]}, {"mean": (0.3, 0.4, 0.5), "std": (0.1, 0.2, 0.3)}])
def test_one_channel_is_pillows_grey(pixels):
    network = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 64, bias=False))
    nn.init.eye_(network[2].weight)
    model = Classifier.wrap(network, list(map(str, range(64))), image_size=8, **pixels)
    photo = to_pil_image(IMAGES[0])
    expected = (pil_to_tensor(photo.convert("L")).view(1, 64) / 255 - 0.4) / 0.2
    torch.testing.assert_close(model(pil_to_tensor(photo)[None] / 255), expected, rtol=0, atol=0.51 / 255 / 0.2)


def test_the_size_is_a_height_and_then_a_width():
    model = Classifier.wrap(Net("linear"), names(4), **PIXELS | {"image_size": [14, 7]})
    assert (model.preprocessing.crop_shape, model.preprocessing.resize_shape) == ((14, 7), (16, 8))
    assert Classifier.from_description(model.describe(), Net("linear")).preprocessing == model.preprocessing
    with pytest.raises(ValueError, match=r"\(B, 3, 14, 7\)"):
        model(torch.rand(1, 3, 7, 14))
    assert Classifier.wrap(Net("linear"), names(4), **PIXELS | {"image_size": (8, 8)}).preprocessing.image_size == 8


class Packed(nn.Module):
    """Returns `pack(features, result)`."""

    def __init__(self, network, pack):
        super().__init__()
        self.network, self.pack = network, pack

    def forward(self, images):
        return self.pack(images.mean((2, 3)), self.network(images))


@pytest.mark.parametrize("kind", [("linear",), ("convolution, max", "softmax"), ("linear", "flat", 1)])
@pytest.mark.parametrize(
    ("pack", "key"),
    [
        (lambda features, result: (features, result), 1),
        (lambda features, result: [[features], None, result], 2),
        (lambda features, result: {"features": features, "out": result, "best": features.argmax(1)}, "out"),
    ],
)
def test_the_number_of_classes_shows_which_output_is_the_logits(kind, pack, key, tmp_path):
    inner, classes = Net(*kind), names(2 if 1 in kind else 4)
    plain, network = Classifier.wrap(inner, classes, **PIXELS), Packed(inner, pack)
    Classifier.wrap(network, classes, **PIXELS).save(tmp_path / "model")
    model = Classifier.load(tmp_path / "model", module=network)
    torch.testing.assert_close(model(IMAGES), plain(IMAGES))
    torch.testing.assert_close(model.unwrap()(NORMALISED), network(NORMALISED))
    wanted = {"x": classes[1:], "y": "a"}
    expected = pack(NORMALISED.mean((2, 3)), plain.keep(wanted).unwrap()(NORMALISED))
    torch.testing.assert_close(model.keep(wanted).unwrap()(NORMALISED), expected)
    assert model.architecture.output_key == key


def test_of_two_outputs_that_fit_only_the_usual_one_is_taken():
    network = Packed(Net("linear"), lambda _, logits: (logits, logits / 2))
    torch.testing.assert_close(Classifier.wrap(network, names(4), **PIXELS)(IMAGES), network(NORMALISED)[0])
    network.pack = lambda _, logits: {"out": logits, "aux": logits / 2}
    with pytest.raises(TypeError, match=r"\['out', 'aux'\] could be the logits"):
        Classifier.wrap(network, names(4), **PIXELS)
