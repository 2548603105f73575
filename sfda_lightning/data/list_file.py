"""Finding the files that a list of images names."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from sfda_lightning.data.files import is_image, missing_error
from sfda_lightning.data.layout import Tree
from sfda_lightning.data.names import examples
from sfda_lightning.data.namesakes import refuse_namesakes
from sfda_lightning.data.table import NO_LABEL, Columns, read_rows

_ABSOLUTE = re.compile(r"/|~|[A-Za-z]:/")
_SAMPLE = 200  # lines that are tried to find how much of the paths to drop


class Listed(NamedTuple):
    """A line of a list: its image's path below the root, and the label as it was written."""

    path: str
    label: str | None

    @property
    def folder(self) -> str | None:
        return folder_of(self.path)


def folder_of(path: str) -> str | None:
    """The name of the folder that an image is directly in."""
    return path.rpartition("/")[0].rpartition("/")[2] or None


def one_to_one(pairs: Collection[tuple[int, str | None]]) -> bool:
    """Whether each number goes with one folder, and each folder with one number."""
    return len(pairs) == len({folder for _, folder in pairs if folder}) == len(dict(pairs))


def read_list(list_file: Path, root: Path, columns: Columns | None = None) -> list[Listed]:
    """The images that `list_file` names, in its order. One error reports all that `root` lacks."""
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder. Pass the folder that holds the listed images.")
    rows = read_rows(list_file, columns or Columns())
    if not rows:
        raise ValueError(f"{list_file} lists no images. Write one path on each line.")
    if pathless := [row.number for row in rows if not row.path]:
        raise ValueError(f"{list_file} has no path in row(s) {examples(pathless)}. Fill in or delete them.")
    found = locate([row.path.replace("\\", "/") for row in rows], tree := Tree(root), list_file)
    if missing := [row.path for row, path in zip(rows, found, strict=True) if path is None]:
        raise FileNotFoundError(f"{missing_error(missing, len(rows), root)}{_advice(missing[0], tree, root)}")
    if repeated := [path for path, count in Counter(found).items() if count > 1]:
        raise ValueError(f"{list_file} lists {examples(repeated)} more than once. List each image once.")
    return [Listed(path, _label(row.label, path)) for row, path in zip(rows, found, strict=True) if path]


def _advice(missing: str, tree: Tree, root: Path) -> str:
    """Kaggle puts train.csv beside the folder of its images."""
    folders = sorted(child.name for child in root.iterdir() if child.is_dir())
    if homes := [folder for folder in folders if tree.find_image([folder, *missing.split("/")])]:
        return f" There is a {missing!r} in {examples(homes)}. If the images are there, make that folder the root."
    return "" if is_image(missing) else " A name with no suffix must fit exactly one image."


def _label(written: str, path: str) -> str | None:
    is_class = written.isalpha() and written == folder_of(path)  # "nan" is a word too
    return None if written in NO_LABEL and not is_class else written


def locate(paths: list[str], tree: Tree, list_file: Path) -> list[str | None]:
    """Each path as it is in `tree`. Paths that start alike all lose the same number of leading folders."""
    root = tree.root or Path("/")
    beside, inside = list_file.parent.resolve(), root.resolve()
    bases = [(), beside.relative_to(inside).parts] if beside.is_relative_to(inside) else [()]
    parts = [tuple(part for part in path.split("/") if part not in ("", ".")) for path in paths]
    groups: dict[tuple[str, ...], list[int]] = {}
    for row, path in enumerate(paths):
        if parts[row]:
            groups.setdefault(parts[row][:-1][:2] if _ABSOLUTE.match(path) else (), []).append(row)

    found: list[str | None] = [None] * len(paths)
    for rows in groups.values():
        sample = [parts[row] for row in rows[:: -(-len(rows) // _SAMPLE)]]
        hits = {
            (base, drop): sum(tree.find_image(base + path[drop:]) is not None for path in sample)
            for drop in range(min(map(len, sample)))
            for base in bases
        }
        base, drop = max(hits, key=hits.__getitem__)
        for home in (inside.parts[1:], root.absolute().parts[1:]):  # a path into the root means what it says
            if tree.root and all(_ABSOLUTE.match(paths[row]) and parts[row][: len(home)] == home for row in rows):
                base, drop = (), len(home)
        moves: dict[tuple[str, ...], dict[str, Path]] = {}
        for row in rows:
            found[row] = file = tree.find_image(base + parts[row][drop:]) if len(parts[row]) > drop else None
            if file and drop:
                moves.setdefault(parts[row][:drop], {})["/".join(parts[row][drop:])] = root / file
        if tree.root:
            refuse_namesakes(moves, inside.joinpath(*base), list_file)
    return found
