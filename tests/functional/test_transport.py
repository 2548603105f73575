import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sfda_lightning.functional import transport
from tests.functional import naive

CLASSES = 3
EQUAL = torch.full((4 * CLASSES,), 1 / (4 * CLASSES), dtype=torch.float64)
UNEQUAL = torch.arange(1, 13, dtype=torch.float64) / 78
seeds = pytest.mark.parametrize("seed", range(3))


def problem(seed, images=60):
    features, logits = naive.blobs(images, CLASSES, seed)
    f, p = F.normalize(features), naive.softmax(logits)
    return f, p, naive.starting_rows(f, p, range(CLASSES))


def plan(f, rows, masses, epsilon, balance):
    cost, _ = transport.transport_cost(f.float(), rows.float(), epsilon)
    potentials = transport.cluster_potentials(cost, masses.float(), epsilon, balance)
    return ((potentials - cost) / epsilon).softmax(1).double() / len(f)


@pytest.mark.parametrize("images", [4, 20, 60, 65])
def test_initial_rows(images):
    f, p, rows = problem(0, images)
    assert_close(transport.initial_rows(f, p, 4), rows)


def test_fewer_images_than_rows_still_give_unit_rows():
    f, p, _ = problem(0)
    assert_close(transport.initial_rows(f[:2], p[:2], 4).norm(dim=1), torch.ones_like(EQUAL))


@seeds
def test_the_cost_is_scores_scaled_by_energy(seed):
    f, _, rows = problem(seed)
    cost, mean_energy = transport.transport_cost(f, rows, 0.05)
    expected = naive.cost(f, rows, 0.05)
    assert_close(cost, expected - expected.amin(1, keepdim=True))
    assert_close(mean_energy, naive.energies(f, rows, 0.05).mean())


@pytest.mark.parametrize("masses", [EQUAL, UNEQUAL])
@pytest.mark.parametrize(("epsilon", "balance"), [(0.05, 0.05), (0.05, 0.5), (0.2, 0.05), (0.05, math.inf)])
def test_the_plan_is_sinkhorns(masses, epsilon, balance):
    f, _, rows = problem(0)
    expected, _ = naive.sinkhorn(naive.cost(f, rows, epsilon), masses, epsilon, balance)
    assert_close(len(f) * plan(f, rows, masses, epsilon, balance), len(f) * expected, atol=0.01, rtol=0)


@seeds
def test_clusters_have_equal_masses_only_at_infinite_weight(seed):
    f, _, rows = problem(seed)
    assert_close(plan(f, rows, EQUAL, 0.05, math.inf).sum(0), EQUAL, atol=0, rtol=0.01)
    assert (plan(f, rows, EQUAL, 0.05, 0.05).sum(0) / EQUAL).max() > 1.1


def test_a_row_far_from_every_image_gets_its_mass_or_an_error():
    f = F.normalize(torch.tensor([1.0, 0, 0]) + 0.3 * naive.randn(20, 3))
    rows, halves = torch.tensor([[1.0, 0, 0], [-1, 0, 0]]), torch.tensor([0.5, 0.5]).double()
    assert_close(plan(f, rows, halves, 0.05, math.inf).sum(0), halves, atol=0.01, rtol=0)
    with pytest.raises(ValueError, match="Raise epsilon"):
        plan(f, rows, halves, 0.01, math.inf)


@seeds
@pytest.mark.parametrize("rounds", [1, 3])
def test_clusters(seed, rounds):
    f, _, rows = problem(seed)
    found = transport.transport_clusters(f.float(), f.float(), rows.float(), EQUAL.float(), rounds=rounds)
    assert found.tolist() == naive.clusters(f, rows, rounds=rounds)


def test_an_empty_cluster_keeps_its_row():
    f, _, rows = problem(0)
    rows[0] = -naive.unit(f.mean(0))
    assert 0 not in naive.clusters(f[:6], rows, rounds=1)
    found = transport.transport_clusters(f.float(), f[:6].float(), rows.float(), EQUAL.float())
    assert found.tolist() == naive.clusters(f[:6], rows, others=f)


@seeds
def test_a_head_fitted_on_a_sample_assigns_all_images_in_chunks(seed, monkeypatch):
    monkeypatch.setattr("sfda_lightning.functional.chunks.ROWS", 2)
    f, _, rows = problem(seed, images=151)
    found = transport.transport_clusters(f.float(), f[::3].float(), rows.float(), EQUAL.float())
    assert found.tolist() == naive.clusters(f[::3], rows, others=f)


@seeds
def test_rebalance(seed):
    _, p, _ = problem(seed)
    before = p.clone()
    assert_close(transport.rebalance(p, torch.ones(CLASSES).double() / CLASSES), naive.rebalanced(p))
    assert_close(transport.rebalance(p, p.mean(0)), before)


def test_rebalance_survives_a_class_of_no_probability():
    q = transport.rebalance(torch.tensor([[1.0, 0, 0], [0, 1, 0]]), torch.ones(3) / 3)
    assert_close(q.sum(1), torch.ones(2))
    assert q.argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("rule", "labels"), [("plurality", [0, 0, 0, 0, 0, 1]), ("cluster", [1] * 6), ("product", [1, 1, 0, 1, 1, 1])]
)
def test_votes_by_hand(rule, labels):
    # The first cluster's mean is (0.4, 0.6), though three of its five images prefer class 0.
    first = torch.tensor([0.55, 0.55, 0.8, 0.05, 0.05, 0.3])
    q = torch.stack([first, 1 - first], dim=1)
    assert transport.vote(q, torch.tensor([0, 0, 0, 0, 0, 2]), rule).tolist() == labels


@pytest.mark.parametrize("rule", ["product", "cluster", "plurality"])
def test_votes(rule):
    _, q, _ = problem(0)
    clusters, before = torch.arange(len(q)) % 7, q.clone()
    assert transport.vote(q, clusters, rule).tolist() == naive.vote(before, clusters.tolist(), rule)
    assert_close(q, before)


@seeds
def test_whitening_keeps_the_angles_of_the_exact_axes(seed):
    f, _, _ = problem(seed)
    found, expected = transport.whitened(f.float(), f.float()), naive.whitened(f).float()
    assert_close(found @ found.T, expected @ expected.T, atol=1e-4, rtol=0)


def test_whitening_survives_images_that_are_all_alike():
    assert transport.whitened(torch.ones(5, 3).half(), torch.ones(5, 3).half()).isfinite().all()


@seeds
@pytest.mark.parametrize("hops", [1, 3])
def test_the_vote_through_the_plan(seed, hops, monkeypatch):
    monkeypatch.setattr("sfda_lightning.functional.chunks.ROWS", 7)
    (f, p, rows), prior = problem(seed), torch.tensor([0.5, 0.3, 0.2])
    fitted = transport.transport_plan(f.float(), rows.float(), EQUAL.float())
    found = transport.vote_through_plan(p.float(), f.float(), torch.arange(len(f)), fitted, prior, hops)
    assert_close(
        found.double(), naive.vote_through(naive.plan_rows(f, rows), p, prior.double(), hops), atol=1e-3, rtol=0
    )
