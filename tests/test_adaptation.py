import copy
import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import timm
import torch
import wandb
from lightning import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, Precision
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import TensorDataset

from sfda_lightning import EBPR, SHOT, AaD, Classifier, Consensus, CRCo, adapt, predict
from sfda_lightning.callbacks import CollapseGuard, Guide, State
from sfda_lightning.data import ImageFolderDataModule, UnreadableImageError
from sfda_lightning.reporting import read_predictions
from sfda_lightning.resuming import run_name
from sfda_lightning.testing.toys import CLASSES, AfterStep, FixedViews, differing, toy_data, toy_images, toy_model
from tests.toy_guide import MeanColour, toy_guide
from tests.wandb_files import OfflineRun, offline_logger

RESULTS = {"model.safetensors", "predictions.csv", "to_label.csv", "report.html"}


def run(images, out, model=None, callbacks=(), trainer=(), **options):
    trainer = {"accelerator": "cpu", "enable_progress_bar": False, "callbacks": list(callbacks)} | dict(trainer)
    defaults = {"guide": toy_guide(), "epochs": 3, "trainer_options": trainer}
    return adapt(model or toy_model(), images, out, **defaults | options)


@pytest.fixture
def photos(tmp_path, write_photos):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("method", [None, SHOT, AaD, CRCo, EBPR])
def test_it_writes_a_model_that_gives_its_predictions(photos, out, method):
    (photos / "000.png").rename(photos / "é, <b>.png")
    source = copy.deepcopy(toy_model().state_dict())
    result = run(photos, out, method=method, guide=toy_guide())
    assert {path.name for path in out.iterdir()} == RESULTS
    assert [row.path for row in read_predictions(out / "predictions.csv")] == sorted(p.name for p in photos.iterdir())
    predict(out / "model.safetensors", photos, out / "again.csv")
    assert read_predictions(out / "again.csv") == read_predictions(out / "predictions.csv")
    assert differing(source, toy_model().state_dict()) == [] == result.notes
    assert differing(source, result.model.state_dict())


def test_a_dataset_s_predictions_are_in_its_own_order(out):
    images, labels = toy_images(12, noise=0.1)
    predict(toy_model(), TensorDataset(images), out / "rows.csv")
    assert [row.name for row in read_predictions(out / "rows.csv")] == [CLASSES[label] for label in labels]


def test_a_callback_that_only_adds_a_loss_term_names_the_run():
    class Penalty(State):
        role = "penalty"

        def terms(self, step):
            return {"penalty": step.student["weak"].logits.square().mean()}

    method, data = SHOT(toy_model()), toy_data()
    data.bind(method.model)
    with_it, without = (run_name(method, data, {"callbacks": callbacks}) for callbacks in ([Penalty()], []))
    assert with_it != without


def test_a_wrapped_network_comes_back_in_its_own_class(photos, out, no_report):
    network = timm.create_model("test_vit", num_classes=3, img_size=16).eval()
    with pytest.raises(ValueError, match=r"Classifier\.wrap"):
        run(photos, out, network)
    result = run(photos, out, Classifier.wrap(network, CLASSES))
    network.load_state_dict(Classifier.load(out / "model.safetensors").unwrap().state_dict())
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(network((images - 0.5) / 0.5), result.model(images))


def test_folders_change_the_report_and_never_the_model(tmp_path, write_photos, photos):
    labelled = write_photos(tmp_path / "labelled", labelled=True)
    write_photos(tmp_path / "dated" / "2024" / "may")
    flat, *others = (run(folder, folder.with_suffix(".out")) for folder in (photos, labelled, tmp_path / "dated"))
    assert [differing(flat.model.state_dict(), other.model.state_dict()) for other in others] == [[], []]
    assert "val/accuracy" in others[0].method.history.epochs[-1]
    assert "val/accuracy" not in others[1].method.history.epochs[-1]


def test_nothing_is_overwritten_unasked(photos, out, no_report):
    run(photos, out)
    first = (out / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        run(photos, out, epochs=1)
    with pytest.raises(FileExistsError, match="the model to adapt"):
        run(photos, out, out / "model.safetensors", overwrite=True)
    with pytest.raises(FileExistsError):
        predict(toy_model(), photos, out / "predictions.csv")
    assert (out / "model.safetensors").read_bytes() == first
    run(photos, out, epochs=1, overwrite=True)
    assert (out / "model.safetensors").read_bytes() != first


class Interrupt(Callback):
    def on_train_epoch_start(self, trainer, method):
        if trainer.current_epoch == 2:
            raise InterruptedError


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [3]),
        ({"lr": 0.02}, [1, 2, 3]),
        ({"guide": toy_guide(image_size=4)}, [1, 2, 3]),
        ({"views": FixedViews()}, [1, 2, 3]),
        ({"guide": type("Other", (MeanColour,), {})()}, [1, 2, 3]),
        ({"trainer": {"log_every_n_steps": 7}}, [3]),
    ],
)
def test_only_the_same_call_takes_up_an_interrupted_one(tmp_path, photos, out, no_report, options, steps):
    with pytest.raises(InterruptedError):
        run(photos, out, callbacks=[Interrupt()])
    assert not RESULTS & {path.name for path in out.iterdir()}
    made = []
    resumed = run(photos, out, callbacks=[AfterStep(lambda method: made.append(method.global_step))], **options)
    whole = run(photos, tmp_path / "whole", **options)
    assert made == steps
    assert differing(resumed.model.state_dict(), whole.model.state_dict()) == []
    assert resumed.before.logits.equal(whole.before.logits)


def interrupt(photos, out, callbacks=(), **options):
    with pytest.raises(InterruptedError):
        run(photos, out, callbacks=[Interrupt(), *callbacks], **options)


def steps_of(photos, out, callbacks=(), **options):
    """The steps that a call takes to finish."""
    made = []
    run(photos, out, callbacks=[AfterStep(lambda method: made.append(method.global_step)), *callbacks], **options)
    assert {path.name for path in out.iterdir()} == RESULTS
    return made


def contents(out):
    return {name: (out / name).read_bytes() for name in RESULTS if (out / name).exists()}


def with_rate(lr):
    return {"optimizer": lambda groups: torch.optim.SGD(groups, lr)}


def with_frozen(frozen):
    model = toy_model()
    next(model.encoder.parameters()).requires_grad_(not frozen)
    return {"model": model}


def with_guide_weights(number):
    torch.manual_seed(number)
    save_file(timm.create_model("test_resnet", num_classes=0).state_dict(), "guide.safetensors")
    return {"guide": Guide("test_resnet", 8, weights="guide.safetensors")}


@pytest.mark.parametrize(
    "options",
    [
        lambda other: with_rate(0.01 + 0.01 * other),
        with_frozen,
        with_guide_weights,
        lambda other: {"callbacks": [CollapseGuard(min_agreement=0.1 * other)]},
        lambda other: {"callbacks": [GradientAccumulationScheduler({0: 1 + other})]},
    ],
)
def test_code_files_and_callbacks_count_as_arguments(photos, out, no_report, monkeypatch, options):
    monkeypatch.chdir(out.parent)
    interrupt(photos, out, **options(0))
    interrupt(photos, out, **options(1))
    assert len(list(out.glob(".unfinished/*.ckpt"))) == 2
    assert steps_of(photos, out, **options(0)) == [3]


def test_other_images_with_the_same_names_and_sizes_start_afresh(tmp_path, out, no_report):
    def film(shift):
        for index in range(24):
            colour = tuple(200 * (channel == (index + shift) % 3) + index for channel in range(3))
            Image.new("RGB", (12, 12), colour).save(tmp_path / "frames" / f"{index:02}.bmp")

    (tmp_path / "frames").mkdir()
    film(0)
    interrupt(data := ImageFolderDataModule(tmp_path / "frames"), out)
    film(1)
    assert steps_of(data, out) == [1, 2, 3]


@pytest.mark.parametrize(("hook", "guide"), [("on_predict_end", None), ("on_train_epoch_end", toy_guide())])
def test_a_folder_that_changes_in_mid_run_changes_nothing(tmp_path, photos, out, no_report, hook, guide):
    def change(*_):
        if (photos / "001.png").exists():
            Image.new("RGB", (12, 12)).save(photos / "0.png")
            (photos / "001.png").unlink()
            (photos / "002.png").rename(photos / "zzz.png")

    run(photos, tmp_path / "calm", guide=guide)
    run(photos, out, callbacks=[LambdaCallback(**{hook: change})], guide=guide)
    assert contents(out) == contents(tmp_path / "calm")


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    weights = max(torch.load(file)["state_dict"].values(), key=torch.numel)
    content[content.index(bytes(weights.untyped_storage()))] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:5000]),
        lambda file: torch.save(torch.load(file) | {"optimizer_states": []}, file),
        flip_a_byte,
    ],
)
def test_a_damaged_checkpoint_is_done_again(photos, out, no_report, damage):
    interrupt(photos, out)
    damage(*out.glob(".unfinished/*.ckpt"))
    assert steps_of(photos, out) == [1, 2, 3]


def test_a_second_call_is_refused_and_the_first_finishes(photos, out, no_report):
    def intrude(*_):
        with pytest.raises(BlockingIOError, match="Another call"):
            run(photos, out, overwrite=True)
        with ThreadPoolExecutor() as pool, pytest.raises(BlockingIOError, match=r"predictions\.csv"):
            pool.submit(predict, toy_model(), photos, out / "predictions.csv").result()

    assert steps_of(photos, out, [LambdaCallback(on_train_epoch_end=intrude)]) == [1, 2, 3]


def test_another_process_blocks_only_while_it_lives(photos, out, no_report):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    command = [sys.executable, "-c", hold, out / ".model.safetensors.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(BlockingIOError):
            run(photos, out)
        other.kill()
    assert steps_of(photos, out) == [1, 2, 3]


def test_a_result_that_appears_meanwhile_is_kept_and_so_is_the_work(photos, out, no_report):
    theirs = out / "predictions.csv"
    appear = LambdaCallback(on_predict_end=lambda *_: theirs.write_text("theirs"))
    with pytest.raises(FileExistsError):
        predict(toy_model(), photos, theirs, trainer_options={"callbacks": appear})
    theirs.unlink()
    with pytest.raises(FileExistsError):
        run(photos, out, callbacks=[appear])
    assert contents(out) == {"predictions.csv": b"theirs"}
    assert steps_of(photos, out, overwrite=True) == []


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_costs_neither_the_new_model_nor_an_earlier_result(photos, out, no_report, monkeypatch):
    def fail(**options):
        with monkeypatch.context() as patch, pytest.raises(OSError, match=r"(?s)report\.html: No space.*adapted model"):
            patch.setattr("sfda_lightning.jobs.Report.html", full_disk)
            run(photos, out, **options)

    fail()
    assert "model.safetensors" in contents(out)
    with pytest.raises(FileExistsError):
        run(photos, out, epochs=1)
    assert steps_of(photos, out) == []
    earlier = contents(out)
    fail(epochs=1, overwrite=True)
    assert contents(out) == earlier


@pytest.mark.parametrize("failing_move", [1, 4])
def test_publishing_never_mixes_two_runs(photos, out, no_report, monkeypatch, failing_move):
    out.mkdir()
    for name in RESULTS:
        (out / name).write_text("earlier")
    replace, moves = Path.replace, []

    def watched(source, destination):
        if out in (source.parent, destination.parent):
            moves.append(source)
            assert len({content == b"earlier" for content in contents(out).values()}) <= 1
            if len(moves) == failing_move + 1:
                full_disk()
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", watched)
    with pytest.raises(OSError, match="No space"):
        run(photos, out, overwrite=True)
    assert contents(out) == dict.fromkeys(RESULTS, b"earlier")
    with pytest.raises(FileExistsError):
        run(photos, out)


def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("hook", "steps"), [("on_fit_start", [1, 2, 3]), ("on_train_end", []), ("on_predict_start", [])]
)
def test_sigterm_exits_with_143_and_the_same_call_goes_on(photos, out, no_report, hook, steps):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run(photos, out, callbacks=[LambdaCallback(**{hook: terminate})])
    assert signal.getsignal(signal.SIGTERM) == handler
    assert steps_of(photos, out) == steps


def test_sigterm_stops_predict(photos, out):
    stop = LambdaCallback(on_predict_start=terminate)
    with pytest.raises(SystemExit, match="143"):
        predict(toy_model(), photos, out / "predictions.csv", trainer_options={"callbacks": [stop]})
    assert not out.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"limit_predict_batches": 0.5},
        {"limit_predict_batches": 1},
        {"fast_dev_run": True},
        {"plugins": AsyncCheckpointIO()},
    ],
)
def test_trainer_options_that_would_lose_results_are_refused(photos, out, options):
    with pytest.raises(ValueError, match=r"trainer_options|plugins"):
        run(ImageFolderDataModule(photos, batch_size=8), out, trainer=options, callbacks=[AfterStep(pytest.fail)])


def test_a_users_plugins_and_checkpoints_stand_beside_ours(tmp_path, photos, out, no_report):
    def options():
        return {"callbacks": [ModelCheckpoint(tmp_path / "own")], "trainer": {"plugins": Precision()}}

    interrupt(photos, out, **options())
    assert steps_of(photos, out, **options()) == [3]
    assert Consensus.load_from_checkpoint(max((tmp_path / "own").iterdir()), guide=None)


def say_only_red(method):
    method.model.head.bias.data[0] = 1000


@pytest.mark.parametrize("wreck", [{"callbacks": [AfterStep(say_only_red)]}, {"lr": 1e30}])
def test_a_collapse_gives_the_source_model_and_says_so(photos, out, wreck):
    result = run(photos, out, **wreck)
    assert differing(Classifier.load(out / "model.safetensors").state_dict(), toy_model().state_dict()) == []
    assert "from the source model" in result.notes[0]
    assert "Adaptation collapsed" in (out / "report.html").read_text()


def test_a_fault_in_the_report_does_not_cost_the_model(photos, out, monkeypatch):
    monkeypatch.setattr("sfda_lightning.jobs.Report.html", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(photos, out)
    assert {path.name for path in out.iterdir()} == RESULTS - {"report.html"}


def test_every_unreadable_file_is_named_before_training(photos, out):
    (photos / "empty.jpg").touch()
    (photos / "cut.png").write_bytes((photos / "001.png").read_bytes()[:200])
    with pytest.raises(UnreadableImageError, match=r"(?s)cut\.png.*empty\.jpg"):
        run(photos, out, callbacks=[AfterStep(pytest.fail)])


def test_wandb_gets_curves_and_the_model_but_no_photo(tmp_path, photos, out, monkeypatch):
    run(photos, out, logger=offline_logger(tmp_path, monkeypatch))
    wandb.finish()
    logged = OfflineRun(tmp_path)
    assert len(logged.logged("scores/v_measure")) == 3
    assert logged.config["guide"] == {"image_size": 8, "classes": ["MeanColour"]}
    assert (logged.config["lr"], logged.config["weight_decay"]) == (0.03, 0)
    [files] = [logged.artifacts[name] for name, kind in logged.artifact_types.items() if kind == "model"]
    assert files["model.safetensors"].read_bytes() == (out / "model.safetensors").read_bytes()
    assert not any(name.endswith(".html") or b"000.png" in file.read_bytes() for name, file in logged.uploads().items())


def test_an_unlabelled_folder_is_no_cause_for_a_warning(photos, out, no_report, recwarn):
    run(photos, out)
    messages = [str(warning.message) for warning in recwarn if issubclass(warning.category, UserWarning)]
    assert [message for message in messages if "GPU available but not used" not in message] == []
