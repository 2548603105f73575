"""What the first release wrote still opens, whole, and resumes to the weights that the release ended with."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sfda_lightning import EBPR, SHOT, Classifier
from sfda_lightning.callbacks import Guide
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.experiments import Runner, Table
from sfda_lightning.methods import released
from sfda_lightning.recipes import Recipe
from sfda_lightning.testing.toys import differing, quiet_trainer
from tests.stored import scenes

STORED = Path(__file__).parent / "v1"
EXPECTED = load_file(STORED / "expected.safetensors")


def resume(name, folder, **options):
    method = scenes.method(name, scenes.load_model(STORED), **options)
    trainer = quiet_trainer(max_epochs=scenes.EPOCHS, callbacks=scenes.watchers(name, folder))
    data = ImageFolderDataModule(scenes.write_images(folder / "images"), batch_size=8)
    trainer.fit(method, data, ckpt_path=STORED / f"{name}.ckpt")
    return method


@pytest.mark.parametrize("name", ["custom", "transformers", "timm"])
def test_a_model_file_gives_its_logits(name, tmp_path):
    path = STORED / f"{name}.safetensors"
    if name == "timm":
        path = tmp_path / path.name
        path.write_bytes(gzip.decompress((STORED / f"{path.name}.gz").read_bytes()))
    model = Classifier.load(path, module=scenes.network() if name == "custom" else None)
    assert (model.classes, model.preprocessing.image_size, model.preprocessing.resize) == (scenes.CLASSES, 16, 18)
    torch.testing.assert_close(model(scenes.pattern(2, 3, 16, 16)), EXPECTED[f"logits/{name}"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", scenes.METHODS)
def test_a_checkpoint_opens(name):
    saved, made = torch.load(STORED / f"{name}.ckpt"), scenes.method(name, scenes.load_model(STORED))
    loaded = type(made).load_from_checkpoint(STORED / f"{name}.ckpt", module=scenes.network())
    assert differing(loaded.state_dict(), saved["state_dict"]) == []
    for argument in ("seed", "setting", "optimizer", "prior", "baseline"):
        assert getattr(loaded, argument, None) == getattr(made, argument, None)
    assert loaded.views.flip  # that release's default


@pytest.mark.parametrize("name", scenes.METHODS)
def test_a_checkpoint_resumes_to_the_same_end(name, tmp_path):
    method = resume(name, tmp_path, rejection="two-means", **released.DEFAULTS.get(name.upper(), {}))
    # An absent class no longer takes part in the loss, and a guide's features now give other labels.
    tolerance = {"shot-listed": 1e-3, "shot-guided": 5e-3}.get(name, 1e-5)
    weights = method.model.state_dict()
    assert [epoch["step"] for epoch in method.history.epochs] == [3, 6]
    torch.testing.assert_close(
        dict(weights), {key: EXPECTED[f"{name}/{key}"] for key in weights}, atol=tolerance, rtol=1e-4
    )


def test_ebpr_is_loaded_with_the_defaults_that_it_ran_with(tmp_path):
    method = EBPR.load_from_checkpoint(STORED / "ebpr.ckpt", module=scenes.network(), views=scenes.CentreViews())
    data = ImageFolderDataModule(scenes.write_images(tmp_path), batch_size=8)
    quiet_trainer(max_epochs=scenes.EPOCHS).fit(method, data, ckpt_path=STORED / "ebpr.ckpt")
    weights = dict(method.model.state_dict())
    torch.testing.assert_close(weights, {key: EXPECTED[f"ebpr/{key}"] for key in weights}, atol=1e-5, rtol=1e-4)
    assert method.settings["lr"] == 0.01


def test_a_subclass_of_ebpr_is_loaded_with_them_too():
    loaded = type("Mine", (EBPR,), {}).load_from_checkpoint(STORED / "ebpr.ckpt", module=scenes.network())
    assert (loaded.contrast, loaded.labels.vote, loaded.threshold.scale) == ("hard", "product", 1)


def test_ebpr_resumes_under_todays_defaults(tmp_path):
    with pytest.warns(UserWarning, match="began with .*'vote': 'product'"):
        method = resume("ebpr", tmp_path)
    assert [epoch["step"] for epoch in method.history.epochs] == [3, 6] and method.labels.votes is not None


def test_the_old_defaults_name_ebprs_old_record_and_todays_name_another():
    runs = Recipe.load("office31-small").runs(["A:W"], ["ebpr-0.1", "ebpr"], precision="bf16-mixed")
    old, new = (run.key for run in runs.values())
    assert old == "756925fcb5c2" != new  # as that release named it


def test_a_guided_checkpoint_resumes_under_todays_default_guide(tmp_path):
    method, data = (
        SHOT(scenes.load_model(STORED), guide=Guide()),
        ImageFolderDataModule(scenes.write_images(tmp_path), batch_size=8),
    )
    quiet_trainer(max_epochs=scenes.EPOCHS).fit(method, data, ckpt_path=STORED / "shot-guided.ckpt")
    assert method.labels.labels.equal(data.scoring_images.labels)


@pytest.mark.filterwarnings("ignore:Office-.* images, but")
def test_records_fill_a_table_and_nothing_runs_again(tmp_path):
    for domain in ("amazon", "webcam"):
        scenes.write_images(tmp_path / "office31" / domain)
    shutil.copytree(STORED / "records", tmp_path / "runs/records")
    (tmp_path / "tiny.toml").write_text(scenes.RECIPE)
    recipe = Recipe.load(tmp_path / "tiny.toml")
    runs = recipe.runs(["A:W"], ["source", "shot", "crco"], precision="32-true")
    results = Runner(tmp_path / "office31", tmp_path / "runs").run_all(runs)
    assert results.checked and not results.failures and not (tmp_path / "runs/sources").exists()

    stored = [json.loads(path.read_text()) for path in (STORED / "records").iterdir()]
    stored = {record["settings"]["target"]["method"]: record for record in stored}
    for (cell, record), line in zip(results.records.items(), Table(recipe, results).lines, strict=True):
        was = stored[runs[cell].target.method]
        assert all(record[field] == was[field] for field in ("metrics", "per_class", "epochs", "files", "versions"))
        assert line.figures["A→W"].mean == pytest.approx(100 * was["metrics"]["accuracy"])
