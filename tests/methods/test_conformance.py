from functools import partial

from examples.own_method import NRC
from sfda_lightning import EBPR, SHOT, AaD, Consensus, CRCo
from sfda_lightning.testing import MethodSuite
from tests.toy_guide import guided


class TestSHOT(MethodSuite):
    method = SHOT


class TestAaD(MethodSuite):
    method = AaD


class TestCRCo(MethodSuite):
    method = partial(CRCo, queue_size=20)


class TestCRCoOnAaD(MethodSuite):
    method = partial(CRCo, baseline="aad")


class TestEBPR(MethodSuite):
    method = EBPR


class TestConsensus(MethodSuite):
    method = partial(guided, Consensus)


class TestGuidedSHOT(MethodSuite):
    method = partial(guided, SHOT)


class TestGuidedCRCo(MethodSuite):
    method = partial(guided, CRCo)


class TestGuidedEBPR(MethodSuite):
    method = partial(guided, EBPR)


class TestNRC(MethodSuite):
    method = NRC
