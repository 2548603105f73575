"""Finding a path in a tree that was unpacked, copied or renamed in one of the usual ways."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from sfda_lightning.data.files import is_image
from sfda_lightning.models.names import normalised

WRAPPERS = ("images", "domain_adaptation_images", "OfficeHomeDataset_10072016")  # levels that copies add or drop
ANY_SUFFIX, ANY_ZEROS = "./", "0/"  # no file's name ends like these
SYNONYMS = {"real world": "real", "realworld": "real", "real-world": "real", "val": "validation"}


def canonical(name: str) -> str:
    """The same string for all the usual spellings of a folder's name."""
    name = normalised(name)
    return SYNONYMS.get(name, name)


def _keys(name: str) -> list[str]:
    if not is_image(name):
        return [name]
    stem = name.rpartition(".")[0]
    return [name, stem + ANY_SUFFIX, *([f"{int(stem)}{ANY_ZEROS}"] if stem.isdecimal() else [])]


class Tree:
    """Looks up paths below `root`, and reads each folder on the way once."""

    def __init__(self, root: Path | None) -> None:
        self.root = root
        self._known: dict[str, set[str]] = {}
        self._children: dict[str, tuple[set[str], dict[str, str | None]]] = {}
        self._folders: dict[tuple[str, ...], str | None] = {(): ""}

    @classmethod
    def of(cls, paths: Iterable[str]) -> "Tree":
        """A tree that holds these paths, and is on no disk."""
        tree = cls(None)
        for parts in (path.split("/") for path in paths):
            for depth, name in enumerate(parts):
                tree._known.setdefault("".join(f"{part}/" for part in parts[:depth]), set()).add(name)
        return tree

    def find(self, parts: Sequence[str]) -> str | None:
        """The path from the root, as it is spelled on disk, or None."""
        folder = self._folder(tuple(parts[:-1]))
        return None if folder is None else self._below(folder, parts[-1])

    def find_image(self, parts: Sequence[str]) -> str | None:
        """Like `find`, but a name with no suffix also finds the one image that has that name before its suffix.

        Failing that, 7 finds 007.jpg, since pandas and Excel drop an id's leading zeros.
        """
        endings = [""] if is_image(parts[-1]) else [ANY_SUFFIX, "", ANY_ZEROS]
        return next(filter(None, (self.find([*parts[:-1], parts[-1] + ending]) for ending in endings)), None)

    def _folder(self, parts: tuple[str, ...]) -> str | None:
        """Like `find`, but ends in a slash, and skips a wrapper that this tree lacks."""
        if parts not in self._folders:
            found = self.find(parts)
            skipped = self._folder(parts[:-1]) if parts[-1] in WRAPPERS else None
            self._folders[parts] = f"{found}/" if found else skipped
        return self._folders[parts]

    def _below(self, folder: str, name: str, wrappers: frozenset[str] = frozenset(WRAPPERS)) -> str | None:
        names, alike = self._listing(folder)
        if child := name if name in names else alike.get(canonical(name)):
            return folder + child
        inside = (self._below(f"{folder}{it}/", name, wrappers - {it}) for it in sorted(wrappers & names))
        return next(filter(None, inside), None)

    def _listing(self, folder: str) -> tuple[set[str], dict[str, str | None]]:
        if folder not in self._children:
            names = self._known.get(folder, set())
            if self.root and (path := self.root / folder).is_dir():
                names = {*os.listdir(path), ".."}  # noqa: PTH208 (names alone are quicker)
            alike: dict[str, str | None] = {}
            for name in names:
                for key in map(canonical, _keys(name)):
                    alike[key] = None if key in alike else name  # a spelling that fits two names matches neither
            self._children[folder] = names, alike
        return self._children[folder]
