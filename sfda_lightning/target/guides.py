"""Frozen models that look at the target beside the source model."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize

from sfda_lightning.models.libraries import timm_config
from sfda_lightning.models.preprocessing import Preprocessing, resize_for

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"


class GuideUnavailableError(RuntimeError):
    """The guide's weights are neither on this machine nor to be downloaded."""


class GuideModel:
    """What a guide must do. Set `preprocessing` and write `embed`; the rest is optional."""

    preprocessing: Preprocessing

    def embed(self, images: Tensor) -> Tensor:
        """B x D embeddings of float RGB images in 0..1, B x 3 x size x size, which are not yet normalised."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The constructor's arguments as plain data, for checkpoints and the cache's key."""
        return {}

    def release(self) -> None:
        """Drop the loaded network, which is kept in the cached property `_network` and loads again on demand."""
        vars(self).pop("_network", None)


class TimmGuide(GuideModel):
    """Any timm encoder, which sees `image_size` pixels. `weights` is a file, in place of a download."""

    def __init__(self, name: str = DINOV2_SMALL, image_size: int = 224, weights: str | Path | None = None) -> None:
        self.name, self.image_size, self.weights = name, image_size, str(weights) if weights else None
        self._config = timm_config(name)
        self.preprocessing = Preprocessing(image_size, resize_for(image_size), self._config.mean, self._config.std)

    def embed(self, images: Tensor) -> Tensor:
        pixels = self.preprocessing
        return self._network.to(images.device)(normalize(images, list(pixels.mean), list(pixels.std)))

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "image_size": self.image_size, "weights": self.weights}

    @cached_property
    def _network(self) -> nn.Module:
        import timm

        options: dict[str, Any] = {"img_size": self.image_size} if self._config.fixed_input_size else {}
        if self.weights:
            options["pretrained_cfg_overlay"] = {"file": self.weights}
        try:
            with torch.random.fork_rng([]):
                return timm.create_model(self.name, pretrained=True, num_classes=0, **options).eval()
        except OSError as error:
            raise GuideUnavailableError(
                f"The weights of the guide {self.name} are not on this machine and could not be downloaded. "
                f"Connect once; or copy model.safetensors from huggingface.co/timm/{self.name} and pass "
                "guide=Guide(weights=that_file); or pass guide=None to adapt without one, which gains less."
            ) from error
