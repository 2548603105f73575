import json

import lightning as L
import onnxruntime
import pytest
import timm
import torch
import torchvision
from torch import nn

from sfda_lightning import EBPR, SHOT, CRCo
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.models import Classifier, Preprocessing
from tests.models.networks import IMAGES, NORMALISED, PIXELS, Cosine, Net, names

MERGE = {"x": ["d", "a"], "y": "b"}


def wrapped(kind="linear", ends=None, outputs=4):
    return Classifier.wrap(Net(kind, ends, outputs), names(max(outputs, 2)), **PIXELS)


def merged(probabilities):
    a, b, _, d = probabilities.T
    return torch.stack([a + d, b], 1) / (a + b + d)[:, None]


def test_a_list_selects_and_orders_and_leaves_the_model_as_it_was():
    model = wrapped()
    kept = model.keep(["c", "a"])
    assert (kept.classes, model.classes) == (["c", "a"], names(4))
    assert torch.equal(kept(IMAGES), model(IMAGES)[:, [2, 0]])
    assert torch.equal(kept.head.weight, model.head.weight[[2, 0]])
    assert not set(kept.parameters()) & set(model.parameters())


def test_merged_probabilities_add_up_however_often_a_model_is_cut():
    model = wrapped()
    expected = merged(model(IMAGES).softmax(1))
    torch.testing.assert_close(model.keep(MERGE)(IMAGES).softmax(1), expected)
    twice = model.keep({"b": "b", "c": "c", "d": ["d", "a"]}).keep({"x": "d", "y": "b"})
    torch.testing.assert_close(twice(IMAGES).softmax(1), expected)
    torch.testing.assert_close(twice.head.weight[0], (model.head.weight[0] + model.head.weight[3]) / 2)


def test_renaming_changes_only_the_names():
    model = wrapped()
    renamed = model.keep({name.upper(): name for name in names(4)})
    assert json.loads(renamed.describe()) == json.loads(model.describe()) | {"classes": list("ABCD")}


def test_absent_classes_stay_absent():
    model = wrapped()
    model.absent = ["a", "c"]
    kept = model.keep(MERGE | {"z": "c"})
    assert kept.absent == ["z"]
    torch.testing.assert_close(kept(IMAGES).softmax(1), model(IMAGES).softmax(1)[:, [3, 1, 2]])


@pytest.mark.parametrize("classes", [MERGE | {"z": "c"}, ["d", "a", "b"]])
@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize("ends", [None, "softmax"])
@pytest.mark.parametrize("kind", ["linear", "temperature", "two heads", "convolution, pool", "convolution, relu"])
def test_through_a_file_and_back_out(kind, ends, absent, classes, tmp_path):
    model = wrapped(kind, ends).keep(classes)
    model.absent = model.classes[:absent]
    model.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model", module=Net(kind, ends))
    assert torch.equal(loaded(IMAGES), model(IMAGES))
    network = loaded.unwrap()
    assert type(network) is Net
    outputs = network(NORMALISED)
    torch.testing.assert_close(outputs if ends else outputs.softmax(1), model(IMAGES).softmax(1))


@pytest.mark.parametrize(("method", "kind"), [(SHOT, "convolution, relu"), (CRCo, "two heads"), (EBPR, "linear")])
def test_a_merged_model_for_tall_images_adapts_and_resumes(method, kind, tmp_path, write_photos):
    network, data = Net(kind, "softmax"), ImageFolderDataModule(write_photos(tmp_path / "photos", 12))
    model = Classifier.wrap(network, names(4), **PIXELS | {"image_size": (12, 8)}).keep(MERGE)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = L.Trainer(max_epochs=1, **quiet)
    trainer.fit(method(model), data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    L.Trainer(max_epochs=2, **quiet).fit(resumed := method(model), data, ckpt_path=tmp_path / "last.ckpt")
    adapted, images = resumed.model.eval(), torch.rand(3, 3, 12, 8)
    assert not torch.equal(adapted(images), model(images))
    torch.testing.assert_close(adapted.unwrap()(4 * images - 2), adapted(images).softmax(1))


def with_head(head, ends=None):
    network = Net("linear", ends)
    network.fc = head
    return network.eval()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "make",
    [
        lambda: with_head(nn.Linear(5, 4, bias=False)),
        lambda: with_head(nn.utils.weight_norm(nn.Linear(5, 4))),
        lambda: Net("two heads", "softmax"),
        lambda: Net("convolution, pool"),
    ],
)
def test_tied_members_survive_a_file_and_come_out_as_one_row(make, tmp_path):
    model = Classifier.wrap(make(), names(4), **PIXELS).keep({"x": ["d", "a", "c"], "y": "b"})
    model.head.tie(model.features(IMAGES))
    model.save(tmp_path / "model")
    assert torch.equal(Classifier.load(tmp_path / "model", module=make())(IMAGES), model(IMAGES))
    outputs = (network := model.unwrap()).forward(NORMALISED)  # which runs no hook
    torch.testing.assert_close(outputs if network.ends else outputs.softmax(1), model(IMAGES).softmax(1))


def test_tying_keeps_the_logit_of_the_one_image_that_it_saw():
    model = wrapped("temperature").keep(MERGE)
    before = model(IMAGES[:1])
    model.head.tie(model.features(IMAGES[:1]))
    torch.testing.assert_close(model(IMAGES[:1]), before)


@pytest.mark.parametrize("ends", [None, "softmax"])
@pytest.mark.parametrize("absent", [[], ["b"]])
def test_a_cosine_head(ends, absent, tmp_path):
    network = with_head(Cosine(5, 4), ends)
    model = Classifier.wrap(network, names(4), **PIXELS)
    torch.testing.assert_close(model(IMAGES).softmax(1), network.logits(NORMALISED).softmax(1))
    network.load_state_dict(model.unwrap().state_dict())
    model = model.keep(["d", "b", "a"])
    model.absent = absent
    model.save(tmp_path / "model")
    outputs = Classifier.load(tmp_path / "model", module=network).unwrap()(NORMALISED)
    torch.testing.assert_close(outputs if ends else outputs.softmax(1), model(IMAGES).softmax(1))


def test_a_head_whose_rows_depend_on_each_other_is_not_cut():
    model = Classifier.wrap(with_head(nn.utils.spectral_norm(nn.Linear(5, 4))), names(4), **PIXELS).keep(["d", "b"])
    torch.testing.assert_close(model(IMAGES), model.unwrap()(NORMALISED))


def test_a_cut_networks_weights_fit_a_new_one_with_that_many_classes():
    model = Classifier.wrap(timm.create_model("test_resnet", num_classes=4), names(4), **PIXELS).keep(["d", "b"])
    network = timm.create_model("test_resnet", num_classes=2).eval()
    network.load_state_dict(model.unwrap().state_dict())
    torch.testing.assert_close(network(NORMALISED), model(IMAGES))
    assert model.unwrap().num_classes == 2


@pytest.mark.parametrize("ends", ["flat", "squeezed sigmoid"])
def test_one_logit_swapped_or_with_a_class_absent(ends):
    model = wrapped(ends=ends, outputs=1).keep(["b", "a"])
    for model.absent in ([], ["a"]):
        outputs = model.unwrap()(NORMALISED)
        torch.testing.assert_close(outputs.sigmoid() if ends == "flat" else outputs, model(IMAGES).softmax(1)[:, 1])


def test_a_new_model_is_cut_too(tmp_path):
    model = Classifier.from_timm("test_resnet", names(4), 8, pretrained=False).eval()
    model.keep(MERGE).save(tmp_path / "model")
    torch.testing.assert_close(Classifier.load(tmp_path / "model")(IMAGES).softmax(1), merged(model(IMAGES).softmax(1)))


@pytest.mark.parametrize("kind", ["two heads", "convolution, relu"])
def test_in_onnx_with_one_channel_and_a_softmax(kind, tmp_path):
    model = Classifier.wrap(Net(kind, "softmax", channels=1), names(4), **PIXELS).keep(MERGE)
    model.export_onnx(tmp_path / "model.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": IMAGES.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(IMAGES))


@pytest.fixture(scope="module")
def imagenet():
    return Classifier.wrap(timm.create_model("test_resnet"), image_size=8)


def test_a_stock_model_brings_imagenets_names(imagenet):
    weights = torchvision.models.ResNet18_Weights.IMAGENET1K_V1
    assert sum(ours == theirs for ours, theirs in zip(imagenet.classes, weights.meta["categories"], strict=True)) > 990
    assert [imagenet.classes[at] for at in (134, 504, 517)] == ["crane (134)", "coffee mug", "crane (517)"]
    assert Classifier.wrap(Net("linear", outputs=1000), weights=weights, image_size=8).classes == imagenet.classes
    own = timm.create_model("test_resnet", pretrained_cfg_overlay={"num_classes": 2, "label_names": ["x", "y"]})
    own.fc = nn.Linear(own.num_features, 2)
    assert Classifier.wrap(own, image_size=8).classes == ["x", "y"]


def test_torchvisions_stock_model_needs_no_arguments(imagenet):
    network = torchvision.models.squeezenet1_1()
    model = Classifier.wrap(network)
    assert model.classes == imagenet.classes
    assert model.preprocessing == Preprocessing(
        224, 256, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), keep_aspect=True
    )
    assert not Classifier.wrap(network, **PIXELS | {"image_size": 32}).preprocessing.keep_aspect
    with pytest.raises(ValueError, match="does not record"):
        Classifier.wrap(torchvision.models.squeezenet1_1(num_classes=4), names(4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net("linear", outputs=1000),
        lambda: timm.create_model("test_resnet", num_classes=999),
        lambda: timm.create_model("test_resnet", pretrained_cfg_overlay={"tag": "birds"}),
    ],
)
def test_other_models_do_not(make):
    with pytest.raises(ValueError, match="Pass classes="):
        Classifier.wrap(make(), **PIXELS)


def test_names_as_people_write_them():
    classes = ["computer keyboard, keypad", "crane", "Coffee mug", "crane"]
    model = Classifier.wrap(Net("linear"), classes, **PIXELS)
    kept = model.keep(["coffee_mug", "crane (3)", "computer keyboard"])
    assert kept.classes == ["coffee_mug", "crane (3)", "computer keyboard"]
    assert torch.equal(kept(IMAGES), model(IMAGES)[:, [2, 3, 0]])


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["cup", "cofee mug"], r"no class 'cofee mug'\. The nearest are \['coffee mug'"),
        (["cup", "keyboard"], "nearest are .*'computer keyboard'"),
        (["cup", "crane"], r"ambiguous.*'crane \(134\)', 'crane \(517\)'"),
        ({"a": "cup", "b": ["Cup", "vase"]}, "'cup' is in both 'a' and 'b'"),
        ({"a": "cup", "b": []}, "at least one"),
        (["cup", "cup"], "repeated"),
        (["cup"], "at least two"),
        ("cup", "list of names"),
    ],
)
def test_bad_choices(imagenet, classes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        imagenet.keep(classes)
