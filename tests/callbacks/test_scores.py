import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import TensorDataset

from sfda_lightning import SHOT
from sfda_lightning.callbacks import CollapseGuard, LabelFreeScores
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.functional.scores import label_free_scores
from sfda_lightning.testing.toys import AfterStep, differing, quiet_trainer, toy_data, toy_images, toy_model
from tests.methods import tiny
from tests.toy_guide import Reads


def test_scores_by_hand():
    features = F.one_hot(torch.tensor([0, 0, 1, 1])).float()
    logits, source = math.log(3) * features, F.one_hot(torch.tensor([0, 1, 1, 1])).float()
    expected = {"v_measure": 1, "effective_classes": 2, "source_agreement": 0.75, "confidence": 0.75}
    assert label_free_scores(features, logits, source) == pytest.approx(expected)
    assert label_free_scores(features, logits[[0, 2, 0, 2]], source)["v_measure"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("predictions", "fault"),
    [
        ([0, 0, 0, 1, 1, 1, 0, 1, 0, 1], None),
        ([0, 0, 2, 2, 2, 2, 2, 3, 4, 5], "kept only 33%"),
        ([0] * 10, "about 1 c"),
    ],
)
def test_classes_that_only_unsure_mistakes_named_may_vanish(predictions, fault):
    guard, logits = CollapseGuard(), F.one_hot(torch.tensor(predictions), 6)
    guard.source_predictions = torch.tensor([0, 0, 0, 1, 1, 1, 2, 3, 4, 5])
    guard.source_confidences = torch.tensor([0.9, 0.9, 0.9, 0.9, 0.9, 0.5, 0.3, 0.3, 0.3, 0.3])
    found = guard._fault(tiny.target(logits, logits))
    assert found is None if fault is None else fault in found


@pytest.mark.parametrize("labelled", [False, True])
def test_a_checkpoint_monitors_scores_that_cost_no_further_pass(tmp_path, labelled):
    method, passed = SHOT(toy_model(), seed=0, prior="uniform"), []
    method.model.encoder.register_forward_hook(lambda net, _, out: passed.append(0 if net.training else len(out)))
    saver = ModelCheckpoint(tmp_path, monitor="scores/confidence", mode="max")
    data = DatasetDataModule(TensorDataset(*toy_images(25)[: 1 + labelled]), batch_size=8)
    quiet_trainer(max_epochs=3, num_sanity_val_steps=0, callbacks=[LabelFreeScores(), saver]).fit(method, data)
    assert sum(passed) == 25 * 4
    assert saver.best_model_score == max(epoch["scores/confidence"] for epoch in method.history.epochs)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda head: head.weight_v.data.copy_(head.weight_v.roll(1, 0)), "more confident predictions"),
        (lambda head: head.bias.data.copy_(torch.tensor([100, 0, 0])), "fell into about 1 classes"),
    ],
)
def test_a_collapse_ends_the_fit_with_the_last_sound_weights(damage, cause):
    method, weights = SHOT(toy_model(), seed=0, prior="uniform"), {}

    def act(method):
        weights[method.global_step] = {name: value.clone() for name, value in method.model.state_dict().items()}
        if method.global_step == 6:
            damage(method.model.head)

    guard = CollapseGuard(min_agreement=0.5 if "confident" in cause else 0)
    quiet_trainer(max_epochs=5, callbacks=[guard, AfterStep(act)]).fit(method, toy_data())
    assert (method.global_step, guard.sound_step) == (6, 3)
    assert cause in guard.cause
    assert differing(method.model.state_dict(), weights[3]) == []


@pytest.mark.parametrize(("damaged_at", "cause"), [({3, 6}, False), ({9}, True)])
def test_a_guided_run_is_judged_at_its_end(damaged_at, cause):
    def invert(method):  # a second time mends the first
        if method.global_step in damaged_at:
            method.model.head.weight_g.data.neg_()

    method, guard = SHOT(toy_model(), guide=Reads(), seed=0, lr=1e-5), CollapseGuard()
    quiet_trainer(max_epochs=3, callbacks=[guard, AfterStep(invert)]).fit(method, toy_data())
    assert (method.global_step, bool(guard.cause), guard.sound_step) == (9, cause, 6 if cause else 9)
