"""One LightningModule a method."""

from sfda_lightning.methods.aad import AaD
from sfda_lightning.methods.adabn import AdaBN
from sfda_lightning.methods.adacontrast import AdaContrast
from sfda_lightning.methods.base import Method
from sfda_lightning.methods.consensus import Consensus
from sfda_lightning.methods.crco import CRCo
from sfda_lightning.methods.ebpr import EBPR
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.methods.nrc import NRC
from sfda_lightning.methods.shot import SHOT
from sfda_lightning.methods.source import SourceModel
from sfda_lightning.methods.tent import Tent

__all__ = [
    "EBPR",
    "NRC",
    "SHOT",
    "AaD",
    "AdaBN",
    "AdaContrast",
    "CRCo",
    "ClassifierModule",
    "Consensus",
    "Method",
    "SourceModel",
    "Tent",
]
