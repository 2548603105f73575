"""A DataModule keeps its listing, whatever becomes of the files."""

import hashlib
import os
import pickle
import shutil

import pytest
import torch
from PIL import Image

from sfda_lightning.data import DatasetDataModule, ImageFolderDataModule, UnreadableImageError, base
from tests.data.helpers import Recorder, everything, greys, model, plant, preprocessing, solid, trainer

PATHS = ["a/0.bmp", "a/1.bmp", "b/2.bmp", "b/3.bmp"]
LOSSES = {
    "deleted": lambda root: (root / "a/1.bmp").unlink(),
    "renamed": lambda root: (root / "a/1.bmp").rename(root / "a/9.bmp"),
    "moved": lambda root: (root / "a/1.bmp").rename(root / "b/1.bmp"),
    "overwritten": lambda root: Image.new("RGB", (6, 5), "white").save(root / "a/1.bmp"),
    "emptied": lambda root: (root / "a/1.bmp").write_bytes(b""),
}
CHANGES = LOSSES | {"added": lambda root: plant(root, "a/00.bmp")}


@pytest.fixture
def root(tmp_path):
    return plant(tmp_path / "images", *PATHS)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_later_runs_see_what_the_first_saw(root, change):
    data, module = ImageFolderDataModule(root), Recorder("ab")
    trainer().predict(module, data)
    fingerprint = ImageFolderDataModule(root).fingerprint
    change(root)
    trainer().fit(module, data)
    (batch,) = trainer().predict(module, data)
    assert (greys(batch), batch.labels.tolist(), data.paths) == ([0, 1, 2, 3], [0, 0, 1, 1], PATHS)
    assert data.fingerprint == fingerprint
    data.relist()
    assert (data.paths, data.fingerprint) != (PATHS, fingerprint)


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("why", ["no cache", "another size", "another encoder"])
def test_a_file_that_is_needed_again_is_named(root, lose, why):
    data = ImageFolderDataModule(root, cache_gb=0 if why == "no cache" else 1)
    trainer().predict(Recorder("ab"), data)
    lose(root)
    with pytest.raises(UnreadableImageError, match=r"1\.bmp: has .* since the images were listed"):
        if why == "another encoder":
            list(data.target_dataloader(preprocessing(2)))
        else:
            trainer().predict(Recorder("ab", 2 if why == "another size" else 4), data)


def test_a_new_date_or_mode_is_no_change(root):
    data = ImageFolderDataModule(root, cache_gb=0)
    data.bind(model("ab"))
    os.utime(root / "a/1.bmp", (0, 0))
    (root / "b/2.bmp").chmod(0o400)
    assert greys(everything(data)) == [0, 1, 2, 3]


def test_a_spawned_process_inherits_the_listing(root, monkeypatch):
    data = ImageFolderDataModule(root)
    monkeypatch.setattr(base, "get_spawning_popen", object)
    pickle.dumps(data)
    CHANGES["added"](root)
    assert pickle.loads(pickle.dumps(data)).paths == data.paths == PATHS
    pickle.dumps(ImageFolderDataModule(root / "not yet fetched"))


def test_a_look_before_the_files_exist_is_not_kept(tmp_path):
    data = ImageFolderDataModule(tmp_path)
    with pytest.raises(FileNotFoundError):
        data.num_images  # noqa: B018
    assert (plant(tmp_path, *PATHS), data.paths) == (tmp_path, PATHS)


def test_the_fingerprint_tells_frames_of_one_name_and_size_apart(root, tmp_path):
    data, copy = ImageFolderDataModule(root), ImageFolderDataModule(shutil.copytree(root, tmp_path / "copy"))
    other = ImageFolderDataModule(plant(tmp_path / "other", *reversed(PATHS)))
    assert data.fingerprint == copy.fingerprint != other.fingerprint
    stored = hashlib.sha256(b"0.bmp 154\n1.bmp 154\n2.bmp 154\n3.bmp 154").hexdigest()
    assert data.listing_fingerprint == other.listing_fingerprint == stored


def test_a_version_of_a_file_is_hashed_once(root, monkeypatch):
    hashed, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: hashed.append(file) or digest(file, kind))
    trainer().fit(Recorder("ab"), data := ImageFolderDataModule(root, cache_gb=0))
    LOSSES["overwritten"](root)
    data.relist()
    trainer().fit(Recorder("ab"), data)
    assert len(hashed) == 5


def test_a_dataset_is_listed_once():
    images = list(solid(4))
    data, module = DatasetDataModule(images), Recorder("a")
    trainer().predict(module, data)
    images[1:] = images[:1]
    assert greys(trainer().predict(module, data)[0]) == [0, 1, 2, 3]
    with pytest.raises(UnreadableImageError, match=r"(?s)Item 1 .*has changed.*Item 2 .*has gone"):
        trainer().predict(Recorder("a", side=2), data)


def test_a_transform_with_its_own_generator_is_no_change():
    generator = torch.Generator().manual_seed(0)

    class Flickering(list):
        def __getitem__(self, index):
            return super().__getitem__(index) + 100 * (torch.rand((), generator=generator) < 0.3).byte()

    (batch,) = trainer().predict(Recorder("a"), DatasetDataModule(Flickering(solid(20))))
    assert [grey % 100 for grey in greys(batch)] == list(range(20))
