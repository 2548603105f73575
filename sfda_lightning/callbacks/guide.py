"""A frozen encoder whose view of the target decides the pseudo-labels."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from lightning import Trainer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize

from sfda_lightning.callbacks.state import State
from sfda_lightning.distributed import gather
from sfda_lightning.files import atomic
from sfda_lightning.models.libraries import timm_config
from sfda_lightning.models.preprocessing import Preprocessing, resize_for
from sfda_lightning.progress import track
from sfda_lightning.views import Views

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"


class GuideUnavailableError(RuntimeError):
    """The guide's weights are neither on this machine nor to be downloaded."""


class Guide(State):
    """Embeds the target once with a frozen timm encoder. Only the centred unit `features` are kept, and checkpointed.

    Args:
        name: Any timm model.
        image_size: The size that it sees, whatever the adapting model's.
        weights: A file of its weights, in place of a download.
        cache: A folder in which embeddings are kept for later runs on the same files.
    """

    role = "guide"
    order = -3
    features: Tensor

    def __init__(
        self,
        name: str = DINOV2_SMALL,
        image_size: int = 224,
        weights: str | Path | None = None,
        cache: str | Path | None = None,
    ) -> None:
        self._config = timm_config(name)
        self.name, self.image_size, self.weights, self.cache = name, image_size, weights, cache
        self._embedded: str | None = None

    def reset(self, method: "Method") -> None:
        if self._embedded != self._key(method):
            vars(self).pop("features", None)

    @torch.no_grad()
    def on_train_start(self, trainer: Trainer, method: Any) -> None:
        key = self._key(method)
        if not hasattr(self, "features"):  # a checkpoint or an earlier fit brings them
            self.features = self._cached(key, method) if self.cache else self._embed(method)
        self._embedded = key

    def _key(self, method: "Method") -> str:
        weights = self.weights and (str(self.weights), Path(self.weights).stat().st_mtime_ns)
        settings = (self.name, self.image_size, weights, method.trainer.precision, method.data.versions)
        return hashlib.sha256(ascii(settings).encode()).hexdigest()[:16]

    def _cached(self, key: str, method: "Method") -> Tensor:
        path = Path(str(self.cache)) / f"{key}.safetensors"
        if method.trainer.strategy.reduce_boolean_decision(path.exists()):
            return load_file(path)["features"].to(method.device)
        features = self._embed(method)
        if method.trainer.local_rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path) as temporary:
                save_file({"features": features}, temporary)
        return features

    def _embed(self, method: "Method") -> Tensor:
        trainer, size, encoder = method.trainer, self.image_size, self._encoder().to(method.device)
        pixels = Preprocessing(size, resize_for(size), self._config.mean, self._config.std)
        loader = method.data.target_dataloader(pixels)
        batches = []
        for batch in track(loader, len(loader), "Guide", trainer):
            images = normalize(Views().test(batch.images.to(method.device), size), list(pixels.mean), list(pixels.std))
            with trainer.precision_plugin.forward_context():
                batches.append(gather(encoder(images).float()))
        features = torch.cat(batches)[: method.data.num_images]
        return F.normalize(features - features.mean(0), dim=1)

    def _encoder(self) -> nn.Module:
        import timm

        options: dict[str, Any] = {"img_size": self.image_size} if self._config.fixed_input_size else {}
        if self.weights:
            options["pretrained_cfg_overlay"] = {"file": str(self.weights)}
        try:
            with torch.random.fork_rng([]):
                return timm.create_model(self.name, pretrained=True, num_classes=0, **options).eval()
        except OSError as error:
            raise GuideUnavailableError(
                f"The weights of the guide {self.name} are not on this machine and could not be downloaded. "
                f"Connect once; or copy model.safetensors from huggingface.co/timm/{self.name} and pass "
                "guide=Guide(weights=that_file); or pass guide=None to adapt without one, which gains less."
            ) from error
