import torch

from sfda_lightning.callbacks import Guide


class ToyGuide(Guide):
    """Sees an image's mean colour, and counts the images that it is shown."""

    def __init__(self, **options):
        super().__init__("test_resnet", **{"image_size": 8} | options)
        self.shown = []

    def _encoder(self):
        encoder = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        encoder.register_forward_pre_hook(lambda _, inputs: self.shown.append(tuple(inputs[0].shape)))
        return encoder


def guided(method, model, **options):
    return method(model, guide=ToyGuide(), **options)
