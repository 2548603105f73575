import copy
import os
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file
from torch.utils.data import TensorDataset

from sfda_lightning import EBPR, SHOT, AaD, Consensus, CRCo, Views, adapt
from sfda_lightning.callbacks import Guide, GuideUnavailableError
from sfda_lightning.data import DatasetDataModule, ImageFolderDataModule, read_image
from sfda_lightning.models import Preprocessing
from sfda_lightning.target import GuideModel, ImageTextGuide, TimmGuide
from sfda_lightning.testing.toys import CLASSES, quiet_trainer, toy_data, toy_images, toy_model
from tests.toy_guide import MeanColour, Reads, toy_guide


def fit(guide, data, kind=SHOT, resume=None, **options):
    method = kind(toy_model(), guide=guide, seed=0)
    quiet_trainer(**{"max_epochs": 2} | options).fit(method, data, ckpt_path=resume)
    return method


def test_a_timm_encoder_embeds_at_its_own_size_and_normalisation(tmp_path, write_photos):
    network = timm.create_model("test_vit", num_classes=0).eval()
    save_file(network.state_dict(), tmp_path / "guide.safetensors")
    data = ImageFolderDataModule(write_photos(tmp_path / "photos", 9), batch_size=4)
    method = fit(Guide("test_vit", 160, weights=tmp_path / "guide.safetensors"), data)
    pixels = torch.stack([read_image(file, Preprocessing(160, 183, (0.5,) * 3, (0.5,) * 3)) for file in data.files])
    embeddings = network((Views().test(pixels, 160) - 0.5) / 0.5).detach()
    torch.testing.assert_close(method.guide.features.cpu(), F.normalize(embeddings), atol=1e-3, rtol=0)
    assert method.model.state_dict().keys() == toy_model().state_dict().keys()


def test_images_are_embedded_once_over_epochs_fits_and_resumes(tmp_path):
    guide, fresh = toy_guide(), toy_guide()
    fit(guide, toy_data(), callbacks=[ModelCheckpoint(tmp_path, "run")])
    fit(guide, toy_data(), EBPR)
    fit(fresh, toy_data(), resume=tmp_path / "run.ckpt", max_epochs=3)
    assert (guide.model.shown, fresh.model.shown) == ([(8, 3, 8, 8)] * 3 + [(1, 3, 8, 8)], [])
    assert fresh.features.equal(guide.features)


def test_the_cache_serves_a_part_of_the_files_and_is_never_stale(tmp_path, write_photos):
    photos = write_photos(tmp_path / "photos", labelled=True)

    def embed(cache=tmp_path / "cache", **options):
        return fit(toy_guide(cache=cache), ImageFolderDataModule(photos, **options), max_epochs=1).guide

    assert embed().model.shown
    part = embed(classes=["red", "blue"])
    assert not part.model.shown
    torch.testing.assert_close(part.features, embed(None, classes=["red", "blue"]).features)
    write_photos(photos, 1, labelled=True, seed=1)
    assert embed().model.shown


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:-9]),
        lambda file: file.write_bytes(file.read_bytes()[:-4] + b"1234"),
        lambda file: save_file({"other": torch.ones(1)}, file),
    ],
)
def test_a_damaged_cache_is_made_again(tmp_path, write_photos, damage):
    data = ImageFolderDataModule(write_photos(tmp_path / "photos"))
    first, second, third = (toy_guide(cache=tmp_path / "cache") for _ in range(3))
    fit(first, data, max_epochs=1)
    damage(*(tmp_path / "cache").iterdir())
    fit(second, data, max_epochs=1)
    fit(third, data, max_epochs=1)
    assert second.model.shown and not third.model.shown and third.features.equal(first.features)


def test_the_shared_cache_keeps_the_newest_embeddings_within_its_budget(monkeypatch):
    def embeds(seed):
        return bool(fit(toy_guide(cache=True), toy_data(seed=seed), max_epochs=1).guide.model.shown)

    assert embeds(0)
    [file] = Path(torch.hub.get_dir(), "sfda_lightning").iterdir()
    monkeypatch.setattr("sfda_lightning.fit.embeddings.SHARED_BYTES", 2 * file.stat().st_size)
    assert [embeds(seed) for seed in (0, 1, 2, 1, 2, 0)] == [False, True, True, False, False, True]


def test_a_second_adapt_embeds_nothing_unless_the_guides_weights_have_changed(tmp_path, monkeypatch, no_report):
    shown, weights = [], tmp_path / "weights"
    monkeypatch.setattr(TimmGuide, "embed", lambda _, images: shown.append(images) or images.mean((2, 3)))

    def embeds(guide):
        shown.clear()
        adapt(toy_model(), toy_data(), tmp_path / "out", guide=guide, epochs=1, overwrite=True)
        return bool(shown)

    assert [embeds("test_resnet"), embeds("test_resnet"), embeds(Guide("test_resnet"))] == [True, False, True]
    for stamp, expected in [(1, True), (1, False), (2, True)]:
        weights.touch()
        os.utime(weights, (stamp, stamp))
        assert embeds(Guide("test_resnet", weights=weights, cache=True)) == expected


class Brightness(MeanColour):
    def embed(self, images):
        return super().embed(images).mean(1, keepdim=True)


def test_a_guide_of_your_own_is_never_taken_for_another(tmp_path):
    fit(toy_guide(cache=tmp_path / "cache"), toy_data(), max_epochs=1)
    own = Guide(Brightness(), cache=tmp_path / "cache")
    fit(own, toy_data(), callbacks=[ModelCheckpoint(tmp_path, "run")])
    assert own.model.shown
    with pytest.raises(ValueError, match="your own Brightness"):
        SHOT.load_from_checkpoint(tmp_path / "run.ckpt")
    assert type(SHOT.load_from_checkpoint(tmp_path / "run.ckpt", guide=Brightness()).guide.model) is Brightness


def test_a_guide_that_does_not_describe_itself_gets_no_cache(tmp_path):
    with pytest.raises(ValueError, match="describe"):
        Guide(type("Silent", (GuideModel,), {})(), cache=tmp_path)


def test_embeddings_that_are_not_finite_are_refused():
    broken = type("Broken", (MeanColour,), {"embed": lambda _, images: images.mean((2, 3)).log().log()})
    with pytest.raises(ValueError, match="guide Broken are not finite"):
        fit(broken(), toy_data())


@pytest.mark.parametrize("other", [{"guide": Reads(4)}, {"guide": Reads(), "descriptions": {"red": "a tomato"}}])
def test_a_resume_with_another_guide_or_other_descriptions_is_refused(tmp_path, other):
    fit(Reads(), toy_data(), max_epochs=1, callbacks=[ModelCheckpoint(tmp_path, "run")])
    with pytest.raises(ValueError, match="another guide"):
        quiet_trainer().fit(SHOT(toy_model(), **other), toy_data(), ckpt_path=tmp_path / "run.ckpt")


def test_a_guide_that_joins_after_a_test_gets_the_guided_defaults():
    method = SHOT(toy_model())
    quiet_trainer().test(method, toy_data(), verbose=False)
    quiet_trainer(max_steps=1, callbacks=[toy_guide()]).fit(method, toy_data())
    assert method.settings["label_weight"] == 1


def test_a_cache_that_cannot_be_written_does_not_cost_the_run(tmp_path):
    (tmp_path / "file").touch()
    assert fit(toy_guide(cache=tmp_path / "file"), toy_data(), max_epochs=1).global_step


@pytest.mark.parametrize("kind", [SHOT, CRCo, EBPR, Consensus])
def test_every_method_takes_the_same_labels_and_keeps_them(kind):
    method, first = fit(Reads(), toy_data(), kind), fit(Reads(), toy_data(), Consensus, max_epochs=1)
    assert method.guide.consensus.equal(first.guide.consensus)
    assert method.labels.labels.cpu().equal(toy_images(25)[1]) and method.guide.note is None
    assert not any("diversity" in name for name in method.history.epochs[-1])


def test_the_guide_reads_descriptions_in_place_of_names():
    model = copy.deepcopy(toy_model())
    model.classes = ["c_1", "c2", "blue"]
    method = Consensus(model, guide=(reader := Reads()), descriptions={"C 1": "red", "c2": "green"})
    quiet_trainer(max_steps=1).fit(method, DatasetDataModule(TensorDataset(toy_images(24)[0])))
    assert reader.read == CLASSES and method.model.classes == model.classes


@pytest.mark.parametrize("descriptions", [{"pink": "a rose"}, {"red": " "}, {"red": 3}])
def test_a_bad_description_is_refused_at_once(descriptions):
    with pytest.raises(ValueError, match="descriptions must map"):
        Consensus(toy_model(), descriptions=descriptions)


@pytest.mark.parametrize(
    ("arguments", "kind", "name"),
    [
        ({}, ImageTextGuide, "google/siglip2-base-patch16-224"),
        ({"name": "someone/clip"}, ImageTextGuide, "someone/clip"),
        ({"name": "."}, ImageTextGuide, "."),
        ({"name": "timm/test_vit"}, TimmGuide, "test_vit"),
        ({"weights": "file"}, TimmGuide, "vit_small_patch14_dinov2.lvd142m"),
    ],
)
def test_a_name_picks_the_kind_of_guide_and_comes_back_from_plain_data(arguments, kind, name):
    for guide in (Guide(**arguments), Guide(**Guide(**arguments).arguments)):
        assert (type(guide.model), guide.model.name) == (kind, name)


def test_missing_weights_say_how_to_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(GuideUnavailableError, match="guide=None"):
        fit("test_vit.r160_in1k", toy_data())


def test_a_method_without_labels_refuses_a_guide():
    with pytest.raises(ValueError, match="guide=None"):
        fit(toy_guide(), toy_data(), AaD)
