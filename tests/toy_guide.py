import torch

from sfda_lightning.callbacks import Guide
from sfda_lightning.functional.consensus import Votes
from sfda_lightning.models import Preprocessing
from sfda_lightning.target import GuideModel
from sfda_lightning.testing.toys import CLASSES


class MeanColour(GuideModel):
    """Sees an image's mean colour, and counts the images that it is shown."""

    def __init__(self, image_size=8):
        self.preprocessing, self.shown = Preprocessing(image_size, image_size + 1, (0.5,) * 3, (0.5,) * 3), []

    def embed(self, images):
        self.shown.append(tuple(images.shape))
        return ((images - 0.5) / 0.5).mean((2, 3))

    def describe(self):
        return {"image_size": self.preprocessing.image_size}


class Reads(MeanColour):
    """Also knows the names of the three colours. A grey image fits none of them better than a generic caption."""

    def vote(self, embeddings, names):
        self.read = list(names)
        meanings = torch.tensor([[name == colour for colour in CLASSES] for name in names]).to(embeddings)
        return Votes(
            20 * (embeddings - embeddings.mean(1, keepdim=True)) @ meanings.T, embeddings.new_zeros(len(embeddings))
        )


def toy_guide(image_size=8, **options):
    return Guide(MeanColour(image_size), **options)


def guided(method, model, **options):
    return method(model, **{"guide": Reads()} | options)
