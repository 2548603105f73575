import math

import pytest
import torch
from torch.testing import assert_close

from sfda_lightning.functional import losses
from tests.functional import naive
from tests.functional.naive import randn

seeds = pytest.mark.parametrize("seed", range(3))


def test_entropy_and_diversity_by_hand():
    logits = torch.tensor([[0.5, 0.5], [0.25, 0.75]]).log()
    assert losses.entropy(logits).tolist() == pytest.approx([0.693147, 0.562335], abs=1e-6)
    assert losses.diversity(logits) == pytest.approx(0.375 * math.log(0.375) + 0.625 * math.log(0.625))


@seeds
def test_entropy_and_diversity(seed):
    logits = 3 * randn(7, 5, seed=seed)
    p = naive.softmax(logits)
    assert_close(losses.entropy(logits), torch.stack([naive.entropy(row) for row in p]))
    assert_close(losses.diversity(logits), -naive.entropy(naive.mean(p)))


def test_a_probability_of_zero_leaves_information_maximisation_finite():
    logits = torch.tensor([[1e4, 0, -1e4], [0, 1e4, -1e4]], requires_grad=True)
    loss = losses.entropy(logits).mean() + losses.diversity(logits)
    loss.backward()
    assert loss.item() == pytest.approx(-math.log(2))
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("selected", [[], [3], [0, 2, 5]])
def test_masked_cross_entropy_is_the_mean_over_the_selection(selected):
    logits, labels = randn(6, 4).requires_grad_(), torch.tensor([0, 1, 2, 3, 1, 0])
    loss = losses.masked_cross_entropy(logits, labels, torch.tensor([i in selected for i in range(6)]))
    assert_close(loss, naive.mean([naive.cross_entropy(logits[i], labels[i]) for i in selected]))
    loss.backward()
    assert logits.grad.any(1).nonzero().flatten().tolist() == selected


def test_attraction_and_dispersion_by_hand():
    p = torch.tensor([[1, 0], [0.5, 0.5], [0.2, 0.8]])
    neighbours = torch.tensor([[0.9, 0.1], [0.6, 0.4]]).expand(3, 2, 2)
    assert losses.attraction(p, neighbours).tolist() == pytest.approx([-1.5, -1, -0.7])
    assert losses.dispersion(p) == pytest.approx(2 * (0.5 + 0.2 + 0.5) / 3)


@seeds
def test_attraction_and_dispersion(seed):
    p, nearby = naive.softmax(randn(6, 4, seed=seed)), naive.softmax(randn(6, 3, 4, seed=seed + 10))
    assert_close(losses.attraction(p, nearby), torch.stack([-sum(p[i] @ s for s in nearby[i]) for i in range(6)]))
    assert_close(losses.dispersion(p), naive.dispersion(p))


def test_class_relationships_by_hand():
    weight = torch.tensor([[2.0, 0], [3, 4], [-1, 0]])
    expected = torch.tensor([[1, 0.6, -1], [0.6, 1, -0.6], [-1, -0.6, 1]])
    assert_close(losses.class_relationships(weight), expected)
    assert_close(losses.class_relationships(weight, inter_weight=0), torch.eye(3))


@pytest.mark.parametrize(("inter", "coefficient"), [(1, None), (0.5, None), (1, -0.1), (2, 0.1), (1, 0.0)])
def test_class_relationships(inter, coefficient):
    weight = randn(5, 7)
    expected = naive.relationships(weight, inter, coefficient)
    assert_close(losses.class_relationships(weight, inter, coefficient), expected)


@pytest.mark.parametrize("queued", [None, 0, 1, 9])
def test_info_nce(queued):
    queries, positives = randn(5, 4), randn(5, 4, seed=1)
    queue = None if queued is None else randn(queued, 4, seed=2)
    expected = []
    for i, query in enumerate(queries):
        negatives = [positives[j] for j in range(5) if j != i] if queue is None else queue
        expected.append(naive.contrast(query @ positives[i], [query @ negative for negative in negatives], 0.14))
    assert_close(losses.info_nce(queries, positives, queue, 0.14), naive.mean(expected))


def test_nt_xent_by_hand():
    # Each view has a cosine of 1 with its twin, and of 0 with both views of the other image.
    loss = losses.nt_xent(torch.eye(2), 3 * torch.eye(2), torch.tensor([True, True]), 0.5)
    assert loss == pytest.approx(math.log(1 + 2 * math.exp(-2)))


@pytest.mark.parametrize("hard", [[1, 4], [0, 2, 3], [0, 1, 2, 3, 4, 5]])
def test_nt_xent_and_its_gradient_see_the_selection_alone(hard):
    views = first, second = randn(6, 5).requires_grad_(), randn(6, 5, seed=1).requires_grad_()
    loss = losses.nt_xent(first, second, torch.tensor([i in hard for i in range(6)]), 0.1)
    expected = naive.nt_xent(first[hard], second[hard], 0.1)
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, views), torch.autograd.grad(expected, views))


@pytest.mark.parametrize("hard", [[], [2]])
def test_nt_xent_of_fewer_than_two_images_is_zero_with_no_gradient(hard):
    views = randn(2, 6, 5).float().requires_grad_()
    loss = losses.nt_xent(*views, torch.tensor([i in hard for i in range(6)]), 0.1)
    loss.backward()
    assert loss.item() == pytest.approx(0, abs=1e-6)
    assert_close(views.grad, torch.zeros_like(views))


def test_reciprocal_attraction_by_hand():
    stored = torch.tensor([[1.0, 0], [0.5, 0.5], [0, 1], [0.25, 0.75]])
    near, further = torch.tensor([[1, 2]]), torch.tensor([[[0, 3], [1, 3]]])  # only row 1 has row 0 as a neighbour
    pull = losses.reciprocal_attraction(torch.tensor([[0.8, 0.2]]), stored, torch.tensor([0]), near, further, 0.1)
    assert pull.tolist() == pytest.approx([-(0.5 + 0.1 * 0.2 + 0.1 * (0.8 + 0.35 + 0.5 + 0.35))])


def test_info_nce_leaves_out_the_excluded_negatives():
    queries, positives, negatives = randn(3, 4).requires_grad_(), randn(3, 4, seed=1), randn(2, 4, seed=2)
    excluded = torch.tensor([[False, False], [True, False], [True, True]])
    loss = losses.info_nce(queries, positives, negatives, 0.5, excluded)
    rows = zip(queries, positives, excluded, strict=True)
    expected = naive.mean([naive.contrast(query @ key, negatives[~out] @ query, 0.5) for query, key, out in rows])
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(each, queries) for each in (loss, expected)))
