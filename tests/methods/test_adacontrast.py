import math

import pytest
import torch

from sfda_lightning import AdaContrast, Outputs
from sfda_lightning.testing.toys import AfterStep
from tests.functional import naive
from tests.methods import tiny

STEPS = tiny.EPOCH + 1  # so that an image meets its own key in the queue


class Differentiable(AdaContrast):
    """The recorder asks for the gradient of every view, and the weak one has no graph."""

    def gathered(self, model, views, indices):
        found = super().gathered(model, views, indices)
        if model is self.model and "weak" in found:
            assert found["strong"].logits.requires_grad and not found["weak"].logits.requires_grad
            found["weak"] = Outputs(indices, *(column.clone().requires_grad_() for column in found["weak"][1:]))
        return found


@pytest.mark.parametrize(
    "arguments",
    [{}, {"neighbours": 3, "temperature": 0.2, "queue_size": 12}, {"setting": "partial"}, {"setting": "open"}],
    ids=str,
)
def test_every_step_follows_the_formula(arguments):
    setting, steps = arguments.get("setting", "closed"), tiny.record(tiny.build(Differentiable, **arguments), STEPS)
    features, bank = steps[0].target.features.clone(), naive.softmax(steps[0].target.logits)
    labels, queue = {}, []
    for t, step in enumerate(steps):
        if t % tiny.EPOCH == 0:
            known, classes = naive.census(step.target.logits, setting)
        taught, strong, keys = step.teacher["weak"], step.student["strong"], step.teacher["strong2"].features
        features[step.indices], bank[step.indices] = taught.features, naive.softmax(taught.logits)
        for i, feature in zip(step.indices, step.student["weak"].features.detach(), strict=True):
            cosines = (features @ feature / features.norm(dim=1)).tolist()
            voters = sorted(range(len(bank)), key=lambda j: -cosines[j])[: arguments.get("neighbours", 10)]
            labels[i] = max(classes, key=bank[voters].mean(0).tolist().__getitem__)
        labelled, contrasts = [], []
        for i, query, logits, key in zip(step.indices, strong.features, strong.logits, keys, strict=True):
            others = [it for j, it in queue if j != i and not (known[i] and known[j] and labels[i] == labels[j])]
            negatives = [naive.cosine(query, other) for other in others]
            contrasts.append(naive.contrast(naive.cosine(query, key), negatives, arguments.get("temperature", 0.07)))
            labelled += [naive.cross_entropy(logits, labels[i])] if known[i] else []
        expected = {"pseudo_label": naive.mean(labelled), "contrast": naive.mean(contrasts)}
        if setting != "partial":
            expected["diversity"] = -naive.entropy(naive.mean(naive.softmax(strong.logits)))
        step.assert_loss(expected)
        queue = [*zip(step.indices, keys, strict=True), *queue][: arguments.get("queue_size", 512)]
    assert len(set(labels.values())) > 1


def test_the_papers_settings_train_everything_under_a_cosine():
    method, rates = AdaContrast(tiny.model(), **AdaContrast.PAPER, prior="uniform"), []
    tiny.fit(method, 3, [AfterStep(lambda it: rates.append([g["lr"] for g in it.trainer.optimizers[0].param_groups]))])
    factors = torch.tensor([(1 + math.cos(math.pi * t / 3)) / 2 for t in (1, 2, 3)])
    torch.testing.assert_close(torch.tensor(rates), factors[:, None] * torch.tensor([2e-4, 2e-3]), atol=1e-9, rtol=1e-5)
    assert (method.settings["decay_power"], method.settings["weight_decay"]) == ("cosine", 1e-4)
    assert (method.teacher.momentum, method.queue.size) == (0.999, 16_384)
    assert not method.model.head.weight.cpu().equal(tiny.model().head.weight)


@pytest.mark.parametrize("name", ["neighbours", "temperature"])
def test_a_setting_of_zero_is_refused(name):
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        tiny.build(AdaContrast, **{name: 0})
