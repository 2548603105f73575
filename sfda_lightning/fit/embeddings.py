"""A guide's pass over the target, and the cache that spares later runs that pass."""

import hashlib
import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch
from lightning import Trainer
from safetensors.torch import load, save
from torch import Tensor

from sfda_lightning.data import DomainDataModule
from sfda_lightning.distributed import gather
from sfda_lightning.files import atomic
from sfda_lightning.fit.progress import track
from sfda_lightning.identity import identity
from sfda_lightning.target.guides import GENERIC, PROMPTS, GuideModel, ImageTextGuide
from sfda_lightning.views import Views

SHARED_BYTES = 2**30
log = logging.getLogger(__name__)


class EmbeddingCache:
    """Keeps the latest embeddings of images and of names in memory, and all of them in `folder`, if there is one.

    True is a folder beside torch's downloads, which keeps the newest `SHARED_BYTES`.
    """

    def __init__(self, folder: str | Path | bool | None) -> None:
        self.shared = folder is True
        self.folder = (
            Path(torch.hub.get_dir(), "sfda_lightning") if folder is True else Path(folder) if folder else None
        )
        self._latest: dict[str, dict[str, Tensor]] = {}  # by their maker

    def holds(self, guide: GuideModel, data: DomainDataModule, trainer: Trainer) -> bool:
        """Whether, on every process, some earlier pass covered all the training images."""
        maker = _maker(guide, type(guide).embed, trainer.precision)
        return trainer.strategy.reduce_boolean_decision(self._find(maker, _keys(maker, data.versions)))

    def embeddings(self, guide: GuideModel, data: DomainDataModule, trainer: Trainer) -> Tensor:
        """From an earlier pass, or else from a new one."""
        maker = _maker(guide, type(guide).embed, trainer.precision)
        keys = _keys(maker, data.versions)
        if not trainer.strategy.reduce_boolean_decision(self._find(maker, keys)):
            self._keep(maker, keys, _embed(guide, data, trainer).cpu(), trainer)
        return self._rows(maker, keys)

    def recall_names(self, guide: GuideModel, names: Sequence[str], trainer: Trainer) -> None:
        """Give a guide with a text tower these names' embeddings from an earlier run, or have it read them now."""
        if not isinstance(guide, ImageTextGuide):
            return
        maker, names = _maker(guide, type(guide).read, PROMPTS), [*names, *GENERIC]
        if not self._find(maker, keys := _keys(maker, names)):
            self._keep(maker, keys, guide.read(names, trainer.strategy.root_device), trainer)
        guide.texts |= zip(names, self._rows(maker, keys), strict=True)

    def _find(self, maker: str, keys: Tensor) -> bool:
        """Whether some earlier pass covered all the `keys`. It is then the latest."""
        files = sorted(self.folder.glob(f"guide-{maker}-*.safetensors")) if self.folder else []
        for earlier in chain([self._latest.get(maker)], (_read(file, maker) for file in files)):
            if earlier and torch.isin(keys, earlier["keys"]).all():
                self._latest[maker] = earlier
                return True
        return False

    def _rows(self, maker: str, keys: Tensor) -> Tensor:
        ordered, rows = self._latest[maker]["keys"].sort()
        return self._latest[maker]["embeddings"][rows[torch.searchsorted(ordered, keys)]]

    def _keep(self, maker: str, keys: Tensor, embeddings: Tensor, trainer: Trainer) -> None:
        self._latest[maker] = {"keys": keys, "embeddings": embeddings}
        if self.folder and trainer.local_rank == 0:
            _write(self.folder, self._latest[maker], maker)
            if self.shared:
                _keep_newest(self.folder, SHARED_BYTES)


def _maker(guide: GuideModel, function: Callable[..., Tensor], setting: object) -> str:
    """Names all that decides an embedding, but for what is embedded."""
    arguments = guide.describe()
    paths = [Path(it) for it in arguments.values() if isinstance(it, str) and it and Path(it).exists()]
    weights = [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]
    stamps = sorted((file.name, file.stat().st_mtime_ns) for file in weights)
    return identity(type(guide), function.__code__, arguments, stamps, setting)


def _keys(maker: str, items: Sequence[Hashable]) -> Tensor:
    return torch.tensor([_key((maker, item)) for item in items])


@torch.no_grad()
def _embed(guide: GuideModel, data: DomainDataModule, trainer: Trainer) -> Tensor:
    loader, batches = data.target_dataloader(guide.preprocessing), []
    for batch in track(loader, len(loader), "Guide", trainer):
        images = Views().test(batch.images.to(trainer.strategy.root_device), guide.preprocessing.image_size)
        with trainer.precision_plugin.forward_context():
            batches.append(gather(guide.embed(images).float(), trainer))
    if not (embeddings := torch.cat(batches)[: data.num_images]).isfinite().all():
        raise ValueError(f"The embeddings of the guide {type(guide).__name__} are not finite. Try a wider precision.")
    return embeddings


def _name(content: bytes, maker: str) -> str:
    """A file is named after its content, so that any damage shows."""
    return f"guide-{maker}-{_key((maker, hashlib.sha256(content).digest()))}.safetensors"


def _read(file: Path, maker: str) -> dict[str, Tensor]:
    """The file's keys and embeddings, or nothing if it cannot be used."""
    with suppress(OSError):
        if file.name == _name(content := file.read_bytes(), maker):
            return load(content)
        log.warning("%s is damaged, and is set aside.", file)
        file.replace(file.with_suffix(".damaged"))
    return {}


def _write(folder: Path, tensors: dict[str, Tensor], maker: str) -> None:
    content = save(tensors)
    try:
        with atomic(folder / _name(content, maker)) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        log.warning("The guide's embeddings are not cached. %s", error)


def _keep_newest(folder: Path, budget: int) -> None:
    with suppress(OSError):  # another run may be doing the same
        for file in sorted(folder.glob("guide-*"), key=lambda it: -it.stat().st_mtime_ns):
            if (budget := budget - file.stat().st_size) < 0:
                file.unlink()


def _key(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:8]) >> 1
