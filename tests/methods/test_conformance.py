from functools import partial

from examples.own_method import SelfTraining
from sfda_lightning import EBPR, NRC, SHOT, AaD, AdaBN, AdaContrast, Consensus, CRCo, Tent
from sfda_lightning.testing import MethodSuite
from tests.toy_guide import guided


class VariantSuite(MethodSuite):
    """For other arguments of a method that has the whole suite. Leaves out what no argument can change."""

    test_resumes_after_a_kill = None
    test_a_non_finite_loss_leaves_the_last_good_checkpoint = None
    test_a_compiled_network_runs_and_leaves_checkpoints_unchanged = None


class TestSHOT(MethodSuite):
    method = SHOT


class TestAaD(MethodSuite):
    method = AaD


class TestCRCo(MethodSuite):
    method = partial(CRCo, queue_size=20)


class TestCRCoOnAaD(VariantSuite):
    method = partial(CRCo, baseline="aad")


class TestEBPR(MethodSuite):
    method = EBPR


class TestConsensus(MethodSuite):
    method, start_method = partial(guided, Consensus), "spawn"


class TestGuidedSHOT(VariantSuite):
    method = partial(guided, SHOT)


class TestGuidedCRCo(VariantSuite):
    method = partial(guided, CRCo)


class TestGuidedEBPR(VariantSuite):
    method = partial(guided, EBPR)


class TestNRC(MethodSuite):
    method = NRC


class TestAdaBN(MethodSuite):
    method = AdaBN


class TestTent(MethodSuite):
    method = Tent


class TestAdaContrast(MethodSuite):
    method = partial(AdaContrast, queue_size=20)


class TestSelfTraining(VariantSuite):
    method = SelfTraining
