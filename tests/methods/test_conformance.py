"""SHOT, and CRCo with its teacher and queues, pass the whole suite. The others pass what their own code can change."""

from functools import partial

import pytest

from examples.own_method import SelfTraining
from sfda_lightning import EBPR, NRC, SHOT, AaD, AdaBN, AdaContrast, Consensus, CRCo, Tent
from sfda_lightning.testing import MethodSuite
from tests.toy_guide import guided


class OwnCodeSuite(MethodSuite):
    """Leaves out what the base class and the loaders do alike for every method."""

    test_resumes_after_a_kill = None  # what is saved and restored is tested in the same process
    test_a_non_finite_loss_leaves_the_last_good_checkpoint = None

    @pytest.mark.parametrize("count", [20, 2])
    def test_trains_on_any_number_of_images(self, count):
        super().test_trains_on_any_number_of_images(count)

    @pytest.mark.parametrize("options", [{"max_epochs": 2}, {"max_steps": 4, "accumulate_grad_batches": 2}])
    def test_resumes_exactly_from_an_epoch(self, tmp_path, options):
        super().test_resumes_exactly_from_an_epoch(tmp_path, 0, options)

    @pytest.mark.parametrize(
        ("options", "steps"), [({"fast_dev_run": True}, 1), ({"limit_train_batches": 1, "limit_val_batches": 0}, None)]
    )
    def test_the_schedule_spans_the_run(self, options, steps):
        super().test_the_schedule_spans_the_run(options, steps)

    def test_the_users_callbacks_replace_ours(self):
        super().test_the_users_callbacks_replace_ours(subclass=True)

    def test_one_trainer_fits_two_methods(self):
        super().test_one_trainer_fits_two_methods("itself")


class VariantSuite(OwnCodeSuite):
    """For other arguments of a method that has its own suite. Also leaves out what no argument can change."""

    test_the_schedule_spans_the_run = None
    test_the_users_loader_optimiser_and_views = None
    test_the_teacher_moves_once_per_optimiser_step = None
    test_a_compiled_network_runs_and_leaves_checkpoints_unchanged = None


class TestSHOT(MethodSuite):
    method = SHOT


class TestAaD(OwnCodeSuite):
    method = AaD


class TestCRCo(MethodSuite):
    method = partial(CRCo, queue_size=20)


class TestCRCoOnAaD(VariantSuite):
    method = partial(CRCo, baseline="aad")


class TestEBPR(OwnCodeSuite):
    method = EBPR


class TestConsensus(OwnCodeSuite):
    method, start_method = partial(guided, Consensus), "spawn"


class TestGuidedSHOT(VariantSuite):
    method = partial(guided, SHOT)


class TestGuidedCRCo(VariantSuite):
    method = partial(guided, CRCo)


class TestGuidedEBPR(VariantSuite):
    method = partial(guided, EBPR)


class TestNRC(OwnCodeSuite):
    method = NRC


class TestAdaBN(OwnCodeSuite):
    method = AdaBN


class TestTent(OwnCodeSuite):
    method = Tent


class TestAdaContrast(OwnCodeSuite):
    method = partial(AdaContrast, queue_size=20)


class TestSelfTraining(OwnCodeSuite):
    method = SelfTraining
