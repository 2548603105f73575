"""The labels that a user gives for some images, as a mapping or in a file."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args

from sfda_lightning.data.base import DomainDataModule
from sfda_lightning.data.batch import UNKNOWN
from sfda_lightning.data.grids import cell_text
from sfda_lightning.data.layout import Tree
from sfda_lightning.data.list_file import folder_of, locate, one_to_one
from sfda_lightning.data.names import Spellings
from sfda_lightning.data.table import NO_LABEL, NUMBER, Columns, Row, read_rows

Use = Literal["teach", "check"]
USES = Spellings(get_args(Use))
SHOWN = 10  # bad rows that an error describes
_TWICE = "{!r} is {!r} here, but was given before as {!r}."


class Label(NamedTuple):
    """An image's class, as the model spells it, and whether it trains the model or only checks it."""

    name: str
    use: Use = "teach"


Labels = Mapping[Any, Any] | str | os.PathLike[str]


def read_labels(
    labels: Labels,
    images: DomainDataModule | Sequence[str],
    classes: Sequence[str],
    open_set: bool = False,
    *,
    use: Use = "teach",
    root: str | Path | None = None,
) -> dict[str, Label]:
    """The given labels, by each image's path. One `ValueError` describes the rows that fit nothing.

    Args:
        labels: `{path: class or Label}`, or a filled `to_label.csv`, or any list or table of images.
        images: A DataModule, which decodes nothing for this, or its images' paths.
        classes: The model's classes.
        open_set: Whether "(unknown)" is a class too.
        use: The use of a label that states none.
        root: The folder that the paths start from, if they come without a DataModule.
    """
    file = Path(labels).expanduser() if isinstance(labels, str | os.PathLike) else None
    names = Spellings([*classes, UNKNOWN] if open_set else classes)
    rows = _file_rows(file) if file else _mapping_rows(labels)
    rows = [row for row in rows if row.label not in NO_LABEL or names.find(row.label)]
    numbered = classes
    if isinstance(images, DomainDataModule):
        root, numbered = getattr(images, "root", None), images.numbered_classes or classes
        images = [*images.paths, *images.training_paths]
    paths = Spellings(images)
    found = _find_images(rows, paths, Path(root) if root else None, file)
    meanings = _find_classes(rows, found, names, numbered, file)

    given: dict[str, Label] = {}
    problems: list[tuple[Row, Callable[[], str]]] = []  # finding the nearest name is slow, so it is left until needed
    for row, image in zip(rows, found, strict=True):
        name, its_use = meanings[row.label], USES.find(row.use or use)
        if image is None:
            problems.append((row, partial(paths.why_not, row.path, "image")))
        if name is None:
            problems.append((row, partial(names.why_not, row.label, "class")))
        if its_use is None:
            problems.append((row, partial(USES.why_not, row.use or use, "use")))
        if image and name and its_use:
            earlier = given.setdefault(image, Label(name, cast(Use, its_use)))
            if earlier.name != name:
                problems.append((row, partial(_TWICE.format, image, name, earlier.name)))
            elif its_use == "teach":
                given[image] = Label(name, "teach")
    if problems:
        lines = [
            (f"row {row.number}: " if file else f"labels[{row.path!r}]: ") + why() for row, why in problems[:SHOWN]
        ]
        if len(problems) == 1:
            raise ValueError(f"{file}, {lines[0]}" if file else lines[0])
        more = [f"and {len(problems) - SHOWN:,} more."] if len(problems) > SHOWN else []
        raise ValueError("\n  ".join([f"{file or 'labels='} has {len(problems):,} mistakes:", *lines, *more]))
    return given


def _file_rows(file: Path) -> list[Row]:
    if not file.is_file():
        raise FileNotFoundError(f"There is no label file {file}. Pass a filled to_label.csv, or a list of images.")
    return read_rows(file, Columns())


def _mapping_rows(labels: Any) -> list[Row]:
    if (is_table := hasattr(labels, "columns")) or not hasattr(labels, "items"):
        advice = " Save it with to_csv, and pass that file." * is_table
        raise TypeError(f"labels= takes a file or a mapping from path to class, not a {type(labels).__name__}.{advice}")
    rows = []
    for number, (path, label) in enumerate(labels.items()):
        name, use = label if isinstance(label, Label) else (label, "")
        rows.append(Row(number, _text(path), _text(name), use))
    return rows


def _text(value: Any) -> str:
    return cell_text(value.item() if getattr(value, "ndim", None) == 0 else value)


def _find_images(rows: list[Row], paths: Spellings, root: Path | None, file: Path | None) -> list[str | None]:
    """Each row's path as the DataModule spells it."""
    written = [row.path.replace("\\", "/") for row in rows]
    images = [paths.find(row.path) or paths.find(path) for row, path in zip(rows, written, strict=True)]
    if root and not all(images):
        images = [image or _below(root, path, paths) for image, path in zip(images, written, strict=True)]
    if all(images) or (root and not file):
        return images
    tree = Tree(root) if root and root.is_dir() else Tree.of(paths.names)
    listed = locate(written, tree, file or Path())  # an id with no suffix, or a path from another machine or root
    return [image or (paths.find(path) if path else None) for image, path in zip(images, listed, strict=True)]


def _below(root: Path, path: str, paths: Spellings) -> str | None:
    """The image that a path leads to from the root or from the working directory."""
    for file in (root / path, Path(os.path.expanduser(path))):  # noqa: PTH111 (it never raises)
        for absolute in (os.path.abspath, os.path.realpath):
            with suppress(ValueError):  # it is outside the root
                if image := paths.find(Path(absolute(file.parent), file.name).relative_to(absolute(root)).as_posix()):
                    return image
    return None


def _find_classes(
    rows: list[Row], images: list[str | None], names: Spellings, numbered: Sequence[str], file: Path | None
) -> dict[str, str | None]:
    """The class that each written label means."""
    meanings = {label: names.find(label) for label in {row.label for row in rows}}
    numbers = {label: int(float(label)) for label in meanings if NUMBER.fullmatch(label)}
    if any(map(names.same_number, numbers)):  # the numbers are names, so none of them is a position
        return meanings
    by_position = {label: names.find(numbered[at]) if at < len(numbered) else None for label, at in numbers.items()}
    # A list from elsewhere numbers the classes in an order of its own, which its folders show.
    listed = [(row.label, folder_of(it)) for row, it in zip(rows, images, strict=True) if it and row.use is None]
    pairs = [(label, names.find(folder or "")) for label, folder in listed if label in numbers]
    if pairs and all(folder for _, folder in pairs):
        if one_to_one({(numbers[label], folder) for label, folder in pairs}):
            return meanings | by_position | dict(pairs)
        if sum(by_position[label] == folder for label, folder in pairs) <= len(pairs) / 2:
            raise ValueError(
                f"The numbers in {file} match neither its images' folders nor the order of the classes, so it is not "
                "clear which class each means. Write the classes' names instead."
            )
    return meanings | by_position
