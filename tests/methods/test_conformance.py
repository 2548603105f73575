from functools import partial

from examples.own_method import NRC
from sfda_lightning import EBPR, SHOT, AaD, CRCo
from sfda_lightning.testing import MethodSuite
from tests.toy_guide import guided


class QuickSuite(MethodSuite):
    start_method = "forkserver"


class TestSHOT(QuickSuite):
    method = SHOT


class TestAaD(QuickSuite):
    method = AaD


class TestCRCo(QuickSuite):
    method = partial(CRCo, queue_size=20)


class TestCRCoOnAaD(MethodSuite):
    method = partial(CRCo, baseline="aad")


class TestEBPR(QuickSuite):
    method = EBPR


class TestGuidedSHOT(QuickSuite):
    method = partial(guided, SHOT)


class TestGuidedCRCo(QuickSuite):
    method = partial(guided, CRCo)


class TestGuidedEBPR(QuickSuite):
    method = partial(guided, EBPR)


class TestNRC(QuickSuite):
    method = NRC
