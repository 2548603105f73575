"""The JSON files that say how a figure or a source model came about."""

import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sfda_lightning.data import DomainDataModule
from sfda_lightning.data.names import normalised
from sfda_lightning.experiments.run import digest

FORMAT_VERSION = 1
PACKAGES = ("sfda-lightning", "torch", "torchvision", "lightning", "timm", "pot", "pillow")

Record = dict[str, Any]


def dumps(record: Record) -> str:
    return json.dumps({"format_version": FORMAT_VERSION} | record, indent=1) + "\n"


def read(path: Path) -> Record:
    """A record, if this version can read it."""
    try:
        record = json.loads(path.read_bytes())
        newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a record ({error}). Restore it, or delete it to run it again.") from error
    if newer:
        raise ValueError(
            f"{path} has format {record['format_version']}, newer than {FORMAT_VERSION}. Upgrade sfda_lightning."
        )
    return record


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def file_hashes(side: str, images: DomainDataModule) -> dict[str, str]:
    """One hash of the training images, and one of every image with its label and split. Neither sees the root."""
    classes = set(map(normalised, images.classes))
    listed = ((normalised(str(entry.label)), entry.identity, entry.test_only) for entry in images.list_images())
    labels = digest(sorted(row for row in listed if row[0] in classes))
    return {side: images.listing_fingerprint, f"{side}_labels": labels}


def other_files(saved: dict[str, str], current: dict[str, str]) -> str | None:
    """The side, "source" or "target", whose hashes differ. A hash that only one of the two has is no difference."""
    differing = sorted(name for name in saved.keys() & current.keys() if saved[name] != current[name])
    return differing[0].removesuffix("_labels") if differing else None
