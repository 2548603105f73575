"""One LightningModule a method."""

from sfda_lightning.methods.aad import AaD
from sfda_lightning.methods.base import Method
from sfda_lightning.methods.consensus import Consensus
from sfda_lightning.methods.crco import CRCo
from sfda_lightning.methods.ebpr import EBPR
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.methods.shot import SHOT
from sfda_lightning.methods.source import SourceModel

__all__ = ["EBPR", "SHOT", "AaD", "CRCo", "ClassifierModule", "Consensus", "Method", "SourceModel"]
