import math

import pytest
import torch
import torch.nn.functional as F
from lightning import Callback

from sfda_lightning import EBPR
from sfda_lightning.testing.toys import quiet_trainer
from tests.functional import naive
from tests.methods import tiny

DEFAULTS = {
    "setting": "closed",
    "pgtc": True,
    "aet": True,
    "features": "backbone",
    "clusters_per_class": 6,
    "random_clusters": None,
    "rounds": 3,
    "epsilon": 0.06,
    "vote": "plan",
    "hops": 3,
    "vote_momentum": 0.5,
    "require_agreement": False,
    "threshold_momentum": 0.5,
    "threshold_scale": 0.85,
    "class_energy": "images",
    "label_views": ["weak", "strong"],
    "ect_weight": 0.8,
    "contrast": "predictions",
    "temperature": 0.2,
    "refresh_every": 1,  # a run this short relabels at every step
}


class Formulas:
    """What EBPR should do, over successive steps."""

    def __init__(self, arguments):
        vars(self).update(DEFAULTS | arguments)
        self.transport = {"epsilon": self.epsilon, "balance": arguments.get("balance", self.epsilon)}
        self.transport["rounds"] = self.rounds
        self.thresholds = naive.Thresholds(self.threshold_momentum, self.threshold_scale, self.class_energy)
        self.votes = None

    def refresh(self, step):
        self.known, classes = naive.census(step.target.logits, self.setting)
        p = naive.softmax(step.target.logits[self.known])
        labels = self.transported(step, p, classes) if self.pgtc else [max(classes, key=lambda k: it[k]) for it in p]
        self.labels = naive.spread_over(labels, self.known)
        usable = list(self.known)
        if self.require_agreement:
            own = naive.predictions(naive.rebalanced(p))
            assert own != labels
            usable = [label == it for label, it in zip(labels, own, strict=True)]
        everyones = [own if it is None else it for it, own in zip(self.labels, step.target.predictions, strict=True)]
        above = self.thresholds.reliable(step.target.logits, everyones) if self.aet else usable
        self.reliable = [a and b for a, b in zip(above, usable, strict=True)]

    def transported(self, step, p, classes):
        f = F.normalize(step.target.features[self.known])
        if self.features == "backbone":
            f = naive.whitened(F.normalize(step.encoded[self.known]).half().double())
        if self.random_clusters:
            rows = torch.randn(self.random_clusters, f.shape[1], generator=torch.Generator().manual_seed(0)).double()
            return naive.vote(p, naive.clusters(f, F.normalize(rows), **self.transport), self.vote)
        partial = self.setting == "partial"
        if self.vote != "plan":
            classes = classes if partial else None
            return naive.transport_labels(f, p, classes, self.clusters_per_class, self.vote, **self.transport)
        votes = naive.plan_votes(f, p, partial, self.clusters_per_class, self.hops, **self.transport)
        if self.votes is None:
            self.votes = torch.zeros(tiny.IMAGES, tiny.CLASSES).double()
        else:
            votes = self.vote_momentum * self.votes[self.known] + (1 - self.vote_momentum) * votes
        self.votes[self.known] = votes
        return naive.predictions(votes)

    def terms(self, step):
        losses = [
            naive.cross_entropy(step.student[view].logits[i], self.labels[row])
            for view in self.label_views
            for i, row in enumerate(step.indices)
            if self.reliable[row]
        ]
        return {"pseudo_label": naive.mean(losses)} | (
            {"ect": self.ect_weight * self.ect(step)} if self.ect_weight else {}
        )

    def ect(self, step):
        views = step.student["weak"], step.student["strong"]
        if self.contrast == "hard":
            hard = [not self.reliable[row] for row in step.indices]
            return naive.nt_xent(*(view.features[hard] for view in views), self.temperature)
        weak, strong = (naive.softmax(view.logits[[self.known[row] for row in step.indices]]) for view in views)
        if self.setting == "partial":
            return naive.mean([1 - p @ q for p, q in zip(weak, strong, strict=True)]) / self.temperature
        return naive.nt_xent(weak, strong, self.temperature, scale=lambda p: p)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"pgtc": False, "aet": False, "ect_weight": 0},
        {"aet": False, "ect_weight": 0, "vote": "plurality"},
        {"ect_weight": 0, "refresh_every": 2, "threshold_momentum": 0.9, "threshold_scale": 1.0},
        {"pgtc": False, "ect_weight": 0.3, "temperature": 0.5, "label_views": ["strong"]},
        {"hops": 1, "vote_momentum": 0, "features": "bottleneck"},
        {"vote": "product", "class_energy": "logits", "contrast": "hard"},
        {"vote": "cluster", "require_agreement": True},
        {"vote": "cluster", "clusters_per_class": 2, "rounds": 1, "epsilon": 0.2},
        {"balance": 0.3},
        {"setting": "partial"},
        {"setting": "partial", "vote": "product"},
        {"setting": "partial", "pgtc": False},
        {"setting": "open"},
        pytest.param(EBPR.PAPER, id="paper"),
    ],
    ids=str,
)
def test_every_step_follows_the_formulas(arguments):
    # The first labels are then those of the weights that the step is recorded with.
    method, formulas = tiny.build(EBPR, **arguments | {"target_statistics": False}), Formulas(arguments)
    for t, step in enumerate(tiny.record(method, 3)):
        if t % formulas.refresh_every == 0:
            formulas.refresh(step)
        step.assert_loss(formulas.terms(step))
        if formulas.aet:
            assert 0 < sum(formulas.reliable) < tiny.IMAGES
            assert step.logged["train/reliable_share"] == pytest.approx(naive.mean(formulas.reliable))
            assert step.logged["train/global_threshold"] == pytest.approx(float(formulas.thresholds.overall), rel=1e-4)


def test_the_papers_reading_has_equal_clusters_and_adam():
    method = tiny.fit(tiny.build(EBPR, **EBPR.PAPER))
    assert method.labels.balance == math.inf and isinstance(method.trainer.optimizers[0], torch.optim.Adam)


@pytest.mark.parametrize(
    ("arguments", "rate"), [({}, 0.03), ({"setting": "open"}, 0.01), ({"optimizer": "adam"}, 0.01), ({"lr": 0.2}, 0.2)]
)
def test_the_default_rate(arguments, rate):
    assert tiny.fit(tiny.build(EBPR, **{"lr": None} | arguments)).settings["lr"] == rate


def test_on_an_uneven_target_the_contrast_pushes_no_images_apart():
    (step,) = tiny.record(tiny.build(EBPR, prior={"a": 5, "b": 1, "c": 1, "d": 1}), 1)
    weak, strong = (step.student[view].probabilities.detach() for view in ("weak", "strong"))
    torch.testing.assert_close(step.terms["ect"], 0.8 * naive.mean(1 - (weak * strong).sum(1)) / 0.2, atol=1e-4, rtol=0)


def test_a_validation_stands_in_for_the_pass_that_keeps_the_backbones_features():
    class Peek(Callback):
        def on_validation_batch_end(self, trainer, method, *_):
            method(tiny.centre_crops()[:3].to(method.device))

    def votes(**options):
        method = tiny.build(EBPR, refresh_every=tiny.EPOCH)
        quiet_trainer(max_steps=tiny.EPOCH + 1, **options).fit(method, tiny.data())
        assert not method.model.bottleneck._forward_pre_hooks
        return method.labels.votes

    torch.testing.assert_close(votes(callbacks=[Peek()]), votes(limit_val_batches=0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vote": "majority"}, "vote must be one of"),
        ({"label_views": []}, "label view must be one of"),
        ({"label_views": ["strong2"]}, "label view must be one of"),
        ({"features": "head"}, "features must be one of"),
        ({"contrast": "all"}, "contrast must be one of"),
        ({"class_energy": "mean"}, "class_energy must be one of"),
        ({"hops": 0}, "must be positive"),
        ({"threshold_scale": 0}, "must be positive"),
        ({"vote_momentum": 1}, "not including 1"),
        ({"epsilon": 0}, "must be positive"),
        ({"rounds": 0}, "must be positive"),
        ({"refresh_every": 0}, "1 or more"),
        ({"threshold_momentum": -0.1}, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny.build(EBPR, **arguments)
