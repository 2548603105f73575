"""`adapt` and `predict` do no work twice, and their shortcuts change no result. Nothing here is timed."""

import itertools
from collections import Counter

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback, Timer
from PIL import Image
from torch.nn.modules.module import register_module_forward_hook
from torchvision.transforms.functional import resize

from sfda_lightning import SHOT, predict
from sfda_lightning.callbacks import Guide
from sfda_lightning.data import ImageFolderDataModule, UnreadableImageError, cache, decoding, read_image
from sfda_lightning.methods.consensus import epochs_for
from sfda_lightning.target import ImageTextGuide
from sfda_lightning.testing.toys import differing, toy_model
from sfda_lightning.views import Views
from tests.target.test_guides import save_tiny
from tests.test_adaptation import run
from tests.toy_guide import MeanColour

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def photos(tmp_path, write_photos):
    return write_photos(tmp_path / "photos", labelled=True)


@pytest.fixture
def decodes(monkeypatch):
    """How often each file is decoded for a network."""
    counts, decode = Counter(), decoding._decode

    def counted(path, size, bits):
        counts.update([] if isinstance(size, decoding.Whole) else [path])
        return decode(path, size, bits)

    monkeypatch.setattr(decoding, "_decode", counted)
    return counts


class Keeps(MeanColour):
    def embed(self, images):
        self.seen = images
        return super().embed(images)


@pytest.mark.parametrize(("size", "cache_gb", "times"), [(8, 1, 1), (300, 1, 2), (8, 24 * 18 * 18 * 3e-9 + 1e-7, 2)])
def test_one_decoding_serves_the_model_and_a_guide_that_fits(photos, tmp_path, decodes, size, cache_gb, times):
    run(
        data := ImageFolderDataModule(photos, cache_gb=cache_gb),
        tmp_path / "out",
        guide=(guide := Keeps(size)),
        callbacks=[Callback()],
    )
    assert list(decodes.values()) == [times] * 24
    alone = (torch.stack([read_image(file, it.preprocessing) for file in data.files]) for it in (guide, toy_model()))
    assert guide.seen.equal(Views().test(next(alone), size))
    assert data.scoring_images[list(range(24))].images.equal(next(alone))


class OwnReader(ImageFolderDataModule):
    def reader(self):
        return lambda file, size: resize(read_image(file, decoding.Whole((99, 99))), list(size.resize_shape)), 1


@pytest.mark.parametrize("kind", [ImageFolderDataModule, OwnReader])
def test_each_network_gets_the_pixels_of_a_large_photo_that_it_would_alone(photos, tmp_path, kind):
    Image.effect_noise((1300, 1100), 80).save(file := photos / "red/large.jpg")
    run(data := kind(photos), tmp_path / "out", guide=(guide := Keeps(100)), epochs=1)
    at, (read, _) = data.files.index(file), data.reader()
    assert data.scoring_images[[at]].images[0].equal(read(file, toy_model().preprocessing))
    assert guide.seen[at].equal(Views().test(read(file, guide.preprocessing)[None], 100)[0])


@pytest.mark.parametrize(
    ("options", "passes"), [({}, 3), ({"trainer": {"max_epochs": 2}}, 3), ({"guide": None, "method": SHOT}, 5)]
)
def test_with_nobody_watching_it_makes_fewer_passes_for_the_same_result(photos, tmp_path, options, passes):
    passed, encoder = [], type(toy_model().encoder)

    def count(module, _, output):
        passed.extend([len(output)] * (isinstance(module, encoder) and not torch.is_grad_enabled()))

    with register_module_forward_hook(count):
        quick = run(photos, tmp_path / "quick", **options)
    watched = run(photos, tmp_path / "watched", callbacks=[Callback()], **options)
    assert sum(passed) == 24 * passes
    assert differing(quick.model.state_dict(), watched.model.state_dict()) == []
    torch.testing.assert_close((quick.before, quick.after), (watched.before, watched.after))
    assert quick.method.history.epochs[-1] == watched.method.history.epochs[-1]
    assert all("scores/confidence" in epoch for epoch in watched.method.history.epochs)
    assert quick.method.target_pass.reviews_each_epoch


@pytest.mark.parametrize("trainer", [{}, {"max_time": {"seconds": 2}}])
def test_an_unwatched_run_is_still_judged_at_its_end(tmp_path, write_photos, monkeypatch, trainer):
    seconds = itertools.count(1)
    monkeypatch.setattr(Timer, "time_elapsed", lambda *_: next(seconds))
    monkeypatch.setattr("sfda_lightning.callbacks.CollapseGuard._fault", lambda *_: "it was told to")
    result = run(write_photos(tmp_path / "flat"), tmp_path / "out", trainer=trainer)
    assert result.method.global_step == (1 if trainer else 3)
    assert "it was told to" in result.notes[0]
    assert differing(result.model.state_dict(), toy_model().state_dict()) == []
    torch.testing.assert_close(result.after, result.before)


def test_a_dip_is_no_collapse_while_min_epochs_keep_a_stopped_run_going(photos, tmp_path, monkeypatch):
    faults = iter([None, "a dip", None, None])
    monkeypatch.setattr("sfda_lightning.callbacks.CollapseGuard._fault", lambda *_: next(faults))
    stop = LambdaCallback(on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True))
    assert run(photos, tmp_path / "out", callbacks=[stop], trainer={"min_epochs": 3}).notes == []


def test_each_tower_is_loaded_alone_and_a_second_call_loads_neither(photos, tmp_path, monkeypatch):
    folder, loaded, load = save_tiny("Siglip", tmp_path / "guide"), [], ImageTextGuide._without

    def recorded(self, tower):
        network = load(self, tower)
        loaded.append([name for name, _ in network.named_children() if getattr(network, name)])
        return network

    monkeypatch.setattr(ImageTextGuide, "_without", recorded)
    first, second = (run(photos, tmp_path / out, guide=str(folder)).method.guide for out in "ab")
    assert loaded == [["text_model"], ["vision_model"]]
    assert first.consensus.equal(second.consensus)
    run(photos, tmp_path / "c", guide=Guide(folder, cache=True), descriptions={"red": "mug"})
    assert loaded[2:] == [["text_model"]]


def test_predict_decodes_each_file_once_and_keeps_no_pixels(photos, tmp_path, decodes, monkeypatch):
    monkeypatch.setattr(cache, "_write_at", lambda *_: pytest.fail("pixels were stored"))
    predict(toy_model(), data := ImageFolderDataModule(photos), tmp_path / "out.csv", batch_size=5)
    assert list(decodes.values()) == [1] * 24 and not data.streams


@pytest.mark.parametrize(("kept", "predicted"), [(0, 0), (200, 1)])
def test_predict_names_every_bad_file_and_a_bad_header_before_any_work(photos, tmp_path, kept, predicted):
    class Count(Callback):
        batches = 0

        def on_predict_batch_end(self, *_):
            self.batches += 1

    files = ImageFolderDataModule(photos).files
    for file in files[9], files[-1]:
        file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UnreadableImageError, match="2 image") as error:
        predict(toy_model(), photos, tmp_path / "out.csv", batch_size=5, trainer_options={"callbacks": (it := Count())})
    assert str(files[9]) in str(error.value) and str(files[-1]) in str(error.value)
    assert it.batches == predicted and not (tmp_path / "out.csv").exists()


def test_a_larger_target_gets_fewer_epochs():
    assert [epochs_for(steps) for steps in (1, 2, 3, 13, 15, 24, 5000)] == [30, 15, 10, 10, 8, 5, 5]
