"""Items that are dicts, and items that are already normalised."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from sfda_lightning.data import DatasetDataModule
from sfda_lightning.models.preprocessing import Preprocessing
from sfda_lightning.views import Views
from tests.data.helpers import everything, labels_by_path, plant, solid

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MODEL = SimpleNamespace(classes=["a", "b"], preprocessing=Preprocessing(4, 4, MEAN, STD))
RGB = torch.randint(60, 200, (3, 3, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
RGB[2] = 140  # still within 0..1 once it is normalised
NORMALISED = T.Normalize(MEAN, STD)(RGB / 255)


def read(dataset, **options):
    (data := DatasetDataModule(dataset, **options)).bind(MODEL)
    return everything(data)


@pytest.mark.parametrize(
    "item",
    [
        {"image": Image.fromarray(RGB[0].permute(1, 2, 0).numpy()), "label": 1, "pixel_values": RGB[1]},
        {"id": 0, "img": RGB[0], "target": np.array([1])},
        {"image": "a.jpg", "pixel_values": NORMALISED[:1], "labels": torch.tensor(1.0)},
        {"pixel_values": NORMALISED[0].tolist(), "label": "b"},
    ],
)
def test_dict_items(item):
    batch = read([item])
    assert (batch.images.tolist(), batch.labels.tolist()) == (RGB[:1].tolist(), [1])


def test_other_keys_are_named_and_labels_can_be_ignored():
    items = [{"photo": RGB[0], "fine": 1, "label": "a.jpg"}]
    assert read(items, image_key="photo", label_key="fine").labels.tolist() == [1]
    assert read(items, image_key="photo", labels=False).labels.tolist() == [-1]
    with pytest.raises(ValueError, match="keys 'photo', 'fine', 'label'"):
        read(items, image_key="photo", label_key="coarse")


def test_hugging_faces_class_names_are_used():
    class Rows(list):
        features = {"image": None, "label": SimpleNamespace(names=["b", "a"])}  # noqa: RUF012

    assert labels_by_path(DatasetDataModule(Rows([{"image": RGB[0], "label": 0}])), "ab") == {"0": 1}


@pytest.mark.parametrize("classes", [{"a": 1, "b": 0}, {1: "a", 0: "b"}, 2, []])
def test_a_datasets_classes_need_not_be_a_list(classes):
    rows = type("Rows", (list,), {"classes": classes})([(RGB[0], 0), (RGB[1], float("nan"))])
    assert read(rows).labels.tolist() == [1 if isinstance(classes, dict) else 0, -1]


def test_a_collate_fn_may_gather_normalised_dicts():
    items = [{"id": 7, "label": 1, "pixel_values": image} for image in NORMALISED]
    assert torch.equal(read(DataLoader(items, 2, collate_fn=lambda it: default_collate(it))).images, RGB)


def test_the_models_own_normalisation_is_undone_for_any_encoder():
    (data := DatasetDataModule(NORMALISED)).bind(MODEL)
    assert torch.equal(everything(data).images, RGB)
    assert np.array_equal(data.scoring_images.picture(2, 4), RGB[2].permute(1, 2, 0))


def test_floats_that_span_black_to_white_show_their_normalisation():
    images = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert torch.equal(read(T.Normalize(MEAN, STD)(images)).images, read(images).images)


def test_a_transform_declares_its_normalisation(tmp_path):
    def folder(*last):
        steps = [T.ToTensor(), T.Lambda(lambda image: image + 0.3 / 255), *last]
        return Subset(ImageFolder(plant(tmp_path, "a/0.png", "b/1.png"), T.Compose(steps)), [0, 1])

    assert torch.equal(read(folder(T.Normalize(MEAN, STD))).images, solid(2))
    with pytest.raises(ValueError, match=r"remove Normalize\(0.5, 0.5\), dataset.dataset.transform.transforms\[2\]"):
        read(folder(T.Normalize(0.5, 0.5)))


def test_parts_of_which_only_one_normalises_are_refused(tmp_path):
    root = plant(tmp_path, "a/0.png", "b/1.png")
    parts = [ImageFolder(root, T.Compose([T.ToTensor(), *last])) for last in ([], [T.Normalize(MEAN, STD)])]
    with pytest.raises(ValueError, match=r"remove Normalize.*datasets\[1\]"):
        read(ConcatDataset(parts))


@pytest.mark.parametrize("resize", [9, (11, 10)])
def test_what_the_transform_has_cropped_is_not_cropped_again(resize, tmp_path):
    (tmp_path / "a").mkdir()
    Image.effect_noise((20, 14), 60).save(tmp_path / "a" / "0.png")
    steps = T.Compose([T.Resize(9), T.CenterCrop((8, 7)), T.ToTensor(), normalise := T.Normalize(MEAN, STD)])
    data = DatasetDataModule(dataset := ImageFolder(tmp_path, steps))
    data.bind(SimpleNamespace(classes=["a", "b"], preprocessing=Preprocessing((8, 7), resize, MEAN, STD)))
    torch.testing.assert_close(normalise(Views().test(everything(data).images, (8, 7)))[0], dataset[0][0])


@pytest.mark.parametrize(
    ("images", "advice"),
    [(RGB / 127.5 - 1, "remove Normalize"), (NORMALISED + 0.005, "remove Normalize"), (RGB.float(), "divide by 255")],
)
def test_any_other_normalisation_is_refused(images, advice):
    with pytest.raises(ValueError, match=advice):
        read(images)
