"""The recipe `folders`, a DataModule of one's own, and the mistakes that are found before anything trains."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from lightning import LightningDataModule
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from sfda_lightning import cli
from sfda_lightning.callbacks import guide as guide_module
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.experiments import Runner
from sfda_lightning.recipes import Recipe
from sfda_lightning.recipes.trees import DomainFolders
from tests.toy_guide import Reads

COLOURS = ("red", "green", "blue")
TINY = """
extends = "folders"
model = { name = "test_resnet", image_size = 16, pretrained = false }
source = { epochs = 1, batch_size = 6 }
adaptation = { epochs = 1, batch_size = 6 }
"""


def tree(root, *domains, classes=COLOURS, seed=0):
    random = np.random.default_rng(seed)
    for domain in domains:
        for channel, name in enumerate(classes):
            (folder := root / domain / name).mkdir(parents=True)
            for number in range(3):
                pixels = random.integers(0, 200, (18, 18, 3), np.uint8)
                pixels[..., channel % 3] += 50
                Image.fromarray(pixels).save(folder / f"{channel}{number}.png")
    return root


@pytest.fixture
def tiny(tmp_path):
    def load(more=""):
        (tmp_path / "tiny.toml").write_text(TINY + more)
        return Recipe.load(tmp_path / "tiny.toml")

    return load


@pytest.fixture
def run(tmp_path):
    """The records of some rows of a recipe."""

    def records(recipe, root, *rows, tasks=("a:b",)):
        recipe = recipe.on(root) if recipe.takes_trees else recipe
        runner = Runner(root, tmp_path / "out", trainer_options={"enable_progress_bar": False, "accelerator": "cpu"})
        results = runner.run_all(recipe.runs(tasks, rows, precision="32-true"))
        assert not results.failures
        return list(results.records.values())

    return records


@pytest.fixture
def sfda(tmp_path):
    def reproduce(*words, methods=("source",)):
        small = "--backbone test_resnet --image-size 16 --no-pretrained --source-epochs 1 --epochs 1 --batch-size 6"
        common = [*small.split(), "--precision", "32-true", "--device", "cpu", "--out", tmp_path / "out"]
        cli.main(["reproduce", "--methods", *methods, *map(str, [*common, *words])])
        table = max((tmp_path / "out/tables").glob("*.csv"), key=lambda path: path.stat().st_mtime_ns)
        return list(csv.DictReader(table.read_text("utf-8").splitlines()))

    return reproduce


def test_a_tree_as_people_keep_it(sfda, tmp_path, steps, capsys):
    root = tree(tmp_path / "my data", "=day: 5%", "d_&|x/images")
    tree(root, ".cache", "__MACOSX")
    (root / "notes").mkdir()
    for stray in ("cover.png", "notes/plot.png", "=day: 5%/loose.png"):
        shutil.copy(root / "=day: 5%/red/00.png", root / stray)
    lines = sfda("--root", root, "folders", methods=["source", "shot"])
    assert [(it["method"], it["'=day: 5%→d_&|x n"], it["d_&|x→=day: 5% n"]) for it in lines] == [
        ("source", "1", "1"),
        ("shot", "1", "1"),
    ]
    notes = capsys.readouterr().err
    assert "'notes'" in notes and "loose.png" in notes
    assert r"=day: 5\%$\rightarrow$d\_\&\textbar{}x" in next((tmp_path / "out/tables").glob("*.tex")).read_text()
    for record in (json.loads(path.read_text()) for path in (tmp_path / "out/records").iterdir()):
        assert (record["images"], record["arguments"]["views"]["flip"]) == (9, False)
        assert record["settings"]["target"]["options"].get("prior") in (None, "estimate")

    steps.clear()
    (tmp_path / "moved").mkdir()
    assert (
        sfda("folders", "--root", shutil.move(root, tmp_path / "moved"), "--pack", methods=["source", "shot"]) == lines
    )
    assert sfda("folders", "--table-only", methods=["source", "shot"]) == lines and not steps


def test_trees_share_a_table_and_no_records(sfda, tmp_path, capsys):
    first, second = tree(tmp_path / "all/one", "a", "b", "c"), tree(tmp_path / "all/two", "a", "b", seed=1)
    (readme := tmp_path / "all/README.md").touch()
    [alone] = sfda("folders", "--root", first, "--tasks", "a:b")
    [both] = sfda("folders", "--root", readme, first, second, "--tasks", "a:b")
    assert (both["one/a→b"], both["two/a→b n"]) == (alone["a→b"], "1")
    assert len(list(tmp_path.glob("out/sources/*.safetensors"))) == len(list(tmp_path.glob("out/tables/*.md"))) == 2
    sfda("folders", "--root", tree(tmp_path / "three", "a", "b"), "--tasks", "a:b", "--flip")
    assert sfda("folders", "--table-only", "--tasks", "a:b") == [both]  # the third was run with other settings
    for place, source, target in [("other", "b", "a"), ("unrelated", "x", "y")]:  # tasks that have no record yet
        with pytest.raises(SystemExit, match="1"):
            sfda("folders", "--root", tree(tmp_path / place / "one", source, target, seed=2), "--tasks", target)
        assert "has records of a tree named 'one' with other images" in capsys.readouterr().err
    with pytest.raises(ValueError, match="the same name"):
        Recipe.load("folders").on(first, tmp_path / "other/one")


@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("day:dusk", ["x/day→dusk", "y/day→dusk"]),
        ("y/DAY->dusk", ["y/day→dusk"]),
        ("12:00:a+b", ["x/12:00→a+b"]),
        ("a+b:12:00", ["x/a+b→12:00"]),
        ("a b:a+b", ["x/a b→a+b"]),
        ("y/day", ["y/dusk→day"]),
        ("ab:day", []),  # it could be either of two
        ("d:d", []),
    ],
)
def test_task_names(name, tasks):
    recipe = Recipe.load("folders").on_domains({"x": ["12:00", "a b", "a+b", "day", "dusk"], "y": ["day", "dusk"]})
    assert len(recipe.tasks) == 5 * 4 + 2
    if tasks:
        assert [cell.task for cell in recipe.runs([name], ["shot"])] == tasks
    else:
        with pytest.raises(ValueError, match="no task"):
            recipe.runs([name])


@pytest.mark.parametrize(
    ("domains", "more", "message"),
    [
        (["a"], "", "two or more domains.*has 'a'"),
        (["a", "b→c"], "", "Rename the folder 'b→c'"),
        (["a", "b/train", "b/test"], "", "splits or domains, not classes"),
        (["a/day", "a/night", "b/day", "b/night"], "", "splits or domains, not classes"),
        (["a", "b"], 'domains = { A = "a", B = "bb" }', "Did you mean 'b'"),
        (["a", "b"], 'data.classes = ["red", "gren"]', "names 'gren'"),
        (["a", "b"], "rows.ebpr.lr = -1", "row 'ebpr'.*lr must be positive"),
        (["a", "b"], "rows.aad.neighbours = 0", "row 'aad'.*neighbours must be positive"),
        (["a", "b"], 'rows.ebpr.prior = ["gren"]', "row 'ebpr'.*'gren'"),
        (["a", "b"], "rows.ebpr.decay_rate = -5", "row 'ebpr'.*decay_rate must be positive"),
        (["a", "b"], "rows.ebpr.batch_size = 1", "row 'ebpr'.*2 or more"),
        (["a", "b"], "rows.ebpr.batch_size = 8.5", "row 'ebpr'.*a whole number"),
        (["a", "b"], 'metrics = ["hos"]', "'hos'.*open set"),
        (["a", "b"], "rows.ebpr.batch_size = 0", "batch_size=0"),
        (["a", "b"], 'rows.aad.guide = "test_resnet"', "row 'aad'.*no pseudo-labels"),
        (["a", "b"], 'rows.names-alone.guide = "test_resnet"', "a guide that reads text"),
    ],
)
def test_mistakes_are_found_before_anything_trains(tiny, run, tmp_path, steps, domains, more, message):
    with pytest.raises(ValueError, match=message):
        recipe = tiny(more)
        run(recipe, tree(tmp_path / "tree", *domains), *recipe.rows, tasks=None)
    assert not steps


def test_domains_whose_classes_differ(tiny, run, tmp_path, steps):
    root = tree(tree(tmp_path / "tree", "a"), "b", classes=["Red", "Green"])
    with pytest.raises(ValueError, match=r"task b→a: The target has the class\(es\) 'blue'"):
        run(tiny(), root, "source", tasks=None)
    assert not steps
    with pytest.warns(UserWarning, match="a→b has no image of the source's 'blue'"):
        assert list(run(tiny(), root, "source")[0]["per_class"]) == ["green", "red"]
    assert run(tiny('data.classes = ["red", "green"]'), root, "source", tasks=["b:a"])[0]["images"] == 6
    [record] = run(tiny('setting = "open"'), root, "source", tasks=["b:a"])
    assert (list(record["per_class"]), record["arguments"]["rejection"]) == (["Green", "Red", "(unknown)"], "per-image")
    assert DomainFolders(root, ["a", "b"]).classes == ["blue", "green", "red"]


class Cameras(ImageFolderDataModule):
    def __init__(self, root, domain, prefix="", **options):
        super().__init__(Path(root, prefix + domain), **options)


class Plain(LightningDataModule):
    def __init__(self, root, domain, prefix=""):
        super().__init__()
        self.folder = Path(root, prefix + domain)

    def train_dataloader(self):
        return DataLoader(ImageFolder(self.folder))


@pytest.mark.parametrize("name", ["Cameras", "Plain"])
def test_a_datamodule_of_ones_own(tiny, run, tmp_path, steps, name):
    root = tree(tmp_path / "tree", "camera-a", "camera-b")
    recipe = tiny(
        f'datamodule = "{__name__}:{name}"\ndata.prefix = "camera-"\ndomains = {{ a = "a", b = "b", c = "c" }}'
    )
    with pytest.raises(ValueError, match=r"task a→c.*camera-c"):
        run(recipe, root, "shot", tasks=["a:b", "a:c"])
    assert not steps
    [record] = run(recipe, root, "shot")
    assert (record["images"], record["steps"], sorted(record["per_class"])) == (9, 1, sorted(COLOURS))
    assert run(recipe, root, "shot") == [record] and steps.count("SHOT") == 1


def test_the_guided_rows(tiny, run, tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(guide_module, "ImageTextGuide", lambda _: made.append(Reads()) or made[-1])
    root = tree(tmp_path / "tree", "a", "b")
    recipe = tiny("""
        rows.unguided = { like = "shot-guided", guide = "none" }
        rows.misled = { like = "names-alone", descriptions = { red = "green", green = "red" } }
        rows.held-out = { like = "names-alone", holdout = 0.4 }
    """)
    assert run(recipe, root, "unguided")[0]["arguments"]["guide"] is None and not made
    names, misled, consensus = run(recipe, root, "names-alone", "misled", "consensus")
    assert (names["steps"], names["per_class"]) == (0, dict.fromkeys(COLOURS, 1.0))
    assert misled["per_class"] == {"red": 0.0, "green": 0.0, "blue": 1.0}
    assert consensus["steps"] == 1 and sum(shape[0] for guide in made for shape in guide.shown) == 9  # embedded once
    assert run(recipe, root, "held-out")[0]["metrics"]["accuracy"] == 1 and made[-1].shown == [(4, 3, 8, 8)]
