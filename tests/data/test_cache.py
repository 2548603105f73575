import errno
import json
import os
import tempfile
from functools import partial

import pytest
from PIL import Image

from sfda_lightning.data import ImageFolderDataModule, decoding
from sfda_lightning.testing.processes import run_ranks
from tests.data import two_ranks
from tests.data.helpers import Recorder, everything, greys, plant, trainer


@pytest.fixture
def root(tmp_path):
    return plant(tmp_path / "images", *(f"a/{number}.jpg" for number in range(6)))


@pytest.fixture
def decodes(monkeypatch):
    paths, decode = [], decoding._decode
    monkeypatch.setattr(decoding, "_decode", lambda path, *rest: paths.append(path) or decode(path, *rest))
    return paths


def test_an_image_is_decoded_once_for_each_size_and_not_in_setup(root, decodes):
    data = ImageFolderDataModule(root)
    data.bind(Recorder("a").model)
    assert not decodes
    trainer().fit(Recorder("a"), data)
    trainer().test(Recorder("ba"), data, verbose=False)
    assert (len(decodes), everything(data).labels.tolist()) == (6, [1] * 6)
    trainer().test(Recorder("a", side=(3, 2)), data, verbose=False)
    assert (everything(data).images.shape, len(decodes)) == ((6, 3, 3, 2), 12)
    assert greys(everything(data)) == list(range(6))


def test_relisting_sees_a_changed_file_even_at_the_same_size_and_date(root):
    data, module = ImageFolderDataModule(root), Recorder("a")
    trainer().fit(module, data)
    before = (root / "a/2.jpg").stat()
    Image.new("RGB", (6, 5), (99,) * 3).save(root / "a/2.jpg", "BMP")
    os.utime(root / "a/2.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    data.relist()
    trainer().test(module, data, verbose=False)
    assert module.tested == [0, 1, 99, 3, 4, 5]


@pytest.mark.parametrize("room", [0, 4])
def test_images_beyond_the_budget_are_decoded_at_each_use(root, decodes, room):
    data = ImageFolderDataModule(root, cache_gb=room * 50e-9)  # an image takes 48 bytes
    trainer().fit(Recorder("a"), data)
    decodes.clear()
    assert (greys(everything(data)), len(decodes)) == (list(range(6)), 6 - room)


def test_a_full_disk_loses_nothing(root, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    trainer().fit(module := Recorder("a"), ImageFolderDataModule(root))
    assert module.validated == list(range(6))


def test_with_no_fork_and_no_shared_file_as_on_windows_images_are_decoded_once(root, decodes, monkeypatch):
    for name in ("fork", "preadv", "pwrite"):
        monkeypatch.delattr(os, name)
    trainer().fit(module := Recorder("a"), data := ImageFolderDataModule(root, num_workers=1))
    root.rename(root.with_name("gone"))
    trainer().test(module, data, verbose=False)
    assert (len(decodes), sorted(module.trained), module.tested) == (6, list(range(6)), list(range(6)))


def test_a_picture_is_the_whole_image_or_else_the_cached_pixels(root):
    trainer().fit(Recorder("a"), data := ImageFolderDataModule(root))
    (root / "a/2.jpg").unlink()
    pictures = [data.scoring_images.picture(at, side) for at, side in ((1, 100), (1, 2), (2, 100))]
    assert [(it.size, it.getpixel((0, 0))[0]) for it in pictures] == [((6, 5), 1), ((2, 2), 1), ((4, 4), 2)]


def test_the_cache_needs_no_originals_and_has_no_name_on_disk(root, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    trainer().fit(Recorder("a"), data := ImageFolderDataModule(root))
    root.rename(tmp_path / "gone")
    assert greys(everything(data)) == list(range(6))
    assert not list(temporary.glob("sfda*"))


def test_ranks_and_spawned_workers_share_one_cache_and_one_error(root, tmp_path):
    broken = plant(tmp_path / "broken", "1.jpg", "2.jpg", "3.jpg", "4.jpg")
    (broken / "2.jpg").write_bytes(b"")
    run_ranks(partial(two_ranks.run, tmp_path))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["decodes"] == second["decodes"] == 3
    assert first["greys"] == second["greys"] == first["from_worker"] == list(range(6))
    assert "2.jpg" in first["error"]
    assert first["error"] == second["error"]
