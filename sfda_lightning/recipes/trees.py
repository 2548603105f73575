"""Any tree of `<domain>/<class>/` folders as a benchmark."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sfda_lightning.data.base import DomainDataModule, Entry
from sfda_lightning.data.files import folder_entries, is_image, is_junk
from sfda_lightning.data.names import examples, match_names
from sfda_lightning.data.splits import refuse_wrappers

LAYOUT = "Images belong in <domain>/<class>/ or <domain>/images/<class>/."
UNFIT_FOR_A_NAME = re.compile("[→\ud800-\udfff]")  # a task's arrow, and bytes that are not text


class DomainFolders(DomainDataModule):
    """The labelled images of one domain of a tree. A list of domains pools them."""

    def __init__(self, root: str | Path, domain: str | list[str], **options: Any) -> None:
        super().__init__(**options)
        self.root, self.domains = Path(root).expanduser(), [domain] if isinstance(domain, str) else domain

    def list_images(self) -> list[Entry]:
        pooled: list[Entry] = []
        for domain in self.domains:
            entries = self._labelled(_class_folders(self.root / domain))
            known = sorted({str(entry.label) for entry in pooled})
            same = match_names({str(entry.label) for entry in entries}, known)  # as "Dog" and "dog" are
            pooled += [it._replace(label=known[same[it.label]]) if it.label in same else it for it in entries]
        return pooled

    def _labelled(self, folder: Path) -> list[Entry]:
        entries = folder_entries(self.root, folder)
        if loose := [entry.path for entry in entries if entry.label is None]:
            warnings.warn(f"Left out the image(s) in {self.root} with no class folder: {examples(loose)}", stacklevel=2)
        entries = [entry for entry in entries if entry.label is not None]
        below = [entry.path.split("/", len(folder.relative_to(self.root).parts))[-1] for entry in entries]
        if not self.chosen_classes and _too_deep(folder, below):
            raise ValueError(
                f"The folders in {folder} seem to be splits or domains, not classes. {LAYOUT} Several trees are "
                "several roots. If they are classes, list them under `data.classes` in a recipe."
            )
        return entries


def by_name(roots: Iterable[str | Path]) -> dict[str, Path]:
    """Each tree under its folder's name, which its records hold. A link goes by its own name."""
    trees: dict[str, Path] = {}
    for root in (Path(os.path.abspath(Path(root).expanduser())) for root in roots):  # noqa: PTH100
        if trees.setdefault(root.name, root) != root:
            raise ValueError(f"{trees[root.name]} and {root} have the same name. Rename one, or give a link to it.")
    return trees


def domains_in(root: Path) -> list[str]:
    """The folders that hold class folders with images."""
    return [folder.name for folder in _folders(root) if _holds_classes(folder)]


def checked_domains(root: Path) -> list[str]:
    """The same, if they make a table. It warns of the other folders."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder.")
    domains = domains_in(root)
    if len(domains) < 2:
        raise ValueError(f"A table needs two or more domains, and {root} has {examples(domains) or 'none'}. {LAYOUT}")
    if unfit := list(filter(UNFIT_FOR_A_NAME.search, [root.name, *domains])):
        raise ValueError(f"Rename the folder {unfit[0]!r}: a name in a table must be UTF-8 text with no → in it.")
    if others := [folder.name for folder in _folders(root) if folder.name not in domains]:
        warnings.warn(f"Left out the folder(s) in {root} with no class folders: {examples(others)}", stacklevel=2)
    return domains


def _folders(root: Path) -> list[Path]:
    return sorted(folder for folder in root.iterdir() if folder.is_dir() and not is_junk(folder.name))


def _class_folders(domain: Path) -> Path:
    return domain / "images" if _holds_classes(domain / "images") else domain


def _holds_classes(folder: Path) -> bool:
    nested = (path.relative_to(folder) for path in folder.glob("*/**/*"))
    return any(is_image(path.name) and not any(map(is_junk, path.parts)) for path in nested)


def _too_deep(folder: Path, paths: list[str]) -> bool:
    """Whether the top folders of these images are splits, or hold only folders and share the names of those."""
    try:
        refuse_wrappers(folder, paths)
    except ValueError:
        return True
    inside: dict[str, set[str]] = {}
    for top, second, *rest in (path.split("/") for path in paths):
        if not rest:
            return False
        inside.setdefault(top, set()).add(second)
    return len(inside) > 1 and len(set.intersection(*inside.values())) > 1
