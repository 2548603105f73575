from dataclasses import FrozenInstanceError

import pytest

from sfda_lightning import EBPR, SHOT
from sfda_lightning.callbacks import PseudoLabels, Reader
from sfda_lightning.testing.toys import AfterStep
from tests.methods import tiny
from tests.toy_guide import toy_guide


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
        assert method.labels.is_due(method.clock._replace(total_steps=total)) == due


def test_the_threshold_and_an_open_sets_census_follow_a_users_labels():
    seen = []
    note = AfterStep(lambda method: seen.append((method.threshold.refreshed_at, method.census.refreshed_at)))
    tiny.fit(tiny.build(EBPR, setting="open"), 7, [PseudoLabels(every=4), note])
    assert seen == [(0, 0)] * 4 + [(4, 4)] * 2 + [(4, 6)]


def test_a_users_reader_gets_the_whole_description_and_cannot_change_it():
    class Keeps(Reader):
        role = "keeps"

        def refresh(self, target, method):
            self.seen = target

    method = tiny.fit(tiny.build(SHOT, guide=toy_guide(), prior={"a": 1, "c": 3}), 1, [reader := Keeps()])
    assert reader.seen.guided and reader.seen.uneven and reader.seen.prior.tolist() == [0.25, 0, 0.75, 0]
    assert reader.seen.labels.equal(method.labels.labels)
    with pytest.raises(FrozenInstanceError):
        reader.seen.uneven = False
