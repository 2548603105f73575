"""A frozen encoder whose view of the target decides the pseudo-labels."""

import hashlib
import logging
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from lightning import Trainer
from safetensors.torch import load, save
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize

from sfda_lightning.callbacks.state import State
from sfda_lightning.distributed import gather
from sfda_lightning.files import atomic
from sfda_lightning.models.libraries import timm_config
from sfda_lightning.models.preprocessing import Preprocessing, resize_for
from sfda_lightning.outputs import Outputs
from sfda_lightning.progress import track
from sfda_lightning.views import Views

if TYPE_CHECKING:
    from sfda_lightning.methods.base import Method

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
log = logging.getLogger(__name__)


class GuideUnavailableError(RuntimeError):
    """The guide's weights are neither on this machine nor to be downloaded."""


class Guide(State):
    """Embeds the target once with a frozen timm encoder. Only the centred unit `features` are kept, and checkpointed.

    Args:
        name: Any timm model.
        image_size: The size that it sees, whatever the adapting model's.
        weights: A file of its weights, in place of a download.
        cache: A folder in which embeddings are kept for later runs on the same files, or on some of them.
    """

    role = "guide"
    order = -3
    reads_target = True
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
        self._latest: dict[str, Tensor] = {}

    @property
    def arguments(self) -> dict[str, Any]:
        """What decides its features, as plain data."""
        return {"name": self.name, "image_size": self.image_size, "weights": self.weights and str(self.weights)}

    def reset(self, method: "Method") -> None:
        vars(self).pop("features", None)

    @torch.no_grad()
    def on_train_start(self, trainer: Trainer, method: Any) -> None:
        if not hasattr(self, "features"):  # a checkpoint brings them
            embeddings = self._cached(method)
            self.features = F.normalize(embeddings - embeddings.mean(0), dim=1).to(method.device)

    def _cached(self, method: "Method") -> Tensor:
        """Embeddings from any earlier pass that covered all these images, or else from a new one."""
        weights = self.weights and (str(self.weights), Path(self.weights).stat().st_mtime_ns)
        settings = (type(self).__qualname__, self.name, self.image_size, weights, method.trainer.precision)
        keys = torch.tensor([_key((settings, version)) for version in method.data.versions])
        files = Path(self.cache).glob(f"guide-{_key(settings)}-*.safetensors") if self.cache else []
        earlier = chain([self._latest], (_read_cache(file, settings) for file in sorted(files)))
        found = next((each for each in earlier if each and torch.isin(keys, each["keys"]).all()), {})
        if not method.trainer.strategy.reduce_boolean_decision(bool(found)):
            found = {"keys": keys, "embeddings": self._embed(method).cpu()}
            if self.cache and method.trainer.local_rank == 0:
                _write_cache(Path(self.cache), found, settings)
        self._latest = found
        ordered, rows = found["keys"].sort()
        return found["embeddings"][rows[torch.searchsorted(ordered, keys)]]

    def _embed(self, method: "Method") -> Tensor:
        trainer, size, encoder = method.trainer, self.image_size, self._encoder().to(method.device)
        pixels = Preprocessing(size, resize_for(size), self._config.mean, self._config.std)
        loader = method.data.target_dataloader(pixels)
        batches = []
        for batch in track(loader, len(loader), "Guide", trainer):
            images = normalize(Views().test(batch.images.to(method.device), size), list(pixels.mean), list(pixels.std))
            with trainer.precision_plugin.forward_context():
                batches.append(gather(encoder(images).float(), trainer))
        return torch.cat(batches)[: method.data.num_images]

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


def _cache_name(content: bytes, settings: object) -> str:
    """A file is named after its content, so that any damage shows."""
    return f"guide-{_key(settings)}-{_key((settings, hashlib.sha256(content).digest()))}.safetensors"


def _read_cache(file: Path, settings: object) -> dict[str, Tensor]:
    """The file's keys and embeddings, or nothing if it cannot be used."""
    with suppress(OSError):
        if file.name == _cache_name(content := file.read_bytes(), settings):
            return load(content)
        log.warning("%s is damaged, and is set aside.", file)
        file.replace(file.with_suffix(".damaged"))
    return {}


def _write_cache(folder: Path, tensors: dict[str, Tensor], settings: object) -> None:
    content = save(tensors)
    try:
        with atomic(folder / _cache_name(content, settings)) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        log.warning("The guide's embeddings are not cached. %s", error)


def _key(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:8]) >> 1


def centroid_space(target: Outputs, method: "Method") -> tuple[Tensor, int]:
    """The features that `target` is clustered in, and the rounds of centroids that they are worth."""
    guide = method.states.get("guide")
    return (guide.features[target.indices], 5) if isinstance(guide, Guide) else (target.features, 2)
