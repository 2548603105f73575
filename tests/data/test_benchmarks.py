import os
from pathlib import Path

import pytest
from jsonargparse import ArgumentParser

from sfda_lightning.data import (
    DomainDataModule,
    DomainNetDataModule,
    Office31DataModule,
    OfficeHomeDataModule,
    VisDACDataModule,
)
from tests.data.helpers import Recorder, labels_by_path, plant, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*not be comparable")


@pytest.mark.parametrize(
    ("kind", "domain", "folder", "label"),
    [
        (Office31DataModule, "webcam", "webcam/images", "bike"),
        (Office31DataModule, "Webcam", "webcam", "bike"),
        (Office31DataModule, "dslr", "domain_adaptation_images/dslr/images", "bike"),
        (OfficeHomeDataModule, "Real_World", "OfficeHomeDataset_10072016/Real World", "Backpack"),
        (OfficeHomeDataModule, "Real World", "RealWorld", "Backpack"),
        (OfficeHomeDataModule, "real", "images/Real_World", "backpack"),
        (VisDACDataModule, "real", "validation", "bicycle"),
        (VisDACDataModule, "synthetic", "train", "bicycle"),
    ],
)
def test_archive_trees_and_renamed_copies(tmp_path, kind, domain, folder, label):
    data = kind(plant(tmp_path, path := f"{folder}/{label}/1.jpg"), domain)
    assert labels_by_path(data, kind.benchmark.classes) == {path: 1}
    assert data.classes == kind.benchmark.classes[1:2]


def test_published_class_orders():
    office_home, domainnet = OfficeHomeDataModule.benchmark.classes, DomainNetDataModule.benchmark.classes
    subset = DomainNetDataModule(".", "real", num_classes=126).benchmark.classes
    others = Office31DataModule.benchmark.classes, VisDACDataModule.benchmark.classes
    assert [len(set(names)) for names in (office_home, domainnet, subset, *others)] == [65, 345, 126, 31, 12]
    assert (office_home[0], office_home[24], office_home[63]) == ("Alarm_Clock", "Fork", "TV")
    assert domainnet.index("cello") + 1 == domainnet.index("cell_phone")
    assert set(subset) < set(domainnet)


def test_domains_pool_and_others_are_left_alone(tmp_path, monkeypatch):
    plant(tmp_path, "amazon/mug/1.jpg", "dslr/mug/1.jpg", "webcam/bike/1.jpg")
    opened = []
    for name in ("scandir", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: opened.append(Path(path)) or real(path))
    data = Office31DataModule(tmp_path, ["dslr", "webcam"])
    assert (data.paths, data.classes) == (["dslr/mug/1.jpg", "webcam/bike/1.jpg"], ["bike", "mug"])
    assert tmp_path / "dslr" in opened
    assert tmp_path / "amazon" not in opened


def test_errors_say_what_to_do(tmp_path):
    with pytest.raises(ValueError, match=r"no domain 'webcams'.*'amazon', 'dslr', 'webcam'"):
        Office31DataModule(tmp_path, "webcams")
    with pytest.raises(ValueError, match="each once"):
        Office31DataModule(tmp_path, ["dslr", "DSLR"])
    with pytest.raises(ValueError, match="DomainNet-126 has no domain 'quickdraw'"):
        DomainNetDataModule(tmp_path, "quickdraw", num_classes=126)
    with pytest.raises(FileNotFoundError, match=r"download=True.*domain_adaptation_images\.tar\.gz"):
        Office31DataModule(tmp_path / "no", "webcam").setup("fit")
    with pytest.raises(FileNotFoundError, match=r"real_train\.txt"):
        DomainNetDataModule(plant(tmp_path, "real/cat/1.jpg"), "real").setup("fit")


def test_an_incomplete_copy_is_noticed(tmp_path):
    plant(tmp_path, "dslr/mug/1.jpg", "validation/bus/1.jpg")
    with pytest.warns(UserWarning, match="has 498 images"):
        Office31DataModule(tmp_path, "dslr").setup("fit")
    (tmp_path / "validation/image_list.txt").write_text("bus/1.jpg 2\nbus/2.jpg 2\n")
    with pytest.raises(FileNotFoundError, match=r"1 of 2 images.*bus/2\.jpg"):
        VisDACDataModule(tmp_path, "validation").setup("fit")


@pytest.fixture
def domainnet(tmp_path):
    paths = [f"real/{name}/{number}.jpg" for number, name in enumerate(["cello", "cell_phone", "zigzag", "cat", "cat"])]
    (plant(tmp_path, *paths) / "txt").mkdir()
    (tmp_path / "real_train.txt").write_text("".join(f"{path} 0\n" for path in paths[:3]))
    (tmp_path / "txt/real_test.txt").write_text(f"{paths[3]} 0\n")
    return tmp_path


def test_domainnet_trains_on_one_list_and_scores_on_the_other(domainnet):
    data = DomainNetDataModule(domainnet, "real")
    assert data.classes == ["cat", "cello", "cell_phone", "zigzag"]
    trainer().fit(module := Recorder(data.classes), data)
    assert (sorted(module.trained), module.validated, data.validates_on_training_images) == ([0, 1, 2], [3], False)


def test_a_holdout_never_comes_from_the_test_list(domainnet):
    data = DomainNetDataModule(domainnet, "real", holdout=0.3)
    trainer().fit(module := Recorder(data.classes), data)
    assert sorted(module.trained + module.validated) == [0, 1, 2]


def test_the_subset_takes_its_classes_from_both_lists(domainnet):
    data = DomainNetDataModule(domainnet, "real", num_classes=126)
    assert data.paths == ["real/cello/0.jpg", "real/cell_phone/1.jpg", "real/cat/3.jpg"]
    assert data.validates_on_training_images


def test_a_command_line_can_build_one(domainnet):
    parser = ArgumentParser()
    parser.add_subclass_arguments(DomainDataModule, "data")
    words = ["--data=DomainNetDataModule", f"--data.root={domainnet}", "--data.domain=[real]", "--data.num_classes=126"]
    assert parser.instantiate_classes(parser.parse_args(words)).data.num_images == 3


@pytest.mark.skipif("OFFICE31" not in os.environ, reason="set OFFICE31 to the data set's folder")
@pytest.mark.parametrize(("domain", "size"), [("amazon", 2817), ("dslr", 498), ("webcam", 795)])
def test_the_real_office31(domain, size):
    data = Office31DataModule(os.environ["OFFICE31"], domain)
    assert (data.num_images, data.classes, data.has_unlabelled) == (size, data.benchmark.classes, False)
