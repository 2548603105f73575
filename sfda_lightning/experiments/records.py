"""The JSON that says how a figure or a source model came about: one file a record, or one line of an archive."""

import hashlib
import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sfda_lightning.data import DomainDataModule
from sfda_lightning.data.names import normalised
from sfda_lightning.files import atomic
from sfda_lightning.recipes.run import Cell, Run, digest

FORMAT_VERSION = 1
PACKAGES = ("sfda-lightning", "torch", "torchvision", "lightning", "timm", "pot", "pillow")

Record = dict[str, Any]


@dataclass
class Results:
    """Each cell's record or None, why some cells failed, and whether all were checked against the images."""

    records: dict[Cell, Record | None]
    failures: dict[Cell, str] = field(default_factory=dict)
    checked: bool = True


def write(path: Path, record: Record) -> None:
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    with atomic(path) as temporary:
        temporary.write_text(json.dumps({"format_version": FORMAT_VERSION, "versions": versions} | record, indent=1))


def find(path: Path) -> tuple[Record | None, str]:
    """The record that `path` names, from that file or an archive beside it, and where it was found."""
    if path.exists():
        return _parsed(path.read_bytes(), str(path)), str(path)
    for archive in sorted(path.parent.glob("*.jsonl")):
        for number, line in enumerate(archive.read_bytes().splitlines(), 1):
            if f'"{path.stem}"'.encode() in line:
                place = f"Line {number} of {archive}"
                return _parsed(line, place)["record"], place
    return None, str(path)


def read_every(folder: Path) -> Iterator[Record]:
    """The records of all the files and archives in `folder`, without the hidden files that macOS leaves."""
    for file in sorted(folder.glob("[!.]*.json")):
        yield _parsed(file.read_bytes(), str(file))
    for archive in sorted(folder.glob("[!.]*.jsonl")):
        for number, line in enumerate(archive.read_bytes().splitlines(), 1):
            yield _parsed(line, f"Line {number} of {archive}")["record"]


def pack(archive: Path, runs: Mapping[Cell, Run]) -> None:
    """Move these runs' records from their own files into the archive beside them, whose lines are sorted by run."""
    old = map(json.loads, archive.read_bytes().splitlines()) if archive.exists() else []
    lines = {line["key"]: line for line in old}
    files = {cell: file for cell, run in runs.items() if (file := archive.with_name(f"{run.key}.json")).exists()}
    for cell, file in files.items():
        lines[file.stem] = {"run": f"{cell} {runs[cell].precision}", "key": file.stem, "record": find(file)[0]}
    text = "".join(sorted(json.dumps(line, ensure_ascii=False) + "\n" for line in lines.values()))
    with atomic(archive) as temporary:
        temporary.write_text(text, "utf-8")
    for file in set(files.values()):
        file.unlink()


def _parsed(text: bytes, place: str) -> Record:
    try:
        parsed = json.loads(text)
        newer = (found := parsed.get("record", parsed)["format_version"]) > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{place} is not a record ({error}). Restore it, or delete it to run it again.") from error
    if newer:
        raise ValueError(f"{place} has format {found}, newer than {FORMAT_VERSION}. Upgrade sfda_lightning.")
    return parsed


def file_hashes(side: str, images: DomainDataModule) -> dict[str, str]:
    """Hashes of the training images' names and sizes, of all labels, and of all bytes. None depends on the root."""
    classes = set(map(normalised, images.classes))
    listed = ((normalised(str(entry.label)), entry.identity, entry.test_only) for entry in images.list_images())
    held_out = [] if images.validates_on_training_images else images.files
    content = [images.fingerprint, *(hashlib.sha256(file.read_bytes()).hexdigest() for file in held_out)]
    labels = sorted(row for row in listed if row[0] in classes)
    return {side: images.listing_fingerprint, f"{side}_labels": digest(labels), f"{side}_content": digest(content)}


def other_files(saved: dict[str, str], current: dict[str, str]) -> str | None:
    """The side, "source" or "target", whose hashes differ. A hash that only one of the two has is no difference."""
    differing = (name for name in sorted(saved.keys() & current.keys()) if saved[name] != current[name])
    return next((name.partition("_")[0] for name in differing), None)


def other_default(was: Any, now: Any) -> bool:
    """Whether a recorded argument contradicts today's default."""
    if isinstance(was, dict) and isinstance(now, dict):
        return any(other_default(value, now.get(name)) for name, value in was.items())
    resolved = now is None or (isinstance(now, str) and not isinstance(was, str))  # the fit works such a default out
    return not resolved and was != now
