import math

import pytest
import torch
from torch.testing import assert_close

from sfda_lightning.callbacks import EnergyThreshold
from tests.functional import naive
from tests.methods import tiny


def refresh(threshold, logits, classes):
    threshold.refresh(tiny.target(logits, logits, labels=torch.tensor(classes)))
    threshold.refreshed_at = 0
    return threshold.reliable.tolist()


def test_the_images_energies_by_hand():
    # The logits' mean is 0, and the rows of their exponentials sum to 8.25, 2 and 2.25.
    logits, threshold = torch.tensor([[8, 1 / 4], [1, 1], [1 / 4, 2]]).log(), EnergyThreshold()
    overall, first, second = math.log(8.25 * 2 * 2.25) / 3, math.log(8.25 * 2) / 2, math.log(2.25)
    assert refresh(threshold, logits, [0, 0, 1]) == [True, False, True]
    assert threshold.thresholds.tolist() == pytest.approx([0.85 * overall, 0.85 * overall * second / first])


def test_a_class_with_no_image_has_the_mean_energy():
    refresh(threshold := EnergyThreshold(), naive.randn(6, 3), [0, 0, 0, 2, 2, 2])
    assert_close(threshold.class_energies[1], threshold.global_energy)


def test_the_logits_energies_by_hand():
    # The logits' mean is 0. The rows of their exponentials sum to 8.25, 2 and 2.25, and the columns to 9.25 and 3.25.
    logits = torch.tensor([[8, 1 / 4], [1, 1], [1 / 4, 2]]).log()
    overall, threshold = math.log(8.25 * 2 * 2.25) / 3, EnergyThreshold(0.5, 1, "logits")
    lowest = overall * math.log(3.25) / math.log(9.25)
    assert refresh(threshold, logits, [0, 0, 1]) == [True, False, True]
    assert {name: float(value) for name, value in threshold.summary().items()} == pytest.approx(
        {
            "reliable_share": 2 / 3,
            "global_threshold": overall,
            "mean_class_threshold": (overall + lowest) / 2,
            "lowest_class_threshold": lowest,
        }
    )
    assert refresh(EnergyThreshold(0.5, 1, "logits"), logits, [0, 1, 0]) == [True, True, False]


@pytest.mark.parametrize("arguments", [(), (0,), (0.9,), (0.5, 1, "logits")])
@pytest.mark.parametrize("offset", [0, -10.5, 30])
def test_the_thresholds_are_moving_averages_that_ignore_an_offset(arguments, offset):
    threshold, expected, labels = EnergyThreshold(*arguments), naive.Thresholds(*arguments), [0, 1, 2, 3] * 10
    for seed in range(3):
        logits = (2 + seed / 2) * naive.randn(40, 4, seed=seed) + torch.arange(4)
        assert refresh(threshold, logits + offset, labels) == expected.reliable(logits, labels)
        assert_close(threshold.global_energy, expected.overall.float())
        assert_close(threshold.class_energies, expected.by_class.float())
