import pandas as pd
import pytest

from sfda_lightning.data import ImageListDataModule
from tests.data.helpers import labels_by_path, plant

CLASSES = ["big dog", "y"]
EXPECTED = {"007.jpg": 1, "b.1.PNG": 0, "c, d.jpg": -1}
FRAME = pd.DataFrame({"file_name": list(EXPECTED), "label": ["y", "big dog", None]})


@pytest.fixture
def read(tmp_path):
    def labels(content, name="labels.csv", **options):
        file = plant(tmp_path, *EXPECTED) / name
        file.write_bytes(content.encode()) if isinstance(content, str) else content(file)
        return labels_by_path(ImageListDataModule(tmp_path, file, **options), CLASSES)

    return labels


@pytest.mark.parametrize(
    "text",
    [
        'id,label\n007,y\nb.1,big dog\n"c, d",\n',
        'ImageId,ClassId\n007.jpg,y\nb.1.png,big dog\n"c, d.jpg",NaN\n',
        "path,label\n007.jpg,y\nb.1.PNG,big dog\nc, d.jpg\n".replace("c, d", '"c, d"'),
        "sep=;\r\nList of image labels;\r\n;\r\nFile;Class\r\n007.jpg;y\r\nb.1.PNG;big dog\r\nc, d.jpg;\r\n;\r\n",
        'path,label,note\r007.jpg,y,"two\nlines"\r# a comment\rb.1.PNG,big dog\r"c, d.jpg"\r',
        "path label\n007.jpg y\nb.1.PNG big dog\nc, d.jpg\n",
        FRAME.to_csv(),
        FRAME.set_index("file_name").rename_axis(None).to_csv(),
        FRAME.rename_axis("Unnamed: 0").to_csv(sep="\t", na_rep="nan"),
    ],
)
def test_text_tables(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("metadata.jsonl", lambda file: FRAME.to_json(file, orient="records", lines=True)),
        ("labels.json", lambda file: FRAME.to_json(file, orient="records")),
        ("labels.xlsx", FRAME.to_excel),
        ("labels.xlsx", FRAME.assign(file_name=[7, "b.1", "c, d"]).to_excel),
        ("labels.xlsx", lambda file: FRAME.to_excel(file, startrow=2, startcol=1, index=False)),
        ("labels.xlsx", lambda file: FRAME.to_excel(file, header=False, index=False)),
        ("labels.xlsx", FRAME.assign(file_name=["007", "b.1", "c, d"]).to_excel),
        ("labels.parquet", FRAME.to_parquet),
        ("labels.parquet", FRAME.set_index("file_name").to_parquet),
    ],
)
def test_other_formats(read, name, write):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    assert read(write, name) == EXPECTED


@pytest.mark.parametrize("name", ["labels.csv", "labels.xlsx", "labels.jsonl"])
def test_numbers_that_a_gap_turned_into_floats(read, name):
    frame = FRAME.assign(label=[0, 1, None])
    write = {"csv": frame.to_csv, "xlsx": frame.to_excel}.get(
        name[7:], lambda file: frame.to_json(file, orient="records", lines=True)
    )
    assert read(write, name, classes=["y", "big dog"]) == EXPECTED


def test_one_hot_columns(read):
    roboflow = 'filename, Unlabeled, big dog, y\n007.jpg, 0, 0, 1\nb.1.PNG, 0, 1, 0\n"c, d.jpg", 1, 0, 0\n'
    assert read(roboflow, "_classes.csv") == EXPECTED
    assert read("id,cat,big dog\nb.1,False,True\n007,False,") == {"b.1.PNG": 0, "007.jpg": -1}
    with pytest.raises(ValueError, match="row 2: marks 'big dog', 'y'"):
        read(roboflow.replace("0, 0, 1", "0, 1, 1"), "_classes.csv")


def test_the_user_names_the_columns(read):
    text = 'photo,breed,label\n007,y,a\nb.1,big dog,b\n"c, d",,c\n'
    assert read(text, path_column="photo", label_column="Breed") == EXPECTED
    for options in ({}, {"path_column": "foto"}, {"path_column": "photo", "label_column": "kind"}):
        with pytest.raises(ValueError, match="columns 'photo', 'breed', 'label'"):
            read(text, **options)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,breed\n007,y", "'id', 'breed'.*label_column="),
        ("path,label,class\n007.jpg,y,y", "'path', 'label', 'class'"),
        ("path,image,label\n007.jpg,a,y", "'path', 'image', 'label'"),
        ('path,label,note\n007.jpg,y,"open\nb.1.PNG,y,', "row 2 opens a quotation mark"),
        ("label,path\ny,c, d.jpg", "row 2: has 3 cells"),
        ("path,label\n007.jpg,y\n,y", r"no path in row\(s\) 3"),
    ],
)
def test_what_is_ambiguous_is_refused(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_an_id_that_fits_two_images_is_refused(read, tmp_path):
    plant(tmp_path, "007.png")
    with pytest.raises(FileNotFoundError, match="exactly one image"):
        read("id,label\n007,y")


def test_an_id_that_lost_its_zeros_finds_only_one_image(read, tmp_path):
    assert read("id,label\n7,y") == {"007.jpg": 1}
    plant(tmp_path, "07.jpg")
    with pytest.raises(FileNotFoundError, match="exactly one image"):
        read("id,label\n7,y")
    plant(tmp_path, "7.jpg")
    assert read("id,label\n7,y") == {"7.jpg": 1}


def test_a_table_beside_its_folder_is_told_the_root(read, tmp_path):
    plant(tmp_path, "train_images/x.jpg")
    with pytest.raises(FileNotFoundError, match=r"'x' in 'train_images'.*the root"):
        read("id,label\nx,y")


def test_numbers_that_cannot_be_positions_are_names(tmp_path):
    (file := plant(tmp_path, "a.jpg", "b.jpg") / "labels.csv").write_text(",0,1\n0,a,2\n1,b,1.0")
    columns = {"path_column": 0, "label_column": 1}
    data = ImageListDataModule(tmp_path, file, classes=["1", "2"], **columns)
    assert labels_by_path(data, ["1", "2"]) == {"a.jpg": 1, "b.jpg": 0}
    with pytest.raises(ValueError, match="no folders say which class"):
        labels_by_path(ImageListDataModule(tmp_path, file, **columns), ["1", "2"])


def test_an_archive_is_told_to_be_unpacked(read):
    with pytest.raises(ValueError, match="Unpack it"):
        read(FRAME.to_csv, "labels.csv.zip")


def test_bad_workbooks(read):
    def two_sheets(file):
        with pd.ExcelWriter(file) as book:
            FRAME.to_excel(book, sheet_name="train")
            FRAME.to_excel(book, sheet_name="test")

    with pytest.raises(ValueError, match="sheets 'train', 'test'"):
        read(two_sheets, "labels.xlsx")
    with pytest.raises(ValueError, match=r"labels\.xlsx cannot be read"):
        read("path,label", "labels.xlsx")
