"""What is believed of the target's images. Nothing here knows of methods or of Lightning."""

from sfda_lightning.target.description import Assumptions, Target
from sfda_lightning.target.guides import GuideModel, ImageTextGuide, TimmGuide

__all__ = ["Assumptions", "GuideModel", "ImageTextGuide", "Target", "TimmGuide"]
