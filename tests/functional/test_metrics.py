import pytest
import torch

from sfda_lightning.functional.metrics import accuracies, class_accuracies, decide


def scores(predictions, labels, classes, open_set=False):
    found = accuracies(torch.tensor(predictions), torch.tensor(labels), classes, open_set)
    return {name: float(value) for name, value in found.items()}


def test_a_class_that_is_predicted_but_absent_does_not_count():
    assert scores([0, 0, 0, 1, 2], [0, 0, 0, 1, 1], 4) == pytest.approx({"accuracy": 0.8, "mean_class_accuracy": 0.75})
    per_class = class_accuracies(torch.tensor([0, 0, 0, 1, 2]), torch.tensor([0, 0, 0, 1, 1]), 4)
    assert per_class.tolist() == pytest.approx([1, 0.5, float("nan"), float("nan")], nan_ok=True)


@pytest.mark.parametrize("seed", range(3))
def test_accuracies(seed):
    predictions, labels = torch.randint(9, (2, 20), generator=torch.Generator().manual_seed(seed)).tolist()
    right = [prediction == label for prediction, label in zip(predictions, labels, strict=True)]
    recalls = [sum(right[i] for i in range(20) if labels[i] == k) / labels.count(k) for k in set(labels)]
    expected = {"accuracy": sum(right) / 20, "mean_class_accuracy": sum(recalls) / len(recalls)}
    assert scores(predictions, labels, 9) == pytest.approx(expected)


def test_open_set_scores_by_hand():
    # Class 0 has 1 of 1, class 1 has 1 of 2, class 2 is absent, and the unknown class has 1 of 4.
    found = scores([0, 1, 3, 3, 0, 1, 2], [0, 1, 1, 3, 3, 3, 3], 3, open_set=True)
    expected = {"accuracy": 3 / 7, "os": 1.75 / 3, "os_star": 0.75, "unknown": 0.25, "hos": 0.375}
    assert found == pytest.approx(expected | {"mean_class_accuracy": 1.75 / 3})


@pytest.mark.parametrize("predictions", [[0, 1, 0], [2, 2, 2], [1, 0, 0]])
def test_hos_is_zero_when_either_side_is(predictions):
    assert scores(predictions, [0, 1, 2], 2, open_set=True)["hos"] == 0


def test_only_an_open_set_calls_the_unsure_images_unknown():
    logits = torch.tensor([[9.0, 0, 0], [0, 0.1, 0], [0, 0, 8], [0.2, 0, 0]])
    assert decide(logits, open_set=False).tolist() == [0, 1, 2, 0]
    assert decide(logits, open_set=True).tolist() == [0, 3, 2, 3]
