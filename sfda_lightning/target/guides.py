"""Frozen models that look at the target beside the source model: their embeddings, and their votes on class names."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize

from sfda_lightning.functional.consensus import Votes
from sfda_lightning.models.libraries import timm_config
from sfda_lightning.models.preprocessing import Preprocessing, resize_for

SIGLIP2 = "google/siglip2-base-patch16-224"
DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
PROMPTS = ("this is a photo of {}.", "a photo of a {}.", "{}")
GENERIC = ("something", "an object", "a thing", "an image", "a picture", "a scene", "an item", "a texture")
TEXT_BATCH = 64
HUB_TIMEOUT = 5  # seconds

T = TypeVar("T")


class GuideUnavailableError(RuntimeError):
    """The guide's weights are neither on disk nor to be downloaded."""


class GuideModel:
    """What a guide must do. Set `preprocessing` and write `embed`; the rest is optional."""

    preprocessing: Preprocessing

    def embed(self, images: Tensor) -> Tensor:
        """B x D embeddings of float RGB images in 0..1, B x 3 x size x size, which are not yet normalised."""
        raise NotImplementedError

    def vote(self, embeddings: Tensor, names: Sequence[str]) -> Votes | None:
        """How well each of the class names fits each image, or None from a guide that cannot read."""
        return None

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
        return self._network.to(images.device)(_normalised(images, self.preprocessing))

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "image_size": self.image_size, "weights": self.weights}

    @cached_property
    def _network(self) -> nn.Module:
        advice = f"copy model.safetensors from huggingface.co/timm/{self.name} and pass Guide(name, weights=that_file)"
        return _local_first(self._load, self.name, None if self.weights else self._config.hf_hub_id, advice)

    def _load(self, local: bool) -> nn.Module:
        import timm

        options: dict[str, Any] = {"img_size": self.image_size} if self._config.fixed_input_size else {}
        if self.weights:
            options["pretrained_cfg_overlay"] = {"file": self.weights}
        elif local and self._config.hf_hub_id:  # timm itself would ask the hub even about a cached file
            file = str(_cached(self._config.hf_hub_id, "model.safetensors"))
            options["pretrained_cfg_overlay"] = {"file": file, "custom_load": False}
        return timm.create_model(self.name, pretrained=True, num_classes=0, **options).eval()


class ImageTextGuide(GuideModel):
    """Any CLIP-like model of transformers, by its name on the hub or from a folder. It also reads the class names."""

    def __init__(self, name: str | Path = SIGLIP2) -> None:
        self.name = str(name)
        self.texts: dict[str, Tensor] = {}  # each name that has been read

    @cached_property
    def preprocessing(self) -> Preprocessing:  # type: ignore[override]
        processor = self._processor.image_processor
        size = dict(processor.crop_size if getattr(processor, "do_center_crop", None) else processor.size or {})
        if not (side := size.get("height") or size.get("shortest_edge")):
            raise ValueError(f"The guide {self.name} has no fixed image size. Choose one that has, such as {SIGLIP2}.")
        interpolation = Image.Resampling(processor.resample).name.lower()
        return Preprocessing(side, side, processor.image_mean, processor.image_std, interpolation)

    def embed(self, images: Tensor) -> Tensor:
        pixels = _normalised(images, self.preprocessing)
        return _pooled(self._network.to(images.device).get_image_features(pixel_values=pixels))

    @torch.no_grad()
    def vote(self, embeddings: Tensor, names: Sequence[str]) -> Votes:
        texts = self.read([*names, *GENERIC], embeddings.device).to(embeddings.device)
        with torch.autocast(embeddings.device.type, enabled=False):  # half precision would round logits near 20
            logits = F.normalize(embeddings.float(), dim=1) @ texts.T
        return Votes(logits[:, : len(names)], logits[:, len(names) :].amax(1))

    @torch.no_grad()
    def read(self, names: Sequence[str], device: torch.device) -> Tensor:
        """Each name's embedding times the scale of the logits, on the CPU. The text tower is loaded just for this."""
        if new := [name for name in names if name not in self.texts]:
            tower = self._without("vision_model").to(device)
            captions = [prompt.format(name.lower().replace("_", " ")) for name in new for prompt in PROMPTS]
            with torch.autocast(device.type, enabled=False):
                batches = [
                    self._read(tower, captions[at : at + TEXT_BATCH]) for at in range(0, len(captions), TEXT_BATCH)
                ]
            texts = F.normalize(torch.cat(batches).unflatten(0, (-1, len(PROMPTS))).mean(1), dim=1)
            self.texts |= zip(new, (tower.logit_scale.exp() * texts).cpu(), strict=True)
        return torch.stack([self.texts[name] for name in names])

    def describe(self) -> dict[str, Any]:
        return {"name": self.name}

    def _read(self, tower: Any, captions: list[str]) -> Tensor:
        # SigLIP reads its last position, so it needs the full padding that it was trained with. CLIP ignores padding.
        length = tower.config.text_config.max_position_embeddings
        options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
        tokens = self._processor.tokenizer(captions, padding_side="right", **options).to(tower.device)
        return F.normalize(_pooled(tower.get_text_features(**tokens)), dim=1)

    @cached_property
    def _processor(self) -> Any:
        return self._pretrained("AutoProcessor")

    @cached_property
    def _network(self) -> Any:
        return self._without("text_model")

    def _without(self, tower: str) -> Any:
        network = self._pretrained("AutoModel")
        if not all(hasattr(network, part) for part in ("get_image_features", "get_text_features", "logit_scale")):
            raise ValueError(f"The guide {self.name} is a {type(network).__name__}, not a model of images and text.")
        setattr(network, tower, None)
        return network.float().eval()

    def _pretrained(self, kind: str) -> Any:
        import transformers

        repository = None if Path(self.name).is_dir() else self.name

        def load(local: bool) -> Any:
            # By its folder, because transformers calls the hub about a name even with local_files_only.
            where = _cached(repository, "config.json").parent if local and repository else self.name
            part = getattr(transformers, kind).from_pretrained(where, trust_remote_code=False)
            words = getattr(part, "tokenizer", None)  # transformers makes an empty one when its files are missing
            if kind == "AutoProcessor" and (words is None or len(words) <= len(words.all_special_tokens)):
                raise FileNotFoundError("It has no vocabulary, so it is incomplete or not a model of images and text.")
            return part

        advice = "copy all of the model's files to a folder and pass guide=that_folder"
        return _local_first(load, self.name, repository, advice)


def _local_first(load: Callable[[bool], T], name: str, repository: str | None, advice: str) -> T:
    """`load(True)` from disk; or else `load(False)`, once the hub has answered, as its retries take minutes."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    with torch.random.fork_rng([]):
        try:
            return load(True)
        except (OSError, ValueError) as error:  # transformers raises either for a missing file
            cause: Exception = error
        if repository:
            try:
                url = hf_hub_url(repository, "config.json")
                hf_raise_for_status(get_session().head(url, headers=build_hf_headers(), timeout=HUB_TIMEOUT))
                return load(False)
            except Exception as error:  # the hub's HTTP client has errors of its own, which differ between versions
                cause = error
    raise GuideUnavailableError(
        f"The guide {name} could be neither loaded from disk nor downloaded. Check its name and connect once; "
        f"or {advice}; or pass guide=None to adapt without one, which gains less. The cause: {cause}"
    ) from cause


def _cached(repository: str, file: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(path := try_to_load_from_cache(repository, file), str):
        raise FileNotFoundError(f"{file} of {repository} is not in the cache.")
    return Path(path)


def _normalised(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    return normalize(images, list(preprocessing.mean), list(preprocessing.std))


def _pooled(features: Any) -> Tensor:
    return features if isinstance(features, Tensor) else features.pooler_output  # by the version of transformers
