"""The stress benchmark cuts what it says, and scores what it cuts."""

import re
from collections import Counter
from pathlib import Path

import ledger
import pytest
import stress
from cuts import cut
from domains import Source

from sfda_lightning import predict
from sfda_lightning.callbacks import Guide
from sfda_lightning.reporting import read_predictions
from tests.toy_guide import Reads

FILES = [Path(f"class{name}", f"{number}.jpg") for name in range(31) for number in range(20)]


@pytest.mark.parametrize(
    ("case", "images", "classes"),
    [("whole target", 620, 31), ("third of classes", 200, 10), ("two classes", 40, 2), ("one class", 20, 1)],
)
def test_cuts(case, images, classes):
    files = cut(FILES, case, "a:b", 800)
    assert (len(set(files)), len({file.parent for file in files})) == (images, classes)
    assert files == cut(FILES, case, "a:b", 800) != cut(FILES, case, "a:b", 800, draw=1)


def test_the_tail_and_the_unknown_share():
    sizes = sorted(Counter(file.parent for file in cut(FILES, "long tail", "a:b", 800)).values())
    assert (len(sizes), sizes[0], sizes[-1]) == (31, 1, 20)
    known = [f"class{name}" for name in range(12)]
    files = cut(FILES, "fifth unknown", "a:b", 800, known=known)
    assert (len(files), sum(file.parent.name not in known for file in files)) == (300, 60)


def test_the_table_shows_losses_and_gaps(tmp_path):
    job = ledger.Job("office31", "amazon:webcam", "long tail", 0, 0, "shot", "real", 800, 0, "resnet18.tv_in1k 112 10")
    ledger.add(tmp_path / "stress.csv", job, ledger.Result(50, 50.0, 45.0, "", 1, 0))
    table = stress.main(f"--roots office31 --out {tmp_path} --rows shot aad --table-only".split())
    case, lost = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:])
    assert case == ["amazon → webcam", "long tail", "50", "50.0", "45.0", "–"]
    assert lost[-2:] == ["1 of 1", "0 of 0"]


def test_the_readmes_sentences_quote_the_tables():
    readme, page = ((Path(__file__).parents[1] / name).read_text("utf-8") for name in ("README.md", "docs/stress.md"))
    _, before, *_, after = re.findall(r"[\d.]+", re.search(r"\| amazon → webcam.*", page)[0])
    chosen = re.findall(r"[\d.]+", re.search(r"\| Mean.*", page.partition("## Thirty labels")[2])[0])[2]
    assert f"from {before}% to {after}%" in readme and f"those five shifts reach {chosen} " in readme


@pytest.mark.filterwarnings("ignore")
def test_each_kind_of_row_starts_from_the_source_models_score(tmp_path, write_photos, monkeypatch):
    write_photos(tmp_path / "toy/a", labelled=True)
    photos = write_photos(tmp_path / "toy/b", labelled=True, seed=1)
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: True)  # and the model is too small for it
    monkeypatch.setitem(stress.SOURCES, "toy", Source("test_resnet", 16, 2))
    monkeypatch.setattr(stress, "Guide", lambda _, cache: Guide(Reads(), cache=cache))
    options = (
        f"--roots {tmp_path}/toy --out {tmp_path}/runs --tasks a:b --epochs 1 --rows adapt shot-guided names labels"
    )
    stress.main([*options.split(), "--cases", "whole target"])

    [model] = tmp_path.glob("runs/sources/*.safetensors")
    predict(model, photos, out=tmp_path / "source.csv")
    right = sum(Path(path).parent.name == name for path, name, _ in read_predictions(tmp_path / "source.csv"))
    results = ledger.read(tmp_path / "runs/stress.csv").values()
    assert [(result.images, result.before) for result in results] == [(24, round(100 * right / 24, 2))] * 4

    monkeypatch.setattr("lightning.Trainer.fit", pytest.fail)  # the untrained rows now need no network
    stress.main([*options.split(), "--cases", "whole target"])
    assert list(ledger.read(tmp_path / "runs/stress.csv").values()) == list(results)
