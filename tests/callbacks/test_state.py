import pytest

from sfda_lightning import EBPR, SHOT
from sfda_lightning.callbacks import Reader
from tests.methods import tiny


class Refreshes(Reader):
    role = "refreshes"

    def reset(self, method):
        super().reset(method)
        self.steps = []

    def refresh(self, target, method):
        self.steps.append(method.global_step)


def test_readers_refresh_each_epoch_at_their_interval_or_often_enough():
    readers = Refreshes(), Refreshes(every=5), Refreshes(at_least=4)
    for number, reader in enumerate(readers):
        reader.role = f"reader{number}"
    tiny.fit(tiny.build(SHOT, label_weight=0), 2 * tiny.EPOCH, readers)
    assert [reader.steps for reader in readers] == [[0, 6], [0, 5, 10], [0, 3, 6, 9]]


@pytest.mark.parametrize("pgtc", [True, False])
def test_ebpr_relabels_ten_times_in_a_short_run_and_each_epoch_in_a_long_one(pgtc):
    method = tiny.fit(tiny.build(EBPR, pgtc=pgtc))
    for total, due in ((19, True), (20, False), (600, False)):  # one step after a refresh
        method.total_steps = total
        assert (method.labels.is_due(method), method.threshold.is_due(method)) == (due, due)
