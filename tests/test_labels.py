"""Rounds of labelling, from to_label.csv to the verdict."""

import csv
from functools import partial

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from sfda_lightning import EBPR, SHOT, AaD, Consensus, CRCo, Outputs, adapt, check
from sfda_lightning.callbacks import GivenLabels
from sfda_lightning.data import ImageFolderDataModule, Label
from sfda_lightning.reporting import Report, read_predictions
from sfda_lightning.testing.toys import CLASSES, differing, quiet_trainer, toy_model
from tests.toy_guide import Reads

pytestmark = pytest.mark.usefixtures("no_report")


def run(images, out, **options):
    defaults = {"guide": Reads(), "epochs": 1, "trainer_options": {"accelerator": "cpu", "enable_progress_bar": False}}
    return adapt(toy_model(), images, out, **defaults | options)


def colour(path):
    return CLASSES[int(path[-7:-4]) % 3]


def swapped(path):
    """What neither the source model nor the names would say."""
    return {"red": "green", "green": "red"}.get(colour(path), "blue")


def rows(file):
    with file.open(newline="") as text:
        return list(csv.DictReader(text))


def fill(file, answer, uses=("teach", "check")):
    filled = [row | {"class": answer(row["path"]) if row["use"] in uses else ""} for row in rows(file)]
    with file.open("w", newline="") as text:
        csv.writer(text).writerows([filled[0], *(row.values() for row in filled)])
    return {row["path"] for row in filled if row["class"]}


def share(out, answer):
    """Among the images that got no label, since the file repeats those."""
    labelled = {row["path"] for file in out.glob("labels_used.csv") for row in rows(file)}
    found = [row for row in read_predictions(out / "predictions.csv") if row.path not in labelled]
    return sum(row.name == answer(row.path) for row in found) / len(found)


@pytest.fixture
def photos(tmp_path, write_photos):
    return write_photos(tmp_path / "photos", 90)


def test_rounds_teach_check_and_add_up(tmp_path, write_photos):
    photos, (first, second, third) = write_photos(tmp_path / "photos", 150), (tmp_path / name for name in "abc")
    assert run(photos, first).verdict.outcome == "cannot tell yet"
    asked = rows(first / "to_label.csv")
    assert [(row["class"], row["use"]) for row in asked] == [("", "teach")] * 30 + [("", "check")] * 30
    assert len(earlier := fill(first / "to_label.csv", swapped)) == 60

    result = run(photos, second, labels=first / "to_label.csv", epochs=10)
    assert share(second, swapped) > 0.85 and share(first, swapped) < 0.4
    assert result.verdict.outcome == "better" and "On 30 labelled images" in result.verdict.headline
    assert [row["before"] for row in rows(second / "predictions.csv")] == [
        CLASSES[at] for at in result.before.predictions
    ]
    later = fill(second / "to_label.csv", swapped)
    assert len(later) == 60 and not later & earlier

    result = run(photos, third, labels=second / "to_label.csv")
    assert {row["path"] for row in rows(third / "labels_used.csv")} == earlier | later
    assert "On 60 labelled images" in result.verdict.headline and "60 labels taught" in str(result.verdict)
    assert [row["use"] for row in rows(third / "to_label.csv")] == ["teach"] * 30


@pytest.mark.parametrize("method", [None, SHOT, AaD, CRCo, EBPR])
def test_labels_teach_every_method_without_a_guide(photos, tmp_path, method):
    labels = {f"{number:03}.png": swapped(f"{number:03}.png") for number in range(30)}
    options = {"method": method, "backbone_factor": 1, "decay_power": 0} if method else {}
    result = run(photos, tmp_path / "out", labels=labels, guide=None, epochs=8, batch_size=16, **options)
    assert share(tmp_path / "out", swapped) > 0.7 and not result.notes


def test_a_label_that_the_model_has_not_learnt_still_wins_in_the_predictions(photos, tmp_path):
    labels = {"000.png": "blue", "001.png": Label("red", "check")}
    result = run(photos, out := tmp_path / "out", labels=labels, lr=1e-9)
    first, second, *_ = read_predictions(out / "predictions.csv")
    assert result.after.predictions[:2].tolist() == [0, 1] and "still contradicts 1" in str(result.verdict)
    assert (first.name, second.name) == ("blue", "green")
    assert first.confidence == pytest.approx(float(result.after.probabilities[0, 2]), abs=1e-6)


def test_only_labels_that_teach_change_the_model(photos, tmp_path, write_photos):
    labels = {"000.png": "green", "001.png": Label("blue", "check")}
    plain, checked = (
        run(photos, tmp_path / str(at), labels=it) for at, it in enumerate([None, {"001.png": labels["001.png"]}])
    )
    assert not differing(plain.model.state_dict(), checked.model.state_dict())
    taught = run(photos, tmp_path / "taught", labels=labels)
    assert differing(plain.model.state_dict(), taught.model.state_dict())

    folders = write_photos(tmp_path / "folders", 90, labelled=True)
    result = run(folders, tmp_path / "sorted", labels={"red/000.png": "green"})
    assert (result.method.states["given"].given >= 0).sum() == 1
    assert "On 89 labelled images" in result.verdict.headline


def test_a_finished_run_is_checked_from_its_files_alone(photos, tmp_path):
    taught = {f"{number:03}.png": swapped(f"{number:03}.png") for number in range(24)}
    run(photos, out := tmp_path / "out", labels=taught, epochs=10)
    photos.rename(tmp_path / "gone")
    with pytest.raises(ValueError, match="None of these labels can check"):
        check(out, taught)
    fill(out / "to_label.csv", swapped, ["teach"])
    with pytest.raises(ValueError, match="None of these labels can check"):
        check(out, out / "to_label.csv")
    for answer, outcome in [(swapped, "better"), (colour, "worse")]:
        fill(out / "to_label.csv", answer)
        files = {file: file.read_bytes() for file in out.iterdir()}
        verdict = check(out, out / "to_label.csv")
        assert verdict.outcome == outcome and "On 30 labelled" in verdict.headline
        assert files == {file: file.read_bytes() for file in out.iterdir()}
    assert "On 66 labelled" in check(out, {f"{number:03}.png": "red" for number in range(90)}).headline


def test_a_check_takes_any_path_to_an_image_and_no_unfair_label(photos, tmp_path):
    run(photos, out := tmp_path / "out")
    assert "On 1 labelled image" in check(out, {photos / "000.png": "red"}).headline
    without_uses = {row["path"]: colour(row["path"]) for row in rows(out / "to_label.csv")}
    assert "On 30 labelled images" in check(out, without_uses).headline
    with pytest.raises(ValueError, match="the model's own answers"):
        check(out, out / "predictions.csv")


def test_answers_that_are_saved_under_another_name_add_up_too(photos, tmp_path, caplog):
    def used(name, text):
        (file := tmp_path / "first" / name).write_text(f"path,class\n{text}")
        result = run(photos, tmp_path / "second", labels=file, overwrite=True)
        return sorted(result.method.states["given"].found)

    run(photos, tmp_path / "first", labels={"000.png": "red", "001.png": "green"})
    assert used("filled.csv", "002.png,blue") == ["000.png", "001.png", "002.png"]
    assert used("to_label (1).csv", "000.png,blue") == ["000.png", "001.png"]
    assert used("mended.csv", "000.png,red") == ["000.png"]
    assert "no class filled in" not in caplog.text
    assert used("to_label.csv", "002.png,") == ["000.png", "001.png"] and "no class filled in" in caplog.text


def test_the_default_method_takes_its_options_without_a_guide(photos, tmp_path):
    result = run(photos, tmp_path / "out", guide=None, labels={"000.png": "red"}, label_smoothing=0.2)
    assert isinstance(result.method, Consensus) and result.method.label_smoothing == 0.2


def test_a_small_folder_is_not_sent_to_rows_that_it_lacks(tmp_path, write_photos):
    photos = write_photos(tmp_path / "photos", 9)
    first = run(photos, out := tmp_path / "out")
    fill(out / "to_label.csv", colour)
    second = run(photos, tmp_path / "all", labels=out / "to_label.csv")
    assert first.verdict.headline.endswith("that to_label.csv asks about.")
    assert "only the labels of other images" in second.verdict.headline


def test_a_report_on_other_images_does_not_ask_the_guide_of_the_fit(photos, tmp_path, write_photos):
    method, other = run(photos, tmp_path / "out").method, ImageFolderDataModule(write_photos(tmp_path / "other", 20))
    outputs = Outputs.join(quiet_trainer().predict(method, other))
    assert "only witness" in str(Report(method, other, outputs, outputs).verdict)


def test_overwriting_a_result_loses_no_label(photos, tmp_path):
    run(photos, out := tmp_path / "out")
    filled = fill(out / "to_label.csv", colour)
    with pytest.raises(FileExistsError, match=r"check\(out, labels\)"):
        run(photos, out, labels=out / "to_label.csv")
    run(photos, out, labels=out / "to_label.csv", overwrite=True)
    assert {row["path"] for row in rows(out / "labels_used.csv")} == filled and not list(out.glob("*earlier*"))
    later = fill(out / "to_label.csv", colour)
    run(photos, out, overwrite=True)
    assert {row["path"] for file in out.glob("*earlier*") for row in rows(file)} == filled | later
    assert not (out / "labels_used.csv").exists()


def test_labels_that_cannot_teach_are_refused_before_any_work(photos, tmp_path):
    held_out = ImageFolderDataModule(photos, holdout=0.5)
    for images, options, cause in [
        (photos, {"labels": {"000.png": "gren"}}, "nearest is 'green'"),
        (photos, {"labels": {"000.png": "green"}, "prior": ["red", "blue"]}, "'green', which `prior`"),
        (held_out, {"labels": {held_out.paths[0]: "red"}}, "held out"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(images, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_with_a_holdout_training_images_teach_and_the_others_check(photos, tmp_path):
    run(data := ImageFolderDataModule(photos, holdout=0.2), out := tmp_path / "out")
    asked = {
        use: {row["path"] for row in rows(out / "to_label.csv") if row["use"] == use} for use in ("teach", "check")
    }
    assert asked["check"] == set(data.paths) and len(asked["teach"] & set(data.training_paths)) == 30


def test_an_image_can_be_labelled_unknown_in_an_open_set(photos, tmp_path):
    labels = {f"{number:03}.png": "(unknown)" if number % 3 == 2 else CLASSES[number % 3] for number in range(30)}
    run(photos, out := tmp_path / "out", labels=labels, setting="open", epochs=10)
    assert share(out, lambda path: colour(path).replace("blue", "(unknown)")) > 0.8


def test_a_checkpoint_resumes_only_with_its_own_labels(photos, tmp_path):
    def fit(labels, epochs, **options):
        callbacks = [ModelCheckpoint(tmp_path, "last"), *([GivenLabels(labels)] if labels else [])]
        method = Consensus(toy_model(), guide=Reads(), seed=0)
        quiet_trainer(max_epochs=epochs, callbacks=callbacks).fit(method, ImageFolderDataModule(photos), **options)
        return method

    fit({"000.png": "blue"}, 1)
    for other in ({"000.png": "green"}, None):
        with pytest.raises(ValueError, match="with other labels"):
            fit(other, 2, ckpt_path=tmp_path / "last.ckpt")
    resumed = fit({"000.png": "blue"}, 2, ckpt_path=tmp_path / "last.ckpt")
    assert resumed.guide.consensus[0].tolist() == [0, 0, 1]


def test_batch_size_and_workers_reach_the_loader(photos, tmp_path):
    data = ImageFolderDataModule(photos, batch_size=9)
    for at, (images, options, steps) in enumerate([(photos, {"num_workers": 1}, 6), (data, {}, 6)]):
        method = run(images, tmp_path / str(at), batch_size=15, **options).method
        assert (method.global_step, method.data.num_workers) == (steps, options.get("num_workers", 0))
    assert data.batch_size == 9


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"batchsize": 8}, "Did you mean 'batch_size'"),
        ({"lables": {}}, "Did you mean 'labels'"),
        ({"label_smothing": 0}, "Did you mean 'label_smoothing'"),
        ({"priors": "uniform", "method": partial(CRCo, lr=0.1)}, "Did you mean 'prior'"),
        ({"learning_rate": 0.1}, "Did you mean 'lr'"),
        ({"device": "cpu"}, "Did you mean trainer_options={'devices'"),
        ({"trainer_options": {"acelerator": "cpu"}}, "Did you mean 'accelerator'"),
    ],
)
def test_a_misspelt_option_names_the_nearest(photos, tmp_path, options, advice):
    with pytest.raises(TypeError, match=advice):
        run(photos, tmp_path / "out", **options)
