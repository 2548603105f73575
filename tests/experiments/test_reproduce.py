import csv
import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from sfda_lightning import cli
from sfda_lightning.testing.processes import run_processes
from tests.wandb_files import OfflineRun, _records

SCRIPT = Path(__file__).parents[2] / "examples" / "reproduce.py"
pytestmark = pytest.mark.filterwarnings("ignore:Office-.* images, but")


def main(arguments):
    cli.main(["reproduce", *arguments])


@pytest.fixture
def command(recipe_file, root, tmp_path):
    def arguments(*more, out="out"):
        common = [recipe_file, "--root", root, "--out", tmp_path / out, "--tasks", "A:W", "--precision", "32-true"]
        return [*map(str, common), "--device", "cpu", *more]

    return arguments


def records_in(out):
    return {path.name: json.loads(path.read_text()) | {"seconds": 0} for path in out.glob("records/*")}


def test_kill_9_loses_at_most_an_epoch(command, recipe, tmp_path, steps):
    out, more = tmp_path / "out", ["--methods", "source", "shot", "--epochs", "8"]
    [run] = recipe.changed(epochs=8).runs(["A:W"], ["shot"], precision="32-true").values()
    with subprocess.Popen([sys.executable, SCRIPT, *command(*more)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(out.glob(f"unfinished/{run.key}/*.ckpt")):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -9 and len(records_in(out)) == 1
    main(command(*more))
    assert set(steps) == {"SHOT"} and len(steps) < 8 * 3
    main(command(*more, out="whole"))
    assert records_in(out) == records_in(tmp_path / "whole")
    assert {path.suffix for path in (out / "unfinished").iterdir()} <= {".lock"}


def test_a_method_of_ones_own_is_a_row_and_runs_again_once_edited(command, recipe_file, tmp_path, monkeypatch):
    def reproduce():
        assert run_processes(partial(main, command("--methods", "shot", "mine"))) == [0]
        return records_in(tmp_path / "out")

    code = (SCRIPT.parent / "own_method.py").read_text().replace("(model, **", "(model, decay_rate=5, **")
    (tmp_path / "mine.py").write_text(code)
    recipe_file.write_text(recipe_file.read_text() + 'rows.mine = { method = "mine:SelfTraining", confidence = 0.5 }')
    monkeypatch.syspath_prepend(tmp_path)
    first = reproduce()
    (tmp_path / "mine.py").write_text(code.replace('"pseudo_label":', '"renamed":'))
    [added] = [record for name, record in reproduce().items() if name not in first]
    assert (added["settings"]["target"]["method"], added["arguments"]["confidence"]) == ("mine:SelfTraining", 0.5)
    assert added["arguments"]["decay_rate"] == 5 and "epoch/renamed" in added["epochs"][-1]
    assert "| mine " in next((tmp_path / "out/tables").glob("*.md")).read_text()


def test_a_failed_run_is_missing_and_sets_the_exit_code(command, recipe_file, tmp_path, steps, capsys):
    with pytest.raises(SystemExit, match=r"(?s)1 of 2 runs failed.*not finite"):
        main(command("--methods", "diverging", "source"))
    assert "Failed, and so left out: diverging A→W seed 0" in capsys.readouterr().out
    table = tmp_path / "out/tables/tiny.csv"
    table.unlink()
    steps.clear()
    main([str(recipe_file), "--out", str(tmp_path / "out"), "--table-only", "--precision", "32-true"])
    counts = {line["method"]: line["A→W n"] for line in csv.DictReader(table.read_text("utf-8").splitlines())}
    assert (counts["source"], counts["shot"], steps) == ("1", "0", [])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--methods", "shotim"], "Did you mean 'shot-im'"),
        (["--root", "a", "b"], "takes one --root"),
        (["--study", "x"], "'crco-table5'"),
        (["--device", "gpu0"], "invalid device"),
    ],
)
def test_a_wrong_argument_is_named_before_any_work(command, tmp_path, capsys, more, message):
    with pytest.raises(SystemExit, match="2"):
        main(command(*more))
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_each_run_is_its_own_wandb_run(command, tmp_path, monkeypatch):
    import wandb

    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    try:
        main(command("--methods", "source", "shot", "--wandb", "mine"))
    finally:
        wandb.teardown()
    runs = {}
    for log in list((tmp_path / "out").glob("wandb/offline-run-*/run-*.wandb")):
        info = next(record.run for record in _records(log.read_bytes()) if record.HasField("run"))
        assert (info.project, info.run_group) == ("mine", "tiny") and info.display_name not in runs
        shutil.copytree(log.parent, tmp_path / info.run_id / log.parent.name, symlinks=True)
        runs[info.display_name] = OfflineRun(tmp_path / info.run_id)
    assert set(runs) == {"source model amazon seed 0", "source A→W seed 0", "shot A→W seed 0", "table"}
    shot = runs["shot A→W seed 0"]
    record = records_in(tmp_path / "out")[f"{shot.config['key']}.json"]
    assert shot.logged("test/accuracy") == [record["metrics"]["accuracy"]]
    assert shot.logged("val/accuracy") == [epoch["val/accuracy"] for epoch in record["epochs"]]
    line = runs["table"].table("results")[1]
    assert (line["method"], line["A→W"]) == ("shot", pytest.approx(100 * record["metrics"]["accuracy"], abs=1e-3))
