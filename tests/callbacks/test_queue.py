import torch

from sfda_lightning import Outputs, Step
from sfda_lightning.callbacks import Queue


def test_the_queue_holds_the_teachers_latest_rows_of_its_view(method):
    queue = Queue("strong", size=6)
    queue.reset(method)
    classes, width = method.model.head.weight.shape
    assert len(queue.outputs.logits) == 0
    for seen in (3, 6, 9, 12):
        indices = torch.arange(seen - 3, seen)
        taught = Outputs(indices, indices[:, None] * torch.ones(width), -indices[:, None] * torch.ones(classes))
        other = Outputs(indices, taught.features + 100, taught.logits + 100)
        queue.after_loss(Step(indices, {"strong": other}, {"weak": other, "strong": taught}))
        held = queue.outputs
        assert sorted(held.indices.tolist()) == list(range(seen))[-6:]
        assert (held.features == held.indices[:, None]).all()
        assert (held.logits == -held.indices[:, None]).all()
