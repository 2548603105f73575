"""Source-free domain adaptation for image classifiers, on PyTorch Lightning."""

from sfda_lightning.adaptation import adapt, predict
from sfda_lightning.methods import EBPR, SHOT, AaD, Consensus, CRCo, Method, SourceModel
from sfda_lightning.models import Classifier
from sfda_lightning.outputs import Outputs, Step
from sfda_lightning.views import Views

__all__ = [
    "EBPR",
    "SHOT",
    "AaD",
    "CRCo",
    "Classifier",
    "Consensus",
    "Method",
    "Outputs",
    "SourceModel",
    "Step",
    "Views",
    "adapt",
    "predict",
]
