import unicodedata

import pytest

from sfda_lightning.data import ImageListDataModule
from tests.data.helpers import labels_by_path, plant

CLASSES = ["big dog", "cat"]
EXPECTED = {"cat/1.jpg": 1, "big dog/é 2.png": 0, "cat/3.jpg": 1}
CLEAN = "cat/1.jpg 0\nbig dog/é 2.png 1\ncat/3.jpg 0\n"


@pytest.fixture
def listed(tmp_path):
    def make(text, paths=EXPECTED, root=".", encoding="utf-8", **options):
        (tmp_path / "list.txt").write_bytes(text.encode(encoding))
        return ImageListDataModule(plant(tmp_path / "root", *paths) / root, tmp_path / "list.txt", **options)

    return make


def prefixed(prefix):
    return "".join(prefix + line for line in CLEAN.splitlines(keepends=True))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n# note\n" + CLEAN.replace("\n", "  \n\n").rstrip(),
        CLEAN.replace("g 0", "g\t0").replace("g 1", "g\t1").replace("/", "\\"),
        CLEAN.replace(" 0", " 7.0").replace(" 1", " 1.2e+01"),
        CLEAN.replace(" 0", " Cat").replace(" 1", " big dog"),
        unicodedata.normalize("NFD", CLEAN),
        prefixed("./"),
        prefixed("/home/someone/my data/"),
        prefixed("C:\\data\\"),
        prefixed("../data/pets/"),
        "/mnt/a/" + CLEAN,
        'path,label\ncat/1.jpg,0\n"big dog/é 2.png","1"\ncat/3.jpg, 0\n',
        "id;class;file name\n1;cat;cat/1.jpg\n2;big_dog;big dog/é 2.png\n3;cat;cat/3.jpg\n",
    ],
)
def test_a_list_as_people_save_it(listed, text):
    assert list(labels_by_path(listed(text), CLASSES).items()) == list(EXPECTED.items())


def test_paths_without_labels_are_unlabelled_unless_folders_are_asked_for(listed):
    text = "cat/1.jpg\nbig dog/é 2.png -1\ncat/3.jpg"
    assert set(labels_by_path(listed(text), CLASSES).values()) == {-1}
    assert labels_by_path(listed(text, labels_from="folders"), CLASSES) == EXPECTED


@pytest.mark.parametrize(
    ("line", "on_disk"),
    [
        ("/data/images/Real_World/cat/1.jpg", "OfficeHomeDataset_10072016/Real World/cat/1.jpg"),
        ("Real/cat/1.jpg", "RealWorld/cat/1.jpg"),
        ("./webcam/images/cat/1.jpg", "webcam/cat/1.jpg"),
        ("webcam/cat/1.jpg", "webcam/images/cat/1.jpg"),
    ],
)
def test_renamed_copies(listed, line, on_disk):
    assert labels_by_path(listed(f"{line} 5", [on_disk]), CLASSES) == {on_disk: 1}


def test_one_domains_list_does_not_fit_anothers_folder(listed):
    with pytest.raises(ValueError, match="'dslr', but the folder holds 'webcam'"):
        listed("dslr/images/cat/1.jpg 0", ["webcam/cat/1.jpg"], root="webcam").setup("fit")


@pytest.mark.parametrize("folder", ["", "all/"])
def test_numbers_without_class_folders_need_names(listed, folder):
    case = f"{folder}1.jpg 0\n{folder}2.jpg 1\n{folder}3.jpg", [f"{folder}{number}.jpg" for number in (1, 2, 3)]
    with pytest.raises(ValueError, match="classes="):
        listed(*case).setup("fit")
    assert list(labels_by_path(listed(*case, classes=["cat", "big dog"]), CLASSES).values()) == [1, 0, -1]
    assert list(labels_by_path(listed(*case, labels_from="column"), CLASSES).values()) == [0, 1, -1]
    with pytest.raises(ValueError, match="label 1, but classes= has 1"):
        listed(*case, classes=["cat"]).setup("fit")


def test_a_column_that_contradicts_the_folders_is_never_overridden(listed):
    shuffled = "cat/1.jpg 0\nbig dog/é 2.png 1\ncat/3.jpg 1\n"
    for classes in (None, CLASSES):
        with pytest.raises(ValueError, match="labels_from="):
            listed(shuffled, classes=classes).setup("fit")
    assert list(labels_by_path(listed(shuffled, labels_from="column"), CLASSES).values()) == [0, 1, 1]
    assert labels_by_path(listed("cat/1.jpg big dog"), CLASSES) == {"cat/1.jpg": 0}


def test_classes_selects_where_labels_have_names(listed):
    assert listed(CLEAN, classes=["cat"]).paths == ["cat/1.jpg", "cat/3.jpg"]


def test_missing_files_are_counted_and_no_namesake_stands_in(listed):
    with pytest.raises(FileNotFoundError, match=r"1 of 4 images.*'bird/1\.jpg'"):
        listed(CLEAN + "bird/1.jpg 2", [*EXPECTED, "1.jpg"]).setup("fit")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "lists no images"),
        (CLEAN + "cat/4 0", "line 4"),
        ("cat/1.jpg 0 1", "line 1"),
        ("cat/1.jpg,0,train", "line 1"),
        ("path,colour,size\ncat/1.jpg,0,2", "one 'label'"),
        (CLEAN + "./cat/1.jpg 0", "more than once"),
    ],
)
def test_bad_lists(listed, text, cause):
    with pytest.raises(ValueError, match=cause):
        listed(text).setup("fit")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_other_encodings(listed, encoding):
    assert labels_by_path(listed(CLEAN, encoding=encoding), CLASSES) == EXPECTED


@pytest.mark.parametrize("start", ["", "./", "../", "{root}/", "/elsewhere/data/", "C:/data/"])
@pytest.mark.parametrize(("named", "given"), [("train", "test"), ("cam1", "cam2"), ("train/images", "val/images")])
@pytest.mark.parametrize("exists", [True, False])
def test_a_list_never_reads_a_namesake(listed, tmp_path, start, named, given, exists):
    paths = [f"{given}/0.png", f"{named}/0.png"][: 1 + exists]
    data = listed(f"{start.format(root=tmp_path / 'root')}{named}/0.png", paths, root=given)
    try:
        files = [file.resolve() for file in data.files]
    except ValueError as error:
        assert named.partition("/")[0] in str(error)
    else:
        assert files == [tmp_path / "root" / named / "0.png"]


@pytest.mark.parametrize("start", ["", "{root}/", "/elsewhere/"])
@pytest.mark.parametrize("beside", ["left/cat/0.png", "left/cat/1.png"])
def test_a_folder_of_any_name_that_is_here_is_not_replaced(listed, tmp_path, start, beside):
    data = listed(f"{start.format(root=tmp_path / 'root')}left/cat/0.png", ["right/cat/0.png", beside], root="right")
    with pytest.raises(ValueError, match=r"left/cat/0\.png, and .* is not that file"):
        data.setup("fit")


def test_a_list_of_two_folders_does_not_fit_one_of_them(listed):
    with pytest.raises(ValueError, match="'dog', but the folder holds 'cat'"):
        listed("cat/1.jpg\ndog/2.jpg", ["cat/1.jpg", "cat/2.jpg"], root="cat").setup("fit")


def test_a_list_fits_its_own_folder_and_a_copy(listed, tmp_path):
    plant(tmp_path / "original", "cat/1.jpg")
    for start in (tmp_path / "original", tmp_path / "root/val", "/elsewhere/validation", "val"):
        assert listed(f"{start}/cat/1.jpg", ["val/cat/1.jpg"], root="val").paths == ["cat/1.jpg"]


def test_a_path_into_the_root_is_taken_as_it_is(listed, tmp_path):
    assert listed(f"{tmp_path}/root/1.jpg", ["1.jpg", "root/1.jpg"]).paths == ["1.jpg"]


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("path,split\ncat/1.jpg,cat", -1),
        ("file name\tfold\ncat/1.jpg\t0", -1),
        ("path id\ncat/1.jpg 0", -1),
        ("file name\ncat/1.jpg", -1),
        ("path split label\ncat/1.jpg train cat", 1),
        ("path label split\ncat/1.jpg cat train", 1),
        (",path,Labels\n0,cat/1.jpg,cat", 1),
    ],
)
def test_only_a_label_column_is_the_label(listed, text, label):
    assert labels_by_path(listed(text), CLASSES) == {"cat/1.jpg": label}


def test_a_column_that_may_be_anything_is_asked_about(listed):
    with pytest.raises(ValueError, match=r"'camera'.*one 'label'"):
        listed("path,camera\ncat/1.jpg,0").setup("fit")
    assert listed("path,camera\ncat/1.jpg,0", labels_from="folders").classes == ["cat"]
    with pytest.raises(ValueError, match="name splits"):
        listed("cat/1.jpg,train\ncat/3.jpg,test").setup("fit")
