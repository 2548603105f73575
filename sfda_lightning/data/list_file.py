"""Reading a list of images, and finding its files."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from sfda_lightning.data.files import IMAGE_SUFFIXES, is_junk, missing_error
from sfda_lightning.data.layout import Tree, canonical
from sfda_lightning.data.names import examples

# The suffix marks the end of the path, so both the path and the label may hold spaces.
_LINE = re.compile(
    rf"""(?P<quote>["']?)(?P<path>.+(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))\s*(?P=quote)"""
    r"""(?:(?=[\s,;|])\s*[,;|]?\s*(?:"(?P<quoted>[^"]*)"|(?P<label>[^\t,;|"]*)))?""",
    re.IGNORECASE,
)
_HEADER = re.compile(r"""["']?(image|img|file|path)[ _]?(path|name|file|id)?["']?([\s,;|]+\D*)?""", re.IGNORECASE)
_NUMBERS = re.compile(r"[-+.\d]+(\s+[-+.\d]+)+")
_NO_LABEL = ("", "-1", "-1.0")
_ABSOLUTE = re.compile(r"/|~|[A-Za-z]:/")
_SAMPLE = 200  # lines that are tried to find how much of the paths to drop
# A benchmark's domains share their file names, so one's list would seem to fit another's folder.
_TWIN_DOMAINS = frozenset({"amazon", "dslr", "webcam", "art", "clipart", "product", "real"})


class Listed(NamedTuple):
    """A line of a list: its image's path below the root, and the label as it was written."""

    path: str
    label: str | None

    @property
    def folder(self) -> str | None:
        return self.path.rpartition("/")[0].rpartition("/")[2] or None


def read_list(list_file: Path, root: Path) -> list[Listed]:
    """The images that `list_file` names, in its order. One error reports all that `root` lacks."""
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder. Pass the folder that holds the listed images.")
    lines = _parse(list_file)
    found = _locate([line.path for line in lines], root, list_file)
    if missing := [line.path for line, path in zip(lines, found, strict=True) if path is None]:
        raise missing_error(missing, len(lines), root)
    if repeated := [path for path, count in Counter(found).items() if count > 1]:
        raise ValueError(f"{list_file} lists {examples(repeated)} more than once. List each image once.")
    return [Listed(path, line.label) for line, path in zip(lines, found, strict=True) if path]


def _parse(list_file: Path) -> list[Listed]:
    try:
        text = list_file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{list_file} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    lines: list[Listed] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip().rstrip(",;").rstrip()
        if not line or line.startswith("# "):
            continue
        match = _LINE.fullmatch(line)
        label = (match["quoted"] or match["label"] or "").strip() if match else ""
        if match and not _NUMBERS.fullmatch(label):
            path = match["path"].replace("\\", "/")
            if not is_junk(path.rpartition("/")[2]):
                lines.append(Listed(path, None if label in _NO_LABEL else label))
        elif not (line.startswith("#") or (not lines and _HEADER.fullmatch(line))):
            raise ValueError(
                f"{list_file}, line {number}: expected an image's path with its suffix, and at most one label, "
                f"but found {line[:200]!r}. Write lines like 'cats/1.jpg 0', in UTF-8."
            )
    if not lines:
        raise ValueError(f"{list_file} lists no images. Write one path on each line.")
    return lines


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
        _refuse_other_domain(sample[0][:drop], inside.parts + base, list_file)
        for row in rows:
            found[row] = tree.find(base + parts[row][drop:]) if len(parts[row]) > drop else None
    return found


def _refuse_other_domain(dropped: tuple[str, ...], root: tuple[str, ...], list_file: Path) -> None:
    listed, given = (_TWIN_DOMAINS & set(map(canonical, parts[-2:])) for parts in (dropped, root))
    if listed and given and not listed & given:
        raise ValueError(
            f"{list_file} lists images of {min(listed)!r}, but the folder holds {min(given)!r}. "
            "Pass the folder that holds all the domains as root."
        )
