from functools import partial

import pytest
import torch

from sfda_lightning.callbacks import CentroidLabels, Prototypes, PseudoLabels, TransportLabels
from tests.functional import naive
from tests.methods import tiny

seeds = pytest.mark.parametrize("seed", range(3))


def refreshed(labels, features, logits):
    labels.refresh(tiny.target(features, logits))
    return labels.labels.tolist()


def test_plain_labels_are_the_predictions():
    features, logits = naive.blobs(tiny.IMAGES, tiny.CLASSES)
    assert refreshed(PseudoLabels(), features, logits) == naive.predictions(logits)


@seeds
def test_shots_labels_append_a_one_and_crcos_do_not(seed):
    features, logits = naive.blobs(tiny.IMAGES, tiny.CLASSES, seed)
    features, p = features * naive.randn(tiny.IMAGES, 1).exp() / 4, naive.softmax(logits)
    prototypes = naive.centroids(features, p)
    appended, plain = naive.centroid_labels(features, p), [naive.nearest(feature, prototypes) for feature in features]
    assert appended != plain
    assert refreshed(CentroidLabels(), features, logits) == appended
    assert refreshed(Prototypes(), features, logits) == plain


@seeds
@pytest.mark.parametrize("rule", ["product", "cluster", "plurality"])
def test_transport_labels(seed, rule):
    features, logits = naive.blobs(tiny.IMAGES, tiny.CLASSES, seed)
    expected = naive.transport_labels(features, naive.softmax(logits), rule=rule)
    assert expected != naive.predictions(logits)
    labeller = TransportLabels(vote=rule, features="bottleneck", clusters_per_class=4, epsilon=0.05)
    assert refreshed(labeller, features, logits) == expected


def test_a_head_fitted_on_a_sample_labels_every_image(monkeypatch):
    import ot

    solve, shapes = ot.unbalanced.sinkhorn_unbalanced, set()

    def watched(images, clusters, cost, *arguments, **options):
        shapes.add(cost.shape)
        return solve(images, clusters, cost, *arguments, **options)

    monkeypatch.setattr(ot.unbalanced, "sinkhorn_unbalanced", watched)
    truth = torch.arange(tiny.IMAGES) * tiny.CLASSES // tiny.IMAGES  # sorted by class, as folders are
    features = torch.eye(tiny.CLASSES)[truth] + 0.05 * naive.randn(tiny.IMAGES, tiny.CLASSES)
    logits = 2 * features
    logits[5] = torch.tensor([1, 1.1, 0, 0])
    assert refreshed(TransportLabels(sample_size=32), features, logits) == truth.tolist()
    assert shapes == {(32, 6 * tiny.CLASSES)}


@pytest.mark.parametrize("kind", [PseudoLabels, CentroidLabels, Prototypes, partial(TransportLabels, vote="product")])
def test_a_partial_set_gives_no_image_to_a_rarely_predicted_class(kind):
    truth = torch.tensor([0] * 19 + [1] * 10 + [3] * 19)
    features = torch.eye(tiny.CLASSES)[truth] + 0.05 * naive.randn(tiny.IMAGES, tiny.CLASSES)
    target, labeller = tiny.target(features, 5 * features, setting="partial"), kind()
    labeller.refresh(tiny.census_of(target).fill(target))
    labels = labeller.labels.tolist()
    assert set(labels) == {0, 3}
    assert labels[:19] + labels[29:] == [0] * 19 + [3] * 19


def test_the_vote_through_the_plan_keeps_a_small_class_of_a_partial_set_and_drops_stray_predictions():
    truth = torch.tensor([0] * 19 + [1] * 10 + [3] * 19)
    features = torch.eye(tiny.CLASSES)[truth] + 0.05 * naive.randn(tiny.IMAGES, tiny.CLASSES)
    logits = 5 * features
    logits[[0, 30, 31], 2] = 6
    target, labeller = tiny.target(features, logits, setting="partial"), TransportLabels()
    labeller.refresh(tiny.census_of(target).fill(target))
    assert labeller.labels.equal(truth)


@pytest.mark.parametrize("gap", range(10, 110, 6))
def test_a_partial_set_is_labelled_however_sure_the_model_is(gap):
    truth = torch.arange(tiny.IMAGES) % 2
    features = torch.eye(tiny.CLASSES)[truth] + 0.05 * naive.randn(tiny.IMAGES, tiny.CLASSES)
    labeller = TransportLabels()
    labeller.refresh(tiny.target(features, 5 * features - gap * torch.tensor([0, 0, 1, 1]), setting="partial"))
    assert labeller.labels.equal(truth)
