"""Finding image files."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from sfda_lightning.data.base import Entry
from sfda_lightning.data.contents import FileVersion
from sfda_lightning.data.decoding import REFUSED_SUFFIXES, SUFFIXES
from sfda_lightning.data.grids import FRAMES, WORKBOOKS
from sfda_lightning.data.names import examples

IMAGE_SUFFIXES = tuple(sorted(SUFFIXES | REFUSED_SUFFIXES))
JUNK = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})
SIDECAR_SUFFIXES = (
    ".aae",
    ".csv",
    ".html",
    ".md",
    ".tsv",
    ".txt",
    ".xml",
    ".xmp",
    ".yaml",
    ".yml",
    *FRAMES,
    *WORKBOOKS,
)


def is_image(path: str) -> bool:
    """Whether a path has an image's suffix."""
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or a tool."""
    return name.startswith(".") or name.lower() in JUNK


def folder_entries(root: Path, folder: Path, labels: bool = True) -> list[Entry]:
    """The images at any depth in `folder`, each labelled by its top-level folder, with paths relative to `root`."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Pass the folder that holds the images.")
    images: list[str] = []
    others: list[str] = []
    for path in _walk(str(folder), "", ()):
        if is_image(path):
            images.append(path)
        elif not path.lower().endswith(SIDECAR_SUFFIXES):
            others.append(path)
    if not images:
        raise FileNotFoundError(
            f"{folder} holds no images{f', only {examples(sorted(others))}' if others else ''}. "
            "Put .jpg, .png or other image files in it, directly or in one folder for each class."
        )
    if others:
        warnings.warn(f"Skipped file(s) in {folder} with no image suffix: {examples(sorted(others))}", stacklevel=2)
    prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)
    labelled = ((prefix + path, path.partition("/")[0] if labels and "/" in path else None) for path in images)
    return by_file_name(file_entries(root, labelled))


def file_entries(root: Path, labelled_paths: Iterable[tuple[str, str | int | None]]) -> list[Entry]:
    """An entry for each path below `root`. One error reports all that are missing."""
    entries, missing = [], []
    base = str(root.absolute())
    for path, label in labelled_paths:
        file = os.path.join(base, path)  # noqa: PTH118 (pathlib takes three times as long)
        try:
            version = FileVersion.of(file)
        except (FileNotFoundError, NotADirectoryError):
            missing.append(path)
            continue
        identity = f"{path.rpartition('/')[2]} {version.size}"
        entries.append(Entry(path, label, file, identity, version))
    if missing:
        raise missing_error(missing, len(missing) + len(entries), root)
    return entries


def missing_error(missing: list[str], total: int, root: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{len(missing):,} of {total:,} images are missing from {root}: {examples(missing)}. "
        "Check that this is the right folder, and that it is complete."
    )


def by_file_name(entries: Iterable[Entry]) -> list[Entry]:
    """An order that stays as it is when an image moves to another class folder."""
    return sorted(entries, key=lambda entry: (entry.identity, entry.path))


def _walk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that loops
        return
    with os.scandir(folder) as children:
        for child in children:
            if is_junk(child.name):
                continue
            if child.is_dir():
                yield from _walk(child.path, f"{prefix}{child.name}/", (*ancestors, real))
            else:
                yield prefix + child.name
