"""The four baselines as `adapt` runs them."""

import pytest

from sfda_lightning import NRC, AdaBN, AdaContrast, Tent, adapt
from sfda_lightning.testing.toys import differing, toy_model

QUICK = {"epochs": 1, "prior": "uniform", "trainer_options": {"accelerator": "cpu", "enable_progress_bar": False}}


@pytest.mark.parametrize("kind", [AdaBN, Tent, NRC, AdaContrast])
def test_adapt_needs_no_guide_for_them(kind, tmp_path, write_photos):
    result = adapt(toy_model(), write_photos(tmp_path / "photos"), tmp_path / "out", method=kind, **QUICK)
    assert differing(result.model.state_dict(), toy_model().state_dict())
    assert kind.__name__ in (tmp_path / "out/report.html").read_text("utf-8")


def test_labels_teach_adabn_its_head_alone(tmp_path, write_photos):
    photos = write_photos(tmp_path / "photos")
    labels = {min(photos.iterdir()).name: "blue"}
    model = adapt(toy_model(), photos, tmp_path / "out", method=AdaBN, labels=labels, **QUICK).model
    changed = differing(dict(model.named_parameters()), dict(toy_model().named_parameters()))
    assert {name.partition(".")[0] for name in changed} == {"head"}
