"""The check that a step never waits must be able to fail."""

import pytest
import torch

from sfda_lightning import Method
from sfda_lightning.testing.operations import WatchStep
from sfda_lightning.testing.toys import FixedViews, quiet_trainer, toy_data, toy_model


def watched(term, batch_size=8):
    method, watch = Method(toy_model(), views=FixedViews(), prior="uniform"), WatchStep()
    method.loss = lambda step: {"term": term(step.student["weak"].logits)}
    trainer = quiet_trainer(accelerator="cpu", callbacks=[watch], limit_val_batches=0)
    trainer.fit(method, toy_data(32, batch_size=batch_size))
    return watch.operations


@pytest.mark.parametrize(
    "term",
    [
        lambda logits: logits.mean() * logits.max().item(),
        lambda logits: logits.mean() if logits.max() > 0 else logits.sum(),
        lambda logits: logits[logits > 0].sum(),
        lambda logits: logits.mean() * len(logits.argmax(1).unique()),
        lambda logits: logits.mean() * logits.argmax(1).bincount().max(),
        lambda logits: logits.mean() * logits.argmax(1).tolist()[0],
        lambda logits: logits.mean() * float(logits.detach().numpy().max()),
    ],
)
def test_each_way_of_waiting_is_seen(term):
    assert watched(term).waits


def test_a_loop_over_images_shows_in_the_count():
    def term(logits):
        return torch.stack([row.max() for row in logits]).mean()

    assert watched(term, 4).count < watched(term, 8).count
