import pytest
import torch
import torch.nn.functional as F

from sfda_lightning.functional import teaching
from sfda_lightning.functional.consensus import Votes, consensus
from sfda_lightning.functional.teaching import likeness, most_useful, overruled, taught_evidence


def groups(sizes, seed=0, noise=0.15):
    """Unit points around one axis for each group, and their groups."""
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    scatter = torch.randn(len(truth), 16, generator=torch.Generator().manual_seed(seed))
    return F.normalize(F.one_hot(truth, 16) + noise * scatter), truth


def only(truth, rows):
    return torch.full_like(truth, -1).index_put((torch.tensor(rows),), truth[rows])


def test_one_label_s_evidence_by_hand():
    points, even = torch.tensor([[1.0, 0], [1, 0], [0, 1], [-1, 0]]), torch.full((4, 2), 0.5)
    found = taught_evidence(torch.zeros(4, 2), even, points, torch.tensor([1, -1, -1, -1])) - even.log()
    lean = 12 * torch.tensor([-0.15, 0.85]) / 1.3
    assert torch.allclose(found, torch.tensor([1, 1, 1 / 32, 0])[:, None] * lean, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sureness", [3, 1000])
def test_a_few_labels_overrule_witnesses_that_agree_and_are_sure(seed, sureness):
    points, truth = groups([30, 30, 30], seed)
    swapped = sureness * F.one_hot(torch.tensor([1, 0, 2])[truth]).float()
    witnesses = swapped, None, points, Votes(swapped, torch.zeros(90))
    assert (consensus(*witnesses).labels.argmax(1) == truth).sum() == 30
    agreed = consensus(*witnesses, given=(given := only(truth, [0, 1, 2, 30, 31, 32])))
    assert agreed.labels.argmax(1).equal(truth)
    assert agreed.labels[given >= 0].equal(F.one_hot(truth[given >= 0], 3).float())
    assert not agreed.doubt[given >= 0].any()


def test_one_wrong_label_among_right_ones_changes_only_its_own_image():
    points, truth = groups([30, 30, 30])
    given = only(truth, [0, 1, 2, 3, 30, 60]).index_fill(0, torch.tensor(0), 2)
    found = consensus(3 * F.one_hot(truth).float(), None, points, given=given).labels.argmax(1)
    assert (found != truth).nonzero().tolist() == [[0]]


def test_labels_keep_their_classes_where_some_classes_are_ruled_out():
    points, truth = groups([20, 20])
    truth, allowed = torch.tensor([3, 1])[truth], torch.tensor([False, True, False, True])
    agreed = consensus(torch.zeros(40, 4), None, points, allowed=allowed, given=only(truth, [0, 1, 20, 21]))
    assert agreed.labels.argmax(1).equal(truth)


def test_labels_say_which_images_are_unknown():
    points, truth = groups([20, 20, 20])
    logits = 9 * F.one_hot(truth % 2).float()  # the third group passes for the first
    assert consensus(logits, None, points, open_set=True).known.all()
    agreed = consensus(logits, None, points, open_set=True, given=only(truth, [0, 40, 41, 42]))
    assert agreed.known.equal(truth < 2)


def test_hard_decisions_follow_the_labels_and_stay_elsewhere():
    points, truth = groups([20, 20, 20])
    assert overruled(truth.clamp(min=1), 3, likeness(points), only(truth, [0, 1])).equal(truth)
    assert overruled(truth, 3, likeness(points), torch.full_like(truth, -1)).equal(truth)


def test_the_choice_is_the_naive_greedy_one():
    points, _ = groups([10, 20, 10], noise=0.4)
    doubt, everything = torch.rand(40, generator=torch.Generator().manual_seed(1)), torch.ones(40, dtype=torch.bool)
    cosines, expected = points @ points.T, []

    def covered(rows):
        return float(doubt @ cosines[rows].amax(0).clamp(min=cosines.mean()))

    for _ in range(6):
        expected.append(max(range(40), key=lambda row: covered([*expected, row])))
    assert most_useful(points, doubt, everything, ~everything, 6).tolist() == expected


@pytest.mark.parametrize("sample", [3000, 40])
def test_it_asks_about_each_doubted_group_that_has_no_label_yet(monkeypatch, sample):
    monkeypatch.setattr(teaching, "SAMPLE", sample)
    points, truth = groups([200, 30, 20, 30], noise=0.05)
    taught, doubt = torch.arange(280) == 279, torch.tensor([0.001, 0.9, 0.9, 0.9])[truth]
    assert sorted(truth[most_useful(points, doubt, ~taught, taught, 2)].tolist()) == [1, 2]


@pytest.mark.parametrize("free", [0, 1, 5])
def test_it_asks_once_about_each_free_image_even_with_no_doubt(free):
    free_rows = torch.arange(8) < free
    chosen = most_useful(F.normalize(torch.ones(8, 4)), torch.zeros(8), free_rows, ~free_rows, 30)
    assert sorted(chosen.tolist()) == list(range(free))
