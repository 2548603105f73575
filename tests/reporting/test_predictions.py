import csv
import math
import os
import random

import pytest
import torch

from sfda_lightning.reporting import read_predictions, write_predictions


def cells(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_a_row_for_every_image(tmp_path):
    logits = torch.tensor([[math.log(3), 0], [0, math.log(9)]])
    write_predictions(path := tmp_path / "new" / "p.csv", ["a.jpg", "b/c.png"], logits, ["cat", "dog"])
    assert path.read_bytes() == b"path,class,confidence\r\na.jpg,cat,0.750000\r\nb/c.png,dog,0.900000\r\n"


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, name) for name in ['a,"b".jpg', "a\nb\rc", "café 猫", "'til dawn", "a-b=c", r"C:\users\u1234", " a"]),
        *((name, f"'{name}") for name in ["=1+1", "+a", "-a", "@a", "  =1", "\ta", "\ra", "＝1", "'=1"]),
        (os.fsdecode(b"caf\xe9"), r"caf\udce9"),
        (r"caf\udce9", r"caf\u005cudce9"),
    ],
)
def test_names_are_text(tmp_path, name, cell):
    write_predictions(path := tmp_path / "p.csv", [name], torch.tensor([[1.0, 0]]), [name, "other"])
    assert cells(path)[1][:2] == [cell, cell]
    assert read_predictions(path)[0][:2] == (name, name)


def test_any_name_reads_back_exactly(tmp_path):
    pieces = [*"'=-@ \t\r\n\",\\aé", "\udce9", "udce9", "u005c"]
    draw = random.Random(0)
    names = ["".join(draw.choices(pieces, k=draw.randint(1, 6))) for _ in range(5000)]
    write_predictions(path := tmp_path / "p.csv", names, torch.zeros(len(names), 2), ["a", "b"])
    assert [row.path for row in read_predictions(path)] == names
    assert not any(row[0].lstrip().startswith(tuple("=-@")) for row in cells(path))


def test_an_open_set_has_unknown_images(tmp_path):
    logits = torch.tensor([[9.0, 0], [0.1, 0], [0, 8], [0, 0.2]])
    write_predictions(path := tmp_path / "p.csv", list("wxyz"), logits, ["cat", "dog"], open_set=True)
    assert [row.name for row in read_predictions(path)] == ["cat", "(unknown)", "dog", "(unknown)"]


@pytest.mark.parametrize(
    ("logits", "message"),
    [(torch.zeros(3, 2), "2 paths"), (torch.zeros(2, 3), "2 classes"), (torch.tensor([[0, 1], [torch.nan, 0]]), "'y'")],
)
def test_bad_logits_leave_the_earlier_file(tmp_path, logits, message):
    (path := tmp_path / "p.csv").write_text("earlier")
    with pytest.raises(ValueError, match=message):
        write_predictions(path, ["x", "y"], logits, ["cat", "dog"])
    assert path.read_text() == "earlier"
    with pytest.raises(ValueError, match="columns"):
        read_predictions(path)
