from functools import partial

from examples.own_method import NRC
from sfda_lightning import EBPR, SHOT, AaD, CRCo
from sfda_lightning.testing import MethodSuite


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


class TestNRC(MethodSuite):
    method = NRC
