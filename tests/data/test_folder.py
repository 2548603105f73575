import pickle
import shutil
import unicodedata

import pytest
import torch

from sfda_lightning.data import ImageFolderDataModule, UnreadableImageError
from tests.data.helpers import Recorder, everything, greys, labels_by_path, model, plant, trainer


def test_the_top_folder_is_the_label_in_the_models_order(tmp_path):
    data = ImageFolderDataModule(plant(tmp_path, "cat/1.jpg", "cat/2020/2.PNG", "dog/3.jpg", "lo osé.jpg"))
    assert data.classes == ["cat", "dog"]
    assert data.has_unlabelled
    expected = {"cat/1.jpg": 2, "cat/2020/2.PNG": 2, "dog/3.jpg": 0, "lo osé.jpg": -1}
    assert labels_by_path(data, ["dog", "bird", "cat"]) == expected
    assert data.files == [tmp_path / path for path in data.paths]


def test_spelling_is_forgiven_but_ambiguity_is_not(tmp_path):
    cafe = unicodedata.normalize("NFD", "Café")
    data = ImageFolderDataModule(plant(tmp_path, "Desk Lamp/1.jpg", f"{cafe}/2.jpg", "Mouse/3.jpg"))
    assert list(labels_by_path(data, ["mouse", "Mouse", "café", "desk_lamp"]).values()) == [3, 2, 1]
    with pytest.raises(ValueError, match="'Mouse' could mean"):
        data.bind(model(["mouse", "MOUSE", "café", "desk_lamp"]))


def test_a_label_that_the_model_lacks(tmp_path):
    data = ImageFolderDataModule(plant(tmp_path, "cat/1.jpg", "2021/2.jpg"))
    with pytest.raises(ValueError, match=r"'2021'.*setting='open'.*labels=False"):
        data.bind(model(["cat", "dog"]), "partial")
    assert labels_by_path(data, ["cat", "dog"], "open") == {"cat/1.jpg": 0, "2021/2.jpg": 2}
    assert set(labels_by_path(ImageFolderDataModule(tmp_path, labels=False), ["cat"]).values()) == {-1}


def test_junk_is_neither_image_nor_class(tmp_path, recwarn):
    junk = [".DS_Store", "cat/Thumbs.db", "cat/._1.jpg", "__MACOSX/cat/1.jpg", ".ipynb_checkpoints/1.jpg", "a/b.txt"]
    plant(tmp_path, "cat/1.jpg", *junk)
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    data = ImageFolderDataModule(tmp_path)
    assert (data.classes, data.paths, len(recwarn)) == (["cat"], ["cat/1.jpg"], 0)


def test_other_files_are_not_skipped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="IMG_7"):
        assert ImageFolderDataModule(plant(tmp_path, "1.jpg", "IMG_7")).paths == ["1.jpg"]


def test_missing_and_empty_folders_and_broken_links(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        ImageFolderDataModule(tmp_path / "no").setup("fit")
    with pytest.raises(FileNotFoundError, match="holds no images"):
        ImageFolderDataModule(tmp_path).setup("fit")
    (plant(tmp_path, "1.jpg") / "2.jpg").symlink_to("gone.jpg")
    with pytest.raises(FileNotFoundError, match=r"1 of 2 images.*2\.jpg"):
        ImageFolderDataModule(tmp_path).setup("fit")


def test_all_unreadable_files_are_named_before_training(tmp_path):
    plant(tmp_path, *(f"{number}.jpg" for number in range(6)))
    for name in ("a.jpg", "b.heic", "c.cr2"):
        (tmp_path / name).write_bytes(b"")
    module = Recorder()
    with pytest.raises(UnreadableImageError, match=r"(?s)3 image.*a\.jpg.*b\.heic.*c\.cr2"):
        trainer().fit(module, ImageFolderDataModule(tmp_path, holdout=0.5))
    assert not module.trained


def test_order_split_and_fingerprint_ignore_labels_and_location(tmp_path):
    def seen(name, folders):
        root = plant(tmp_path / name, *(f"{folder}/{number}.jpg" for number, folder in enumerate(folders)))
        data, module = ImageFolderDataModule(root, holdout=0.25, batch_size=3), Recorder("ab")
        trainer().fit(module, data)
        return module.trained, data.fingerprint

    assert seen("true", "aaaabbbb") == seen("shuffled", "babaabba") == seen("flat", "........")


def test_the_fingerprint_follows_names_and_sizes(tmp_path):
    fingerprints = [ImageFolderDataModule(plant(tmp_path, "1.jpg", "2.jpg")).fingerprint]
    shutil.move(tmp_path / "2.jpg", tmp_path / "3.jpg")
    fingerprints.append(ImageFolderDataModule(tmp_path).fingerprint)
    (tmp_path / "3.jpg").write_bytes(b"other")
    fingerprints.append(ImageFolderDataModule(tmp_path).fingerprint)
    assert len(set(fingerprints)) == 3


def test_held_out_images_score_and_never_train(tmp_path):
    data = ImageFolderDataModule(plant(tmp_path, *(f"a/{number}.jpg" for number in range(10))), holdout=0.2)
    module = Recorder("a")
    trainer().fit(module, data)
    assert sorted(greys(next(iter(data.target_dataloader())))) == sorted(module.trained)
    trainer().test(module, data, verbose=False)
    assert sorted(module.trained + module.validated) == list(range(10))
    assert (data.num_images, module.tested, data.validates_on_training_images) == (8, module.validated, False)


def test_without_labels_nothing_validates_and_everything_is_predicted(tmp_path):
    data, module = ImageFolderDataModule(plant(tmp_path, "1.jpg", "2.jpg", "3.jpg")), Recorder("a")
    trainer().fit(module, data)
    (batch,) = trainer().predict(module, data)
    assert (module.validated, data.validates_on_training_images) == ([], False)
    assert (greys(batch), batch.indices.tolist(), batch.labels.tolist()) == ([0, 1, 2], [0, 1, 2], [-1] * 3)
    assert (batch.images.shape, batch.images.dtype) == ((3, 3, 4, 4), torch.uint8)
    assert batch.images.is_contiguous(memory_format=torch.channels_last)


def test_classes_selects(tmp_path):
    plant(tmp_path, "a/1.jpg", "b/2.jpg", "c/3.jpg", "4.jpg")
    data = ImageFolderDataModule(tmp_path, classes=["C", "a"])
    assert (data.classes, data.paths, data.validates_on_training_images) == (["C", "a"], ["a/1.jpg", "c/3.jpg"], True)
    with pytest.raises(ValueError, match="'d', but no image"):
        ImageFolderDataModule(tmp_path, classes=["a", "d"]).setup("fit")


def test_it_pickles_after_a_fit(tmp_path):
    data = ImageFolderDataModule(plant(tmp_path, "1.jpg", "2.jpg"))
    trainer().fit(Recorder(), data)
    assert greys(everything(pickle.loads(pickle.dumps(data)))) == [0, 1]


@pytest.mark.parametrize("bad", [{"holdout": 1}, {"batch_size": 0}, {"cache_gb": -1}, {"classes": "cat"}])
def test_bad_arguments_are_named(tmp_path, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ImageFolderDataModule(tmp_path, **bad)


@pytest.mark.parametrize(
    "folders",
    [
        "train/cat train/dog valid/cat test/dog",
        "Training/cat VAL/cat",
        "train test",
        "seg_train/cat dev_set/cat",
        "test/cat",
        "train/cat train/dog unlabelled extra",
        "train/cat cat dog",
        "images/cat images/dog .",
        "export/cat export/dog",
    ],
)
def test_splits_and_wrappers_are_not_classes(tmp_path, folders):
    plant(tmp_path, *(f"{folder}/1.jpg" for folder in folders.split()))
    with pytest.raises(ValueError, match=f"'{folders.split()[0].partition('/')[0]}'.*labels=False"):
        ImageFolderDataModule(tmp_path).classes  # noqa: B018
    assert ImageFolderDataModule(tmp_path, labels=False).num_images == len(folders.split())


@pytest.mark.parametrize(
    "folders", ["bus car train", "bus/a car/a train/a train/b", "bus train/2024", "invalid valid", "train", "cat/2024"]
)
def test_classes_that_only_look_like_them(tmp_path, folders):
    plant(tmp_path, *(f"{folder}/1.jpg" for folder in folders.split()))
    assert ImageFolderDataModule(tmp_path).classes == sorted({path.partition("/")[0] for path in folders.split()})


def test_classes_says_that_splits_are_classes(tmp_path):
    assert ImageFolderDataModule(plant(tmp_path, "test/1.jpg", "dev/1.jpg"), classes=["dev", "test"]).num_images == 2
