"""The classifier, its file, and ways in and out for models trained elsewhere."""

from sfda_lightning.models.classifier import Classifier
from sfda_lightning.models.preprocessing import Preprocessing

__all__ = ["Classifier", "Preprocessing"]
