import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from sfda_lightning.data import DatasetDataModule
from tests.data.helpers import Recorder, everything, labels_by_path, model, plant, solid, trainer

RGB = torch.randint(256, (3, 6, 5), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
HWC = RGB.permute(1, 2, 0).numpy()


def pixels(dataset):
    data = DatasetDataModule(dataset)
    data.bind(model("ab"))
    return everything(data).images


@pytest.mark.parametrize("item", [RGB, RGB / 255, RGB.numpy(), HWC, HWC / 255, (RGB,), (RGB, 0, "extra")])
def test_every_form_of_an_image_gives_the_same_pixels(item):
    expected = np.array(Image.fromarray(HWC).resize((4, 4), Image.Resampling.BILINEAR))
    assert np.array_equal(pixels([item])[0].permute(1, 2, 0), expected)


@pytest.mark.parametrize("grey", [RGB[0], RGB[:1] / 255, HWC[..., :1], Image.fromarray(HWC[..., 0])])
def test_grey_becomes_rgb(grey):
    assert torch.equal(pixels([grey]), pixels([RGB[:1].expand(3, -1, -1)]))


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (RGB / 127 - 1, "remove Normalize"),
        (RGB.float(), r"0\.\.1"),
        (RGB * float("nan"), "nan"),
        (RGB.long(), "int64"),
        (RGB[:2], "shape"),
        ({"photo": RGB}, "keys 'photo'.*image_key"),
        ((RGB, 0.5), "label"),
        ((RGB, -2), "label"),
    ],
)
def test_a_bad_item_is_named(item, cause):
    with pytest.raises((ValueError, TypeError), match=f"Item 1 .*{cause}"):
        pixels([RGB, item])


def test_labels_are_positions_names_or_absent():
    items = [(RGB, label) for label in (0, torch.tensor(1), np.int64(-1), None, "B")]
    assert list(labels_by_path(DatasetDataModule(items), "ab").values()) == [0, 1, -1, -1, 1]
    assert list(labels_by_path(DatasetDataModule(items, ["b", "a"]), "ab").values()) == [1, 0, -1, -1, 1]
    assert labels_by_path(DatasetDataModule([(RGB, 7)]), "ab", "open") == {"0": 2}
    with pytest.raises(ValueError, match=r"no class for the label\(s\) 2"):
        pixels([(RGB, 2)])


def test_a_datasets_own_classes_survive_wrapping(tmp_path):
    dataset = ImageFolder(plant(tmp_path / "one", "a/1.jpg", "b/2.jpg"))
    data = DatasetDataModule(ConcatDataset([Subset(dataset, [1]), dataset]))
    assert (data.classes, list(labels_by_path(data, "ba").values())) == (["a", "b"], [0, 1, 0])
    with pytest.raises(ValueError, match="number their classes differently"):
        DatasetDataModule(dataset + ImageFolder(plant(tmp_path / "two", "b/1.jpg")))


def test_the_fingerprint_and_the_cache_follow_the_pixels_alone():
    images = solid(4)
    data = DatasetDataModule(TensorDataset(images, torch.tensor([0, 1, 0, 1])))
    trainer().fit(module := Recorder("ab"), data)
    before = data.fingerprint
    assert DatasetDataModule(images).fingerprint == before
    images[1] = 50
    data.relist()
    trainer().test(module, data, verbose=False)
    assert module.tested == [0, 50, 2, 3]
    assert data.fingerprint != before


class Noisy(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.rand(3, 4, 4) * random.random() * np.random.rand()


def test_random_transforms_are_drawn_once_and_leave_the_generators_alone():
    torch.manual_seed(1)
    first, state = pixels(Noisy()), torch.get_rng_state()
    assert torch.equal(state, torch.manual_seed(1).get_state())
    torch.manual_seed(2)
    assert torch.equal(pixels(Noisy()), first)
    assert not torch.equal(first[0], first[1])


def test_streams_and_empty_datasets_are_refused():
    with pytest.raises(TypeError, match="__len__"):
        DatasetDataModule(iter([RGB]))
    with pytest.raises(ValueError, match="empty"):
        pixels([])
