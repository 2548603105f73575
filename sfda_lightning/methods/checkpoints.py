"""What a Lightning checkpoint holds beyond Lightning's own entries."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from sfda_lightning.callbacks import Guide
from sfda_lightning.data import DomainDataModule
from sfda_lightning.files import atomic
from sfda_lightning.models.model_file import Description
from sfda_lightning.target import GuideModel
from sfda_lightning.views import Views

KEY = "sfda_lightning"
FORMAT_VERSION = 2


def plain(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that are data, as the plain values that `weights_only` loads. Code is left out."""

    def convert(value: Any) -> Any:
        if type(value) is Views:
            return asdict(value)
        if isinstance(value, Guide | GuideModel):
            return (value if isinstance(value, Guide) else Guide(value)).arguments
        if isinstance(value, Path):
            return str(value)
        if isinstance(value, set | frozenset):
            return sorted(value)
        if isinstance(value, np.generic | np.ndarray | torch.Tensor):
            return value.tolist()
        raise TypeError

    kept = {}
    for name, value in arguments.items():
        try:
            kept[name] = json.loads(json.dumps(value, default=convert))
        except TypeError:
            continue
    return kept


def revived(arguments: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `plain`."""
    if isinstance(guide := arguments.get("guide"), dict) and "classes" in guide:
        raise ValueError(f"The checkpoint's guide is your own {guide['classes'][0]}. Pass it again, or guide=None.")
    kinds = {"views": Views, "guide": Guide}
    given = {name: value for name, value in arguments.items() if name in kinds and isinstance(value, dict)}
    # LightningCLI stores an object as its class's path and its `init_args`.
    return arguments | {
        name: kinds[name](**it.get("init_args", {}) if "class_path" in it else it) for name, it in given.items()
    }


def entry(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Our entry of a checkpoint, if this version can read it."""
    if KEY not in checkpoint:
        raise ValueError("This checkpoint was not written by an sfda_lightning module.")
    if (version := checkpoint[KEY]["format_version"]) > FORMAT_VERSION:
        raise ValueError(f"This checkpoint has format {version}, newer than {FORMAT_VERSION}. Upgrade sfda_lightning.")
    return checkpoint[KEY]


def as_format_2(checkpoint: dict[str, Any], absent: list[str], data: DomainDataModule) -> dict[str, Any]:
    """Our entry of a checkpoint of format 1, to resume on `data`. The callbacks' states are migrated in place."""
    states = checkpoint.get("callbacks", {})
    if census := states.get(f"{KEY}/census"):
        states[f"{KEY}/statistics"] = {"fixed": census["uneven"], "refreshed_at": 0}
    if guide := states.get(f"{KEY}/guide"):
        guide["reads_names"] = False  # its features are a timm encoder's, whichever guide takes them up
    saved = checkpoint[KEY]
    classifier = replace(Description.from_json(saved["classifier"]), absent=absent).to_json()
    images = data.fingerprint if saved["images"] == data.listing_fingerprint else saved["images"]
    return saved | {"classifier": classifier, "images": images}


def refuse_other_run(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Banks and labels are by row and by class, so they fit only the run that made them."""
    causes = {
        "method": f"by {saved['method']}, not {current['method']}",
        "classifier": "for a model with other classes, preprocessing or architecture",
        "images": "on a different set of images",
        "roles": f"with the callbacks {saved['roles']}, where this run has {current['roles']}",
        "guide": "with another guide or other descriptions",
        "labels": "with other labels",
    }
    saved = {"labels": None} | saved
    for key, cause in causes.items():
        if saved.get(key, current.get(key)) != current.get(key):  # format 1 does not name its guide
            raise ValueError(
                f"Cannot resume: the checkpoint was made {cause}. To start a new run from its weights, "
                f"use `{saved['method']}.load_from_checkpoint(path).model`."
            )


class AtomicCheckpoints(TorchCheckpointIO):
    """Lightning writes to the system's temporary folder, and a kill can cut the copy from there to another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic(path) as temporary:
            torch.save(checkpoint, temporary)
            with ZipFile(temporary, "a") as archive:
                archive.comment = self._seal(archive, Path(path))

    @classmethod
    def is_intact(cls, path: Path) -> bool:
        """Whether the file holds just what was saved under its name. `torch.load` does not notice changed bytes."""
        try:
            with ZipFile(path) as archive:
                intact = archive.comment == cls._seal(archive, path) and archive.testzip() is None
            return intact and bool(torch.load(path, "cpu", weights_only=True))
        except Exception:  # damage can make either reader raise anything
            return False

    @staticmethod
    def _seal(archive: ZipFile, path: Path) -> bytes:
        checksums = [(member.filename, member.CRC) for member in archive.infolist()]
        return hashlib.sha256(ascii((path.name, checksums)).encode()).hexdigest().encode()
