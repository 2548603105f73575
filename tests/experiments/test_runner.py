import json
import os
import shutil
import signal
import threading
import time
import zipfile
from collections import Counter
from dataclasses import replace

import pytest
from filelock import FileLock
from lightning.pytorch.callbacks import LambdaCallback

from sfda_lightning.data import Office31DataModule
from sfda_lightning.experiments import Cell, Runner, Table, records
from sfda_lightning.experiments import runner as runner_module
from sfda_lightning.recipes import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:Office-.* images, but")


@pytest.fixture
def runner(root, tmp_path):
    """Makes a new Runner on the same folders, as a new process would."""
    options = {"enable_progress_bar": False, "accelerator": "cpu"}
    return lambda out="out", **more: Runner(root, tmp_path / out, trainer_options=options | more)


def one(recipe, row="shot", task="A:W"):
    [run] = recipe.runs([task], [row], precision="32-true").values()
    return run


def leftovers(out):
    return [path for path in (out / "unfinished").iterdir() if path.suffix != ".lock"]


def test_a_record_has_the_rates_that_crco_picked(recipe, runner):
    assert runner().record(one(recipe, "crco"))["arguments"].items() >= {"lr": 0.03, "decay_power": 0.0}.items()


def test_one_source_model_serves_all_and_nothing_runs_twice(recipe, runner, steps):
    runs = recipe.runs(rows=["source", "shot"], precision="32-true")
    results = runner().run_all(runs)
    assert runner().run_all(runs) == results
    assert Counter(steps) == {"SourceModel": 2 * 2, "SHOT": 2 * 2 * 3}  # 16 source images, after the holdout
    assert not results.failures and results.checked and not leftovers(runner().out)
    record = results.records[Cell("A→W", "shot", 0)]
    assert (record["steps"], record["images"], record["settings"]["seed"]) == (6, 18, 0)
    assert record["metrics"]["accuracy"] == record["epochs"][-1]["val/accuracy"]
    assert record["metrics"]["accuracy"] == pytest.approx(sum(record["per_class"].values()) / 3)
    assert len(list(runner().out.glob("records/*"))) == 4


@pytest.mark.parametrize(("length", "total"), [({"epochs": 2}, 6), ({"steps": 4}, 4), ({"steps": 3}, 3)])
def test_death_after_the_last_checkpoint(recipe, runner, steps, monkeypatch, length, total):
    run = one(recipe.changed(**length))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lightning.Trainer.test", lambda *_, **__: 1 / 0)
        runner().record(run)
    assert leftovers(runner().out)
    resumed = runner().record(run)
    assert steps.count("SHOT") == resumed["steps"] == total and not leftovers(runner().out)
    runner().record_path(run).unlink()
    assert resumed | {"seconds": 0} == runner().record(run) | {"seconds": 0}


@pytest.mark.parametrize(("damaged", "total"), [(False, 6), (True, 3 + 6)])
def test_sigterm_exits_with_143_and_only_a_sound_checkpoint_is_resumed(recipe, runner, steps, damaged, total):
    def terminate(trainer, module):
        if type(module).__name__ == "SHOT" and trainer.current_epoch == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    runs = recipe.runs(["A:W"], ["shot"], precision="32-true")
    with pytest.raises(SystemExit, match="143"):
        runner(callbacks=LambdaCallback(on_train_epoch_start=terminate)).run_all(runs)
    if damaged:
        next(runner().out.rglob("*.ckpt")).write_text("garbage")
    assert not runner().run_all(runs).failures and steps.count("SHOT") == total


def remove_one(domain):
    (domain / "bike/10.png").unlink()


def relabel_one(domain):
    (domain / "bike/10.png").rename(domain / "back_pack/10.png")


def swap_two(domain):
    """The names and the sizes stay."""
    first, second = domain / "bike/10.png", domain / "back_pack/00.png"
    assert first.stat().st_size == second.stat().st_size
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])


@pytest.mark.parametrize(
    ("domain", "side", "change"),
    [("webcam", "target", relabel_one), ("amazon", "source", remove_one), ("webcam", "target", swap_two)],
)
def test_a_record_of_other_images_is_refused_and_kept(recipe, runner, root, domain, side, change):
    runs = recipe.runs(["A:W"], ["source"], precision="32-true")
    runner().run_all(runs)
    change(root / domain)
    for results in (runner().run_all(runs), runner().read_all(runs)):
        assert list(results.records.values()) == [None]
        assert f"other {side} images or labels" in results.failures[Cell("A→W", "source", 0)]
    assert runner().record_path(one(recipe, "source")).exists()


def test_a_source_model_of_other_images_is_refused_but_needs_none(recipe, runner, root):
    first = runner().record(one(recipe, "source"))
    relabel_one(root / "amazon")
    with pytest.raises(ValueError, match="safetensors was made from other source images"):
        runner().record(one(recipe))
    shutil.rmtree(root / "amazon")
    results = runner().run_all(recipe.runs(["A:W"], ["shot"], precision="32-true"))
    assert results.records[Cell("A→W", "shot", 0)]["files"] == first["files"]
    assert "not all checked" in Table(recipe, results).markdown()
    next(runner().out.glob("sources/*.json")).unlink()
    with pytest.warns(UserWarning, match="training images are unknown"):
        runner().source_model(one(recipe))


def test_a_checkpoint_of_other_images_is_not_resumed(recipe, runner, root, steps, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("lightning.Trainer.test", lambda *_, **__: 1 / 0)
        runner().record(one(recipe))
    relabel_one(root / "webcam")
    runner().record(one(recipe))
    assert steps.count("SHOT") == 2 * 6 and not leftovers(runner().out)


def test_a_failed_source_is_tried_once(recipe, runner, steps):
    runs = recipe.runs(rows=["source", "shot"], precision="32-true")
    runs = {cell: replace(run, source=replace(run.source, options={"lr": 1e30})) for cell, run in runs.items()}
    results = runner().run_all(runs)
    assert len(results.failures) == 4 and all("not finite" in reason for reason in results.failures.values())
    assert len(steps) == 2


def test_a_run_that_another_process_holds_is_passed_over_and_awaited(recipe, runner, monkeypatch):
    monkeypatch.setattr(runner_module, "POLL_SECONDS", 0.01)
    runs, held = recipe.runs(rows=["source"], precision="32-true"), one(recipe, "source")
    later = runner().record_path(one(recipe, "source", "A:D"))
    lock, passed_over = FileLock(runner().out / "unfinished" / f"{held.key}.lock", thread_local=False), []
    lock.acquire()

    def release():
        for _ in range(2000):
            if later.exists():
                passed_over.append(not runner().record_path(held).exists())
                break
            time.sleep(0.01)
        lock.release()

    threading.Thread(target=release).start()
    assert all(runner().run_all(runs).records.values()) and passed_over == [True]


def test_several_devices_are_refused(recipe, runner):
    with pytest.raises(RuntimeError, match="one process for each"):
        runner(devices=2).record(one(recipe))


@pytest.mark.parametrize(
    ("text", "message"),
    [(json.dumps({"format_version": records.FORMAT_VERSION + 1}), "newer than 1. Upgrade"), ("<<<<", "not a record")],
)
def test_an_unreadable_record_is_named(recipe, runner, text, message):
    path = runner().record_path(one(recipe))
    path.parent.mkdir(parents=True)
    path.write_text(text)
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        runner().record(one(recipe))
    assert path.read_text() == text


def test_open_set_from_an_archive(recipe_file, runner, root, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "office.zip", "w") as archive:
        for file in root.rglob("*.png"):
            archive.write(file, file.relative_to(root))
    shutil.rmtree(root)
    root.mkdir()
    (tmp_path / "office.zip").rename(root / "office.zip")
    for domain, remote in Office31DataModule.benchmark.archives.items():
        monkeypatch.setitem(Office31DataModule.benchmark.archives, domain, remote._replace(name="office.zip", md5=None))
    (tmp_path / "open.toml").write_text(
        'extends = "tiny.toml"\nsetting = "open"\nshared_classes = 2\nmetrics = ["os", "hos"]'
    )
    recipe = Recipe.load(tmp_path / "open.toml")
    results = runner().run_all(recipe.runs(["A:W"], ["shot"], precision="32-true"))
    per_class = results.records[Cell("A→W", "shot", 0)]["per_class"]
    assert list(per_class) == ["back_pack", "bike", "(unknown)"]
    assert Table(recipe, results).lines[0].figures["A→W"].mean == pytest.approx(100 * sum(per_class.values()) / 3)


def test_a_record_made_under_other_defaults_is_refused_and_kept(recipe, runner):
    run = one(recipe, "ebpr-paper")
    record, path = runner().record(run), runner().record_path(run)
    record["arguments"] |= {"ect_weight": 0.1, "since_removed": 1}
    records.write(path, record)
    with pytest.raises(ValueError, match=r"when the defaults were \{'ect_weight': 0.1\}"):
        runner().record(run)
    assert records.find(path)[0] == record


def test_resolved_values_and_later_arguments_are_no_other_defaults(recipe, runner):
    run = one(recipe)
    record = runner().record(run)
    record["arguments"] |= {"weight_decay": 1e-3, "label_weight": 0.3, "prior": [0.5, 0.5]}
    del record["arguments"]["decay_rate"], record["arguments"]["views"]["cutout"]
    records.write(runner().record_path(run), record)
    assert runner().read(run) == record


def test_runs_keep_the_papers_protocol_unless_a_row_says_otherwise(recipe_file, tmp_path, runner):
    (tmp_path / "open.toml").write_text(
        'extends = "tiny.toml"\nsetting = "open"\nshared_classes = 2\n'
        'rows.mine = { like = "source", rejection = "per-image", views.flip = false }\n'
        'rows.cut = { like = "source", views.cutout = 2 }'
    )
    recipe, fitted = Recipe.load(tmp_path / "open.toml"), []
    watch = LambdaCallback(on_fit_start=lambda _, module: fitted.append(module.views.flip))
    made = [runner(callbacks=watch).record(one(recipe, row))["arguments"] for row in ("source", "cut", "mine")]
    expected = [(True, "two-means"), (True, "two-means"), (False, "per-image")]
    assert [(it["views"]["flip"], it["rejection"]) for it in made] == expected and fitted == [True]


def test_packed_records_count_as_before(recipe, runner, steps):
    archive = runner().out / "records/tiny.jsonl"
    runs = recipe.runs(rows=["source"], precision="32-true")
    results = runner().run_all(runs)
    for cell in reversed(runs):
        records.pack(archive, {cell: runs[cell]})
    steps.clear()
    assert runner().run_all(runs) == results and not steps
    assert list(archive.parent.iterdir()) == [archive]
    assert [json.loads(line)["run"][:10] for line in archive.read_bytes().splitlines()] == ["source A→D", "source A→W"]
    archive.write_bytes(archive.read_bytes()[:-50])
    assert "Line 2 of" in runner().read_all(runs).failures[Cell("A→W", "source", 0)]
