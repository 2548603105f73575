"""Reading a list of images, and finding its files."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sfda_lightning.data.files import IMAGE_SUFFIXES, is_junk, missing_error
from sfda_lightning.data.layout import Tree
from sfda_lightning.data.names import examples
from sfda_lightning.data.namesakes import refuse_namesakes

# The suffix marks the end of the path, so both the path and the label may hold spaces.
_LINE = re.compile(
    rf"""(?P<quote>["']?)(?P<path>.+(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))\s*(?P=quote)"""
    r"""(?:(?=[\s,;|])\s*[,;|]?\s*(?:"(?P<quoted>[^"]*)"|(?P<label>[^\t,;|"]*)))?""",
    re.IGNORECASE,
)
_PATH_COLUMN = re.compile(r"(image|img|file|path)[ _]?(path|name|file)?", re.IGNORECASE)
_LABEL_COLUMN = re.compile(r"(label|class|category|target)s?[ _]?(name|id|index|idx)?|classes|y|gt", re.IGNORECASE)
_OTHER_COLUMN = re.compile(r"(split|fold|set|subset|partition|(image[ _]?)?id|index|width|height)?", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+.\d]+(\s+[-+.\d]+)+")
_NO_LABEL = ("", "-1", "-1.0")
_ABSOLUTE = re.compile(r"/|~|[A-Za-z]:/")
_SAMPLE = 200  # lines that are tried to find how much of the paths to drop


class Listed(NamedTuple):
    """A line of a list: its image's path below the root, and the label as it was written."""

    path: str
    label: str | None

    @property
    def folder(self) -> str | None:
        return self.path.rpartition("/")[0].rpartition("/")[2] or None


def read_list(list_file: Path, root: Path, labelled: bool = True) -> list[Listed]:
    """The images that `list_file` names, in its order. One error reports all that `root` lacks."""
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder. Pass the folder that holds the listed images.")
    lines = _parse(list_file, labelled)
    found = _locate([line.path for line in lines], root, list_file)
    if missing := [line.path for line, path in zip(lines, found, strict=True) if path is None]:
        raise missing_error(missing, len(lines), root)
    if repeated := [path for path, count in Counter(found).items() if count > 1]:
        raise ValueError(f"{list_file} lists {examples(repeated)} more than once. List each image once.")
    return [Listed(path, line.label) for line, path in zip(lines, found, strict=True) if path]


def _parse(list_file: Path, labelled: bool) -> list[Listed]:
    try:
        text = list_file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{list_file} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    stripped = (line.rstrip(",; \t\xa0") for line in text.split("\n"))
    rows = {number: row for number, row in enumerate(stripped, 1) if row.strip() and not _is_comment(row)}
    split = _split_by_header(next(iter(rows.values()), ""), list_file, labelled)
    lines = []
    for number, row in list(rows.items())[1 if split else 0 :]:
        path, label = (cell.strip() for cell in (split or _split)(row))
        if not path or _NUMBERS.fullmatch(label):
            raise ValueError(
                f"{list_file}, line {number}: expected an image's path with its suffix, and at most one label, "
                f"but found {row[:200]!r}. Write lines like 'cats/1.jpg 0', in UTF-8."
            )
        path = path.replace("\\", "/")
        if not is_junk(path.rpartition("/")[2]):
            lines.append(Listed(path, None if label in _NO_LABEL else label))
    if not lines:
        raise ValueError(f"{list_file} lists no images. Write one path on each line.")
    return lines


def _is_comment(row: str) -> bool:
    return row.startswith("# ") or (row.startswith("#") and not _LINE.fullmatch(row))


def _split(row: str) -> tuple[str, str]:
    match = _LINE.fullmatch(row.strip())
    return (match["path"], match["quoted"] or match["label"] or "") if match else ("", "")


def _split_by_header(header: str, list_file: Path, labelled: bool) -> Callable[[str], tuple[str, str]] | None:
    """If the first row is a header, a function from a row to its path and label."""
    delimiter = next((mark for mark in "\t,;|" if mark in header), " ")

    def cells(row: str) -> list[str]:
        return next(csv.reader([row.strip(" ")], delimiter=delimiter, skipinitialspace=True))

    names = [header] if _PATH_COLUMN.fullmatch(header) else [name.strip() for name in cells(header)]
    paths = [at for at, name in enumerate(names) if _PATH_COLUMN.fullmatch(name)]
    labels = [at for at, name in enumerate(names) if labelled and _LABEL_COLUMN.fullmatch(name)]
    if not paths or _split(header)[0]:
        return None
    unknown = [name for at, name in enumerate(names) if at not in paths and not _OTHER_COLUMN.fullmatch(name)]
    if len(paths) > 1 or len(labels) > 1 or (labelled and unknown and not labels):
        raise ValueError(
            f"{list_file} has the columns {names}. Name just one of them 'path' and one 'label', "
            "or keep the paths alone if there are no labels."
        )
    if paths == [0] and (len(names) == 1 or (labels == [1] and len(names) == 2)):
        return _split

    def split(row: str) -> tuple[str, str]:
        values = cells(row)
        if delimiter == " " and paths == [0]:  # the path may hold spaces
            path, rest = _split(row)
            values = [path, *rest.split()]
        if len(values) > len(names):  # so a cell holds the delimiter, and the columns have slipped
            return "", ""
        values += [""] * len(names)
        return values[paths[0]], values[labels[0]] if labels else ""

    return split


def _locate(paths: list[str], root: Path, list_file: Path) -> list[str | None]:
    """Each path as it is below `root`. Paths that start alike all lose the same number of leading folders."""
    tree = Tree(root)
    beside, inside = list_file.parent.resolve(), root.resolve()
    bases = [(), beside.relative_to(inside).parts] if beside.is_relative_to(inside) else [()]
    parts = [tuple(part for part in path.split("/") if part not in ("", ".")) for path in paths]
    groups: dict[tuple[str, ...], list[int]] = {}
    for row, path in enumerate(paths):
        groups.setdefault(parts[row][:-1][:2] if _ABSOLUTE.match(path) else (), []).append(row)

    found: list[str | None] = [None] * len(paths)
    for rows in groups.values():
        sample = [parts[row] for row in rows[:: -(-len(rows) // _SAMPLE)]]
        hits = {
            (base, drop): sum(tree.find(base + path[drop:]) is not None for path in sample)
            for drop in range(min(map(len, sample)))
            for base in bases
        }
        base, drop = max(hits, key=hits.__getitem__)
        for home in (inside.parts[1:], root.absolute().parts[1:]):  # a path into the root means what it says
            if all(_ABSOLUTE.match(paths[row]) and parts[row][: len(home)] == home for row in rows):
                base, drop = (), len(home)
        moves: dict[tuple[str, ...], dict[str, Path]] = {}
        for row in rows:
            found[row] = file = tree.find(base + parts[row][drop:]) if len(parts[row]) > drop else None
            if file and drop:
                moves.setdefault(parts[row][:drop], {})["/".join(parts[row][drop:])] = root / file
        refuse_namesakes(moves, inside.joinpath(*base), list_file)
    return found
