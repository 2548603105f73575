import math

import pytest
import torch
import torch.nn.functional as F

from sfda_lightning import EBPR
from tests.functional import naive
from tests.methods import tiny


def naive_labels(target, arguments):
    setting, rule = arguments.get("setting", "closed"), arguments.get("vote", "product")
    known, classes = naive.census(target.logits, setting)
    features, p = target.features[known], naive.softmax(target.logits[known])
    if not arguments.get("pgtc", True):
        labels = [max(classes, key=lambda k: row[k]) for row in p]
    elif count := arguments.get("random_clusters"):
        rows = torch.randn(count, features.shape[1], generator=torch.Generator().manual_seed(0)).double()
        clusters = naive.clusters(F.normalize(features), F.normalize(rows), balance=math.inf, rounds=1)
        labels = naive.vote(p, clusters, rule)
    else:
        epsilon = arguments.get("epsilon", 0.05)
        labels = naive.transport_labels(
            features,
            p,
            classes if setting == "partial" else None,
            arguments.get("clusters_per_class", 4),
            rule,
            epsilon=epsilon,
            balance=arguments.get("balance", epsilon),
            rounds=arguments.get("rounds", 3),
        )
    if arguments.get("require_agreement"):
        own = naive.predictions(naive.rebalanced(p))
        assert own != labels
        labels = [label if label == own[i] else None for i, label in enumerate(labels)]
    return naive.spread_over(labels, known)


def assert_follows_the_formulas(method, arguments):
    thresholds = naive.Thresholds(arguments.get("threshold_momentum", 0.5))
    for t, step in enumerate(tiny.record(method, 3)):
        if t % arguments.get("refresh_every", 1) == 0:  # a run this short relabels at every step
            labels = naive_labels(step.target, arguments)
            reliable = [label is not None for label in labels]
            if arguments.get("aet", True):
                reliable = thresholds.reliable(step.target.logits, labels)
                assert 0 < sum(reliable) < tiny.IMAGES

        losses = [
            naive.cross_entropy(step.student[view].logits[i], labels[row])
            for view in arguments.get("label_views", ["weak", "strong"])
            for i, row in enumerate(step.indices)
            if reliable[row]
        ]
        expected = {"pseudo_label": naive.mean(losses)}
        if weight := arguments.get("ect_weight", 0.8):
            hard = [not reliable[row] for row in step.indices]
            weak, strong = step.student["weak"].features[hard], step.student["strong"].features[hard]
            expected["ect"] = weight * naive.nt_xent(weak, strong, arguments.get("temperature", 0.1))
        step.assert_loss(expected)
        if arguments.get("aet", True):
            assert step.logged["train/global_threshold"] == pytest.approx(float(thresholds.overall), rel=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"pgtc": False, "aet": False, "ect_weight": 0},
        {"aet": False, "ect_weight": 0, "vote": "plurality"},
        {"ect_weight": 0, "refresh_every": 2, "threshold_momentum": 0.9},
        {"pgtc": False, "ect_weight": 0.3, "temperature": 0.5, "label_views": ["strong"]},
        {"vote": "cluster", "require_agreement": True},
        {"vote": "cluster", "clusters_per_class": 2, "rounds": 1, "epsilon": 0.2},
        {"vote": "cluster", "balance": 0.3},
        {"setting": "partial"},
        {"setting": "partial", "pgtc": False},
        {"setting": "open"},
    ],
    ids=str,
)
def test_every_step_follows_the_formulas(arguments):
    assert_follows_the_formulas(tiny.build(EBPR, **arguments), arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"setting": "open"},
        {"vote": "cluster", "require_agreement": True},
    ],
    ids=str,
)
def test_the_logged_reliable_share_is_the_share_that_trains_on_labels(arguments):
    (step,) = tiny.record(tiny.build(EBPR, **arguments), 1)
    reliable = naive.Thresholds().reliable(step.target.logits, naive_labels(step.target, arguments))
    assert step.logged["train/reliable_share"] == pytest.approx(naive.mean(reliable))


def test_the_papers_reading():
    method = tiny.build(EBPR, **EBPR.PAPER)
    assert_follows_the_formulas(method, {"random_clusters": 128, "vote": "plurality", "label_views": ["weak"]})
    assert isinstance(method.trainer.optimizers[0], torch.optim.Adam)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vote": "majority"}, "vote must be one of"),
        ({"label_views": []}, "label view must be one of"),
        ({"label_views": ["strong2"]}, "label view must be one of"),
        ({"epsilon": 0}, "must be positive"),
        ({"rounds": 0}, "must be positive"),
        ({"refresh_every": 0}, "1 or more"),
        ({"threshold_momentum": -0.1}, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny.build(EBPR, **arguments)
