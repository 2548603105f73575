import pytest
import torch

from sfda_lightning import SHOT
from sfda_lightning.callbacks import Census
from tests.methods import tiny


def predicting(counts):
    logits = 30 * torch.eye(len(counts)).repeat_interleave(torch.tensor(counts), dim=0)
    return tiny.target(logits, logits, setting="partial")


def test_a_partial_set_keeps_the_classes_predicted_more_than_ten_times():
    census = tiny.census_of(predicting([11, 10, 0, 27]))
    census.refreshed_at = 0
    assert census.present.tolist() == [True, False, False, True]
    assert census.prior.tolist() == pytest.approx([11 / 38, 0, 0, 27 / 38])
    assert census.summary()["classes_present"] == 2


def test_a_partial_set_that_would_keep_no_class_is_refused():
    with pytest.raises(ValueError, match=r"more than 10 times.*min_count"):
        tiny.census_of(predicting([10, 10, 10, 10]))


def test_a_users_census_sets_the_count():
    counts = tiny.model()(tiny.centre_crops()).argmax(1).bincount()
    assert 0 < counts.min() <= 10
    method = tiny.fit(tiny.build(SHOT, setting="partial"), callbacks=[Census(min_count=0)])
    assert method.census.present.all()
