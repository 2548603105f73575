import pytest
import torch

from sfda_lightning import SHOT
from tests.functional import naive
from tests.methods import tiny


@pytest.mark.parametrize("setting", ["closed", "partial", "open"])
def test_scores_cover_the_labelled_images_in_uneven_batches(setting):
    with torch.no_grad():
        logits = tiny.model()(tiny.centre_crops()).double()
    known, _ = naive.census(logits, setting)
    decided = [k if is_known else tiny.CLASSES for k, is_known in zip(naive.predictions(logits), known, strict=True)]
    labels = [-1 if i < 5 else decided[i] if i % 3 else i % 2 for i in range(tiny.IMAGES)]
    if setting == "open":
        labels[5:9] = [tiny.CLASSES] * 4

    method = tiny.build(SHOT, setting=setting)
    (found,) = tiny.trainer().test(method, tiny.data(torch.tensor(labels), batch_size=20), verbose=False)

    right = {k: [decided[i] == k for i, label in enumerate(labels) if label == k] for k in sorted(set(labels) - {-1})}
    recalls = [naive.mean(hits) for hits in right.values()]
    expected = {"accuracy": sum(map(sum, right.values())) / 43, "mean_class_accuracy": naive.mean(recalls)}
    if setting == "open":
        star, unknown = naive.mean(recalls[:-1]), recalls[-1]
        hos = 2 * star * unknown / (star + unknown)
        expected |= {"os": naive.mean(recalls), "os_star": star, "unknown": unknown, "hos": hos}
    assert {name: found[f"test/{name}"] for name in expected} == pytest.approx(expected)
    names = [*"abcd", "(unknown)"]
    assert method.evaluation.per_class == pytest.approx({names[k]: naive.mean(hits) for k, hits in right.items()})
