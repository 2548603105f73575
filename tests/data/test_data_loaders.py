"""A user's DataLoader."""

import itertools
import random

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from sfda_lightning.data import DatasetDataModule
from tests.data.helpers import Recorder, everything, greys, model, solid, trainer

ITEMS = [(image, number % 2) for number, image in enumerate(solid(9))]
ALL, ODD = list(range(9)), [1, 3, 5, 7]


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw())


def seen(**options):
    data = DatasetDataModule(DataLoader(ITEMS, **options))
    data.bind(model("ab"))
    assert data.paths == [str(grey) for grey in greys(everything(data))]
    return greys(everything(data))


def test_a_loader_gives_its_settings_and_its_split():
    loader = DataLoader(solid(9), batch_size=2, sampler=SubsetRandomSampler([7, 1, 4, 2, 8]))
    trainer().fit(module := Recorder(), data := DatasetDataModule(loader))
    assert (greys(everything(data)), len(module.trained)) == ([1, 2, 4, 7, 8], 4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shuffle": True, "batch_size": 4, "drop_last": True}, ALL),
        ({"sampler": [7, 1, 5, 3, 1]}, ODD),
        ({"sampler": range(1, 9, 2), "batch_size": None}, ODD),
        ({"sampler": torch.tensor([1, 3, 5, -2])}, ODD),
        ({"sampler": Drawing(lambda: random.sample(ODD, 4))}, ODD),
        ({"sampler": RandomSampler(range(3))}, [0, 1, 2]),
        ({"sampler": RandomSampler(ITEMS, replacement=True)}, ALL),
        ({"sampler": WeightedRandomSampler([number % 2 * number for number in ALL], 9)}, ODD),
        ({"sampler": DistributedSampler(ITEMS, 1, 0)}, ALL),
        ({"batch_sampler": [[1, 7], [5, 3]]}, ODD),
        ({"batch_sampler": BatchSampler(SubsetRandomSampler(ODD), 3, drop_last=True)}, ODD),
    ],
)
def test_the_items_that_a_sampler_visits(options, expected):
    assert seen(**options) == expected


@pytest.mark.parametrize(
    "sampler",
    [
        RandomSampler(ITEMS, num_samples=4),
        WeightedRandomSampler([1] * 9, 4),
        DistributedSampler(ITEMS, 2, 0),
        Drawing(lambda: random.sample(ALL, 4)),
        Drawing(lambda: itertools.cycle(ALL)),
    ],
)
def test_a_sampler_with_no_fixed_set_is_refused_by_name(sampler):
    with pytest.raises(ValueError, match=rf"{type(sampler).__name__}.*Subset"):
        seen(sampler=sampler)


@pytest.mark.parametrize(
    "collate",
    [
        list,
        lambda items: tuple(zip(*items, strict=True)),
        lambda items: (default_collate(items)[0] / 255, default_collate(items)[1]),
        lambda items: dict(zip(("pixel_values", "labels"), default_collate(items), strict=True)),
    ],
)
def test_a_collate_fn_may_gather(collate):
    assert seen(collate_fn=collate, batch_size=4) == ALL


@pytest.mark.parametrize(
    "collate",
    [
        lambda items: default_collate([(255 - image, label) for image, label in items]),
        lambda items: default_collate([(image / 127 - 1, label) for image, label in items]),
        lambda items: default_collate([(image, 1 - label) for image, label in items]),
        lambda items: default_collate([item for item in items if item[0].max() != 6]),
    ],
)
def test_a_collate_fn_that_changes_items_is_refused(collate):
    with pytest.raises(ValueError, match="collate_fn, <lambda>, changes"):
        seen(collate_fn=collate, batch_size=4)
