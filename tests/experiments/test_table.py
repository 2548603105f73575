import csv
import io
from dataclasses import asdict
from functools import cache

import pytest

from sfda_lightning.experiments import Results, Table
from sfda_lightning.recipes import Recipe

load = cache(Recipe.load)


def results(recipe, figures, tasks=None, rows=("shot",), seeds=(0, 1), **more):
    """`figures` maps a task to its last accuracy for each seed. Each run's best epoch is 5 points above that."""
    found = {}
    for cell, run in recipe.runs(tasks, rows, seeds, "32-true").items():
        last = dict(enumerate(figures.get(cell.task, []))).get(cell.seed)
        found[cell] = last and {
            "settings": asdict(run),
            "files": {"source": "s", "target": "t"},
            "metrics": {recipe.metrics[0]: last / 100},
            "epochs": [{f"val/{recipe.metrics[0]}": (last + gain) / 100} for gain in (5, 0)],
            **more,
        }
    return Results(found)


def cells(table):
    lines = [line for line in table.markdown().splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[:1] + lines[2:]]


def test_mean_and_deviation_beside_the_published_figures():
    recipe = load("office31")
    table = Table(recipe, results(recipe, {"A→D": [80, 84], "D→W": [90, 98]}, ["A:D", "D:W"]))
    assert cells(table) == [
        ["method", "origin", "A→D", "D→W", "average", "oracle"],
        ["shot", "measured", "82.0 ± 2.8 (2)", "94.0 ± 5.7 (2)", "88.0 ± 4.2 (2)", "93.0 ± 4.2 (2)"],
        ["shot", "CRCo Table 2", "94.0", "98.4", "96.2", ""],  # of these two tasks, not the paper's 88.6
    ]
    assert r"shot & measured & 82.0 $\pm$ 2.8 (2) & 94.0 $\pm$ 5.7 (2)" in table.latex()
    measured, published = csv.DictReader(io.StringIO(table.csv()))
    assert [measured[f"A→D{part}"] for part in ("", " sd", " n")] == ["82.0", "2.828", "2"]
    assert (published["D→W"], published["D→W n"], measured["ours"]) == ("98.4", "", "the source model: holdout = 0.1")
    assert "Our choice for the source model: holdout = 0.1." in table.markdown()


def test_missing_stays_missing():
    recipe = load("office31")
    table = Table(recipe, results(recipe, {"A→D": [80, 84], "A→W": [70]}))
    assert cells(table)[1][2:] == ["82.0 ± 2.8 (2)", "70.0 (1)", *["missing"] * 6]
    assert cells(table)[2][-2] == "88.6"
    measured = next(csv.DictReader(io.StringIO(table.csv())))
    assert (measured["average"], measured["average n"]) == ("", "0")


def test_an_average_over_unequal_seeds_has_no_deviation():
    recipe = load("office31-small")
    table = Table(recipe, results(recipe, {"A→D": [80, 84], "A→W": [70]}, ["A:D", "A:W"]))
    assert cells(table)[1][4] == "76.0 (1)"


def test_the_oracle_is_never_below_the_last_step():
    recipe = load("office31-small")
    table = Table(recipe, results(recipe, {"A→W": [70]}, ["A:W"], epochs=[{"val/accuracy": 0.6}, {"step": 9}]))
    assert cells(table) == [["method", "origin", "A→W", "oracle"], ["shot", "measured", "70.0 (1)", "70.0 (1)"]]


def test_a_published_average_needs_all_tasks():
    recipe = load("office-home-partial")
    assert [line.origin for line in Table(recipe, results(recipe, {}, ["Ar:Cl", "Ar:Pr"])).lines] == ["measured"]
    assert cells(Table(recipe, results(recipe, {})))[2][-3:] == ["", "79.3", ""]


def test_visda_by_class():
    recipe = load("visda-c")
    per_class = dict.fromkeys(recipe.classes, 0.8) | {"truck": 0.2}
    header, measured, published = cells(Table(recipe, results(recipe, {"S→R": [75]}, per_class=per_class)))
    assert header[-3:] == ["truck", "average", "oracle"]
    assert measured[-4:] == ["80.0 (1)", "20.0 (1)", "75.0 (1)", "80.0 (1)"]
    assert published[-3:] == ["58.2", "82.9", ""]


def test_open_set_has_four_lines():
    recipe, metrics = load("office31-small-open"), {"os": 0.6, "os_star": 0.5, "unknown": 0.0, "hos": float("nan")}
    lines = cells(Table(recipe, results(recipe, {"A→W": [60]}, ["A:W"], metrics=metrics)))[1:]
    assert [[line[1], *line[3:]] for line in lines] == [
        ["OS", "60.0 (1)", "65.0 (1)"],
        [r"OS\*", "50.0 (1)", ""],
        ["unknown", "0.0 (1)", ""],
        ["HOS", "missing", ""],
    ]


def test_changes_show_in_every_form_and_spare_the_recipe_s_own_table(tmp_path):
    recipe = load("office31").changed(epochs=2)
    paths = Table(recipe, results(recipe, {})).save(tmp_path)
    assert [path.suffix for path in paths] == [".md", ".csv", ".tex"]
    for path in paths:
        assert path.name.startswith("office31-changed-")
        assert "changed: epochs = 2" in path.read_text("utf-8") and "88.6" not in path.read_text("utf-8")


def test_names_stay_text(tmp_path):
    name = r'=SUM(1,"2") & 5% _a_b | <i> \x'
    (tmp_path / "own.toml").write_text(f"extends = 'office31-small'\nrows.'{name}'.like = 'shot'")
    recipe = Recipe.load(tmp_path / "own.toml")
    table = Table(recipe, results(recipe, {}, rows=[name]))
    assert next(csv.DictReader(io.StringIO(table.csv())))["method"] == f"'{name}"
    assert r"\& 5\% \_a\_b \textbar{} \textless{}i\textgreater{} \textbackslash{}x & measured" in table.latex()
    assert r"\& 5% \_a_b \| \<i\> \\x | measured" in table.markdown()
    assert table.latex().isascii()


def test_records_of_different_copies_share_no_table():
    recipe = load("office31-small")
    mixed = results(recipe, {"A→W": [70, 71]}, ["A:W"])
    next(iter(mixed.records.values()))["files"]["target"] = "another"
    with pytest.raises(ValueError, match="different copies of the target 'webcam'"):
        Table(recipe, mixed)


def test_footnotes_concern_the_table_s_own_rows_and_tasks():
    def notes(name, task, *rows):
        return " ".join(Table(load(name), results(load(name), {}, [task], rows)).notes)

    assert not any(word in notes("office31", "A:W", "source", "shot") for word in ("CRCo", "EBPR", "guide"))
    assert "CRCo follows" in notes("office31", "A:W", "crco-aad") and "EBPR" not in notes("office31", "A:W", "crco-aad")
    assert "names-alone, consensus: a guide" in notes("office31", "A:W", "shot", "names-alone", "consensus")
    assert "with amazon" in notes("office31-small", "A:W", "shot")
    assert "with amazon" not in notes("office31-small", "D:W", "shot")
    assert "Table 4" not in notes("office-home", "Ar:Cl", "pgtc")  # its figure is over all tasks, so it is not shown
