"""The consensus labels, on worked examples, against a naive oracle, and on synthetic targets."""

import math

import pytest
import torch
import torch.nn.functional as F

from sfda_lightning.functional import consensus as module
from sfda_lightning.functional.consensus import (
    Votes,
    consensus,
    nearest_others,
    refine,
    support_for_order,
    swapped_pairs,
)

K = 8


def target(seed=0, classes=range(K), each=20, source=2.5):
    """True labels, a noisy source model's logits, embeddings in tight groups, and noisy votes."""
    torch.manual_seed(seed)
    truth = torch.tensor(list(classes)).repeat_interleave(each)
    hot = F.one_hot(truth, K).float()
    embeddings = 1 + 2 * hot + 0.2 * torch.randn_like(hot)
    votes = Votes(6 * hot + 1.5 * torch.randn_like(hot), torch.zeros(len(truth)))
    return truth, source * hot + torch.randn_like(hot), embeddings, votes


def accuracy(scores, truth):
    return (scores.argmax(1) == truth).float().mean()


def test_a_round_matches_a_naive_one(monkeypatch):
    monkeypatch.setattr(module, "ROUNDS", 1)
    torch.manual_seed(0)
    evidence, points = torch.randn(12, 3).double(), F.normalize(torch.randn(12, 4).double() + 2)
    q, neighbours = evidence.softmax(1), nearest_others(points)
    cosines, masses = torch.zeros_like(q), torch.zeros_like(q)
    for i in range(12):
        for k in range(3):
            total = sum(q[j, k] * points[j] for j in range(12) if j != i)
            cosines[i, k] = points[i] @ total / (total @ total + 0.25).sqrt()
            masses[i, k] = sum(q[j, k] for j in range(12) if j != i)
    cosines = (masses * cosines + (q * cosines).sum() / 12) / (masses + 1)
    support = 45 * cosines + 6 * q[neighbours].mean(1) + 0.6 * (q.mean(0) + 1e-4).log()
    expected = (evidence + (q * masses).sum(1, keepdim=True) / 10 * support).softmax(1)
    torch.testing.assert_close(refine(evidence, points, neighbours), expected)


@pytest.mark.parametrize("chunk", [7, 1024])
def test_neighbours_match_the_full_matrix(chunk, monkeypatch):
    monkeypatch.setattr("sfda_lightning.functional.clustering.ROWS", 8 * chunk)
    points = torch.randn(30, 5, generator=torch.Generator().manual_seed(0))
    assert torch.equal(nearest_others(points), (points @ points.T).fill_diagonal_(-math.inf).topk(3).indices)


def test_a_large_target_finds_neighbours_in_a_sample(monkeypatch):
    monkeypatch.setattr("sfda_lightning.functional.clustering.CANDIDATES", 80)
    truth, _, embeddings, _ = target()
    neighbours = nearest_others(F.normalize(embeddings))
    assert len(neighbours.unique()) <= 80 and (truth[neighbours] == truth[:, None]).all()
    assert (neighbours != torch.arange(len(truth))[:, None]).all()


def test_support_for_order_by_hand():
    source = torch.tensor([[1.0, 0.0]] * 3)  # three images weigh 1/2; the two ranks are 3/4 and 1/4
    assert support_for_order(source, source) == pytest.approx(math.log(0.1 + 4.5 * 0.75**4) / 2)
    assert support_for_order(source, -source) == pytest.approx(math.log(0.1 + 4.5 * 0.25**4) / 2)


def test_only_a_mutual_confusion_is_a_swap():
    names, source = torch.eye(4).repeat(3, 1), torch.eye(4)[[1, 0, 3, 3]].repeat(3, 1)
    assert swapped_pairs(source, names).tolist() == [1, 0, 2, 3]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("classes", [range(K), [1, 4], [3]])
def test_together_the_witnesses_beat_each_alone(seed, classes):
    truth, logits, embeddings, votes = target(seed, classes)
    verdict = consensus(logits, None, embeddings, votes)
    assert accuracy(verdict.labels, truth) == 1
    assert verdict.known.all() and verdict.names_set_aside is None and (verdict.swapped == -1).all()
    assert accuracy(consensus(logits, None, embeddings).labels, truth) >= accuracy(logits, truth)


def test_useless_names_give_the_labels_of_no_names():
    _, logits, embeddings, votes = target()
    meaningless, rotated = (
        Votes(torch.randn_like(logits), votes.generic + 3),
        votes._replace(names=votes.names.roll(1, 1)),
    )
    for reason, bad in {"meaningless": meaningless, "contradicted": rotated}.items():
        verdict = consensus(logits, None, embeddings, bad)
        assert verdict.names_set_aside == reason
        assert torch.equal(verdict.labels, consensus(logits, None, embeddings).labels)


def test_two_swapped_names_are_named_and_the_rest_kept():
    truth, logits, embeddings, votes = target()
    votes = votes._replace(names=votes.names[:, [0, 1, 5, 3, 4, 2, 6, 7]])
    verdict = consensus(logits, None, embeddings, votes)
    assert verdict.names_set_aside is None and verdict.swapped.tolist() == [-1, -1, 5, -1, -1, 2, -1, -1]
    assert accuracy(verdict.labels, truth) == 1


def test_the_more_confident_reading_leads():
    truth, logits, embeddings, _ = target()
    poor = torch.randn_like(logits) / 2
    for readings in (logits, poor), (poor, logits):
        assert accuracy(consensus(*readings, embeddings).labels, truth) == 1


@pytest.mark.parametrize("classes", [[2], [1, 4, 6]])
def test_an_absent_class_gets_nothing_whatever_the_names_say(classes):
    truth, logits, embeddings, votes = target(classes=classes)
    prior = truth.bincount(minlength=K) / len(truth)
    votes.names[:, 0] = 50
    labels = consensus(logits.masked_fill(prior == 0, -1e4), None, embeddings, votes, prior=prior).labels
    assert accuracy(labels, truth) == 1 and not labels[:, prior == 0].any()


@pytest.mark.parametrize("with_names", [True, False])
def test_unknown_images_are_found_and_none_are_invented(with_names):
    truth, logits, embeddings, votes = target(source=5)
    votes = Votes(votes.names[:, :6], votes.generic + 1.5) if with_names else None
    known = consensus(
        logits[:, :6] * torch.where(truth < 6, 1, 0.5)[:, None], None, embeddings, votes, open_set=True
    ).known
    assert (known == (truth < 6)).float().mean() > 0.95
    votes = votes and Votes(*(each[:120] for each in votes))
    assert consensus(logits[:120, :6], None, embeddings[:120], votes, open_set=True).known.all()


@pytest.mark.parametrize("open_set", [False, True])
@pytest.mark.parametrize("fill", [torch.randn, torch.ones, torch.zeros])
@pytest.mark.parametrize(("images", "classes"), [(1, 2), (2, 2), (2, 50), (40, 2)])
def test_tiny_and_duplicate_targets_give_probabilities(images, classes, fill, open_set):
    torch.manual_seed(0)
    logits, embeddings = fill(images, classes).bfloat16(), fill(images, 3)
    for votes in None, Votes(fill(images, classes) + 5, torch.zeros(images)):
        labels = consensus(logits, logits, embeddings, votes, features=fill(images, 2), open_set=open_set).labels
        torch.testing.assert_close(labels.sum(1), torch.ones(images))


def test_labels_depend_on_neither_chance_nor_autocast_nor_order():
    _, logits, embeddings, votes = target(source=1)
    state, expected = torch.get_rng_state(), consensus(logits, None, embeddings, votes).labels
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(consensus(logits, None, embeddings, votes).labels, expected)
    assert torch.equal(torch.get_rng_state(), state)
    flipped = consensus(logits.flip(0, 1), None, 3 * embeddings.flip(0), Votes(votes.names.flip(0, 1), votes.generic))
    torch.testing.assert_close(flipped.labels.flip(0, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("open_set", [False, True])
def test_working_in_chunks_changes_nothing_and_leaves_the_inputs(open_set, monkeypatch):
    truth, logits, embeddings, votes = target()
    votes.generic[truth == 7], logits[truth == 7] = 20, 0  # unknown images
    inputs, kept = (logits, 2 * logits, embeddings, votes), (logits.clone(), embeddings.clone())
    options = {
        "features": logits,
        "open_set": open_set,
        "given": truth.where(torch.arange(len(truth)) % 50 == 1, -1).where(truth < 7, -1),
    }
    whole = consensus(*inputs, **options)
    monkeypatch.setattr("sfda_lightning.functional.chunks.ROWS", 7)
    chunked = consensus(*inputs, **options)
    assert whole.known.all() != open_set
    torch.testing.assert_close(
        chunked._replace(names_set_aside=0), whole._replace(names_set_aside=0), atol=1e-4, rtol=0
    )
    torch.testing.assert_close((logits, embeddings), kept, atol=0, rtol=0)
