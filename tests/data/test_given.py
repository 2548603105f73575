import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch

from sfda_lightning.data import DatasetDataModule, ImageFolderDataModule, Label, read_labels
from sfda_lightning.data.names import Spellings
from sfda_lightning.spreadsheets import csv_text
from tests.data.helpers import plant, solid

CLASSES = ["big dog", "cat", "tench, Tinca"]
PATHS = ["cat/1.jpg", "big dog/é 2.png", "=3.jpg", "# 4.jpg", "cat/5.jpg"]
ROWS = [
    ("path", "class", "use"),
    ("cat/1.jpg", "big dog", "teach"),
    ("big dog/é 2.png", "tench, Tinca", "teach"),
    ("gone.jpg", None, "teach"),
    ("=3.jpg", "cat", "check"),
    ("# 4.jpg", "cat", "check"),
]
CLEAN = csv_text(ROWS)
EXPECTED = {path: Label(name, use) for path, name, use in ROWS[1:] if name}


@pytest.fixture
def read(tmp_path):
    def labels(given, classes=CLASSES, encoding="utf-8", **options):
        if isinstance(given, str):
            (tmp_path / "to_label.csv").write_bytes(given.encode(encoding))
            given = tmp_path / "to_label.csv"
        data = ImageFolderDataModule(plant(tmp_path / "photos", *PATHS), holdout=0.4)
        return read_labels(given, data, classes, **options)

    return labels


def names(labels):
    return [label.name for label in labels.values()]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN + ",,\r\n,,\r\n",
        "Table 1\n" + "\n".join(";".join(cell or "" for cell in row) for row in ROWS),
        "\n".join("\t".join(f" {cell or ''} " for cell in row) for row in ROWS),
        csv_text((use, "image", name, "label", path) for path, name, use in ROWS),
        csv_text((*row, "a note" if at else None) for at, row in enumerate(ROWS)).replace(",big dog", ",big\xa0dog"),
        CLEAN.upper().replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN).replace(",big dog", ",big_dog"),
        CLEAN.replace(",teach", ",").replace(",cat,", ",1.0,"),
    ],
)
def test_the_file_as_spreadsheets_save_it(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_encodings(read, encoding):
    assert read(CLEAN, encoding=encoding) == EXPECTED


def test_a_file_with_no_filled_row_gives_nothing(read):
    assert read("path,class,use\ngone.jpg,,teach\n") == read("path,class,use") == read({}) == {}


def test_a_mapping_takes_paths_from_anywhere(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("photos")
    for start in ("", "./", "photos/", "link/", f"{tmp_path}/photos/", "photos/cat/../"):
        for kind in (str, Path):
            assert read({kind(f"{start}cat/1.jpg"): "Big_Dog"}) == {"cat/1.jpg": ("big dog", "teach")}
    with pytest.raises(ValueError, match=r"labels\['other/cat/1.jpg'\].*nearest is 'cat/1.jpg'"):
        read({"other/cat/1.jpg": "cat"})


def test_a_mappings_values(read):
    values = [np.int64(0), torch.tensor(2), Label("CAT", "check"), None, float("nan")]
    assert list(read(dict(zip(PATHS, values, strict=True))).values()) == [
        ("big dog", "teach"),
        ("tench, Tinca", "teach"),
        ("cat", "check"),
    ]


def test_any_list_teaches(read):
    expected = {"cat/1.jpg": ("cat", "teach"), "big dog/é 2.png": ("big dog", "teach")}
    assert read("/home/other/cat/1.jpg cat\n/home/other/big dog/é 2.png big dog\n/home/other/=3.jpg -1") == expected
    assert read("id,label\ncat/1,cat\nbig dog/é 2,big dog") == expected
    assert read("cat/1.jpg 0\nbig dog/é 2.png 7") == expected  # the list's own order, which its folders show
    assert names(read("=3.jpg 2")) == ["tench, Tinca"]
    with pytest.raises(ValueError, match="neither"):
        read("cat/1.jpg 0\ncat/5.jpg 2\nbig dog/é 2.png 1")


def test_classes_that_are_numbers(read):
    given = "path,class,use\ncat/1.jpg,{},\ncat/5.jpg,{},".format
    assert names(read(given(1, 0), ["1", "0"])) == ["1", "0"]
    assert names(read(given(7, 1), ["1.0", "007"])) == ["007", "1.0"]
    assert names(read(given(-1, "nan"), ["-1", "nan"])) == ["-1", "nan"]
    with pytest.raises(ValueError, match="no class '0'"):  # 1 is a name, so 0 is no position
        read(given(0, 1), ["1", "2"])
    with pytest.raises(ValueError, match="'1' could be any of '01', '001'"):
        read(given(1, "01"), ["01", "001"])
    with pytest.raises(ValueError, match="'1' could be any of '01', '001'"):
        read(given(1, 1), ["01", "001"])


def test_unknown_is_a_class_of_open_sets_only(read):
    assert names(read({"=3.jpg": "(Unknown)"}, open_set=True)) == ["(unknown)"]
    with pytest.raises(ValueError, match="no class"):
        read({"=3.jpg": "(unknown)"})


def test_one_error_names_each_bad_row_and_the_nearest_match(read):
    with pytest.raises(ValueError, match=r"to_label\.csv has 4 mistake") as error:
        read("path,class,use\n\ncat/11.jpg,cat,\ncat/1.jpg,big dig,\ncat/1.jpg,cat,chek\n=3.jpg,cat,\n=3.jpg,0,")
    assert str(error.value).split("\n  ")[1:] == [
        "row 3: there is no image 'cat/11.jpg'. The nearest is 'cat/1.jpg'.",
        "row 4: there is no class 'big dig'. The nearest is 'big dog'.",
        "row 5: there is no use 'chek'. The nearest is 'check'.",
        "row 7: '=3.jpg' is 'big dog' here, but was given before as 'cat'.",
    ]


@pytest.mark.parametrize("uses", [("teach", "check"), ("check", "teach")])
def test_an_image_that_teaches_does_not_check(read, uses):
    assert read("path,class,use\n=3.jpg,cat,{}\n=3.jpg,Cat,{}".format(*uses)) == {"=3.jpg": ("cat", "teach")}


def test_a_datasets_items_go_by_index_and_its_numbers_by_its_classes(tmp_path):
    data = DatasetDataModule(list(solid(4)), classes=["cat", "big dog"])
    (tmp_path / "to_label.csv").write_text("path,class,use\n3,cat,check\n")
    assert read_labels(tmp_path / "to_label.csv", data, CLASSES) == {"3": ("cat", "check")}
    assert read_labels({2: 0}, data, CLASSES) == {"2": ("cat", "teach")}


def test_the_nearest_of_very_many():
    paths = Spellings(f"site {number % 7}/IMG_{number:06}.jpg" for number in range(20_000))
    for slip in ("sute 3/IMG_012344.jpg", "site 3/IMG_012344.jpeg", "IMG_012344.jpg"):
        assert paths.why_not(slip, "image").endswith("'site 3/IMG_012344.jpg'.")


def test_paths_alone_do_for_a_datamodule(tmp_path):
    (tmp_path / "list.csv").write_text("id,label\n/data/photos/cat/1,cat\n/data/photos/big dog/é 2,big dog", "utf-8")
    labels = read_labels(tmp_path / "list.csv", PATHS, CLASSES, use="check")
    assert labels == {PATHS[0]: ("cat", "check"), PATHS[1]: ("big dog", "check")}
    given = {tmp_path / PATHS[0]: "cat", PATHS[1]: Label("cat", "teach")}
    assert [it.use for it in read_labels(given, PATHS, CLASSES, use="check", root=tmp_path).values()] == [
        "check",
        "teach",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("shot,kind\ncat/1.jpg,cat", "'shot', 'kind'.*Name just one"),
        ("\x89\x01\x02" * 999, "not text"),
        ("é" * 999, ""),
    ],
    ids=["columns", "binary", "long"],
)
def test_a_file_that_is_no_table_gets_short_advice_that_applies(read, text, cause, tmp_path):
    with pytest.raises(ValueError, match=f"to_label.csv .*{cause}") as error:
        read(text)
    message = str(error.value).replace(str(tmp_path), "")
    assert "path_column" not in message
    assert len(message) < 250
