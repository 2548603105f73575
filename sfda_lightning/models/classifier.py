"""The model that every method trains."""

import os
from collections.abc import Sequence
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from sfda_lightning.models import architecture as architectures
from sfda_lightning.models import layers, model_file
from sfda_lightning.models.architecture import Architecture
from sfda_lightning.models.model_file import Description, class_names
from sfda_lightning.models.preprocessing import Preprocessing, resize_for


class Classifier(nn.Module):
    """An encoder, a bottleneck and a linear head, with their class names and preprocessing.

    Make one with `from_timm`, `wrap`, `from_shot` or `load`. It maps RGB images in 0..1, at its input size, to logits.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: nn.Module, bottleneck: nn.Module, head: nn.Module, description: Description) -> None:
        super().__init__()
        self.encoder = encoder
        self.bottleneck = bottleneck
        self.head: Any = head  # has `weight`, classes x features, and `bias`
        self.architecture = description.architecture
        self.classes = description.classes
        self.preprocessing = description.preprocessing
        self.weights_tag = description.weights_tag
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(self.preprocessing, name)).view(3, 1, 1), persistent=False)
        if self.architecture.channels_last:
            for convolution in layers.convolutions(encoder):
                convolution.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def features(self, images: Tensor) -> Tensor:
        """What the head sees. Only the encoder runs in mixed precision."""
        self._check(images)
        layout = torch.channels_last if self.architecture.channels_last else torch.contiguous_format
        encoded = self.encoder(((images.to(self.mean.dtype) - self.mean) / self.std).contiguous(memory_format=layout))
        with torch.autocast(images.device.type, enabled=False):
            return self.bottleneck(encoded.to(self.mean.dtype))

    def classify(self, features: Tensor) -> Tensor:
        """Logits for features, never in mixed precision."""
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.to(self.mean.dtype))

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.features(images))

    def _check(self, images: Tensor) -> None:
        size = self.preprocessing.image_size
        if not images.is_floating_point():
            raise TypeError(f"The model takes float images in 0..1, not {images.dtype}. Divide 8-bit images by 255.")
        if images.shape[1:] != (3, size, size):
            raise ValueError(
                f"The model takes a batch of RGB images of shape (B, 3, {size}, {size}), not {tuple(images.shape)}. "
                "Resize and crop them as model.preprocessing says."
            )

    @classmethod
    def from_timm(
        cls,
        name: str,
        classes: Sequence[str],
        image_size: int | None = None,
        pretrained: bool = True,
        *,
        bottleneck: int = 256,
        wide_neck: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        **options: Any,
    ) -> Self:
        """A timm backbone with a new bottleneck and a weight-normalised head.

        Size, mean and deviation default to the backbone's own. `wide_neck` adds the two 1024-wide layers of CRCo's ViT.
        `options` go to timm: `global_pool`, `drop_rate`, `drop_path_rate`.
        """
        classes = class_names(classes)
        architectures.check_timm_name(name)
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        size = config.input_size[-1] if image_size is None else image_size
        preprocessing = Preprocessing(
            size,
            resize_for(size),
            tuple(config.mean if mean is None else mean),
            tuple(config.std if std is None else std),
        )
        if config.tag:  # timm's default tag may change
            name = f"{config.architecture}.{config.tag}"
        options |= {"num_classes": 0} | ({"img_size": size} if config.fixed_input_size else {})
        backbone = architectures.timm_network(name, options, pretrained)
        architecture = Architecture("timm", name, options, layers.is_convolutional(backbone), bottleneck, wide_neck)
        description = Description(architecture, classes, preprocessing, name if pretrained else None)
        return cls(backbone, *architectures.top(backbone, bottleneck, len(classes), wide_neck), description)

    def describe(self) -> str:
        """Everything but the weights, as JSON."""
        return Description(self.architecture, class_names(self.classes), self.preprocessing, self.weights_tag).to_json()

    @classmethod
    def from_description(cls, text: str, module: nn.Module | None = None) -> Self:
        """An untrained model of the shape that `describe` gave. It downloads nothing and draws no random numbers."""
        description = Description.from_json(text)
        with torch.random.fork_rng(devices=[]):
            return cls(*architectures.build(description.architecture, len(description.classes), module), description)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the description to one safetensors file, atomically."""
        model_file.write(path, self.describe(), self.state_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], module: nn.Module | None = None) -> Self:
        """Read a saved model, on the CPU and in eval mode. For a class of your own, a copy of `module` is filled."""
        description, weights = model_file.read(path)
        model = cls.from_description(description, module)
        model_file.fill(model, weights, path)
        return model.eval()
