"""The paths and labels in a list or a table, as they are written there."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from sfda_lightning.data.files import IMAGE_SUFFIXES, is_image, is_junk
from sfda_lightning.data.grids import FRAMES, WORKBOOKS, Grid, delimited, read_grids, read_text, trimmed
from sfda_lightning.data.names import examples
from sfda_lightning.models.names import normalised
from sfda_lightning.spreadsheets import from_cell

NO_LABEL = ("", "-1", "-1.0", "nan", "NaN", "<NA>", "#N/A")
NUMBER = re.compile(r"\+?\d+(\.0*|(\.\d*)?[eE]\+\d\d)?")  # 12, 12.0, or 1.2e+01 as NumPy writes it

# The suffix marks the end of the path, so both the path and the label may hold spaces.
_LINE = re.compile(
    rf"""(?P<quote>["']?)(?P<path>.+(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))\s*(?P=quote)"""
    r"""(?:(?=[\s,;|])\s*[,;|]?\s*(?:"(?P<quoted>[^"]*)"|(?P<label>[^\t,;|"]*)))?""",
    re.IGNORECASE,
)
_PATH_COLUMN = re.compile(r"(image|img|file|path)[ _]?(path|name|file)?|(image|img)[ _]?file[ _]?name", re.IGNORECASE)
_ID_COLUMN = re.compile(r"((image|img|file)[ _]?)?id", re.IGNORECASE)
_LABEL_COLUMN = re.compile(r"(label|class|category|target)s?[ _]?(name|id|index|idx)?|classes|y|gt", re.IGNORECASE)
_OTHER_COLUMN = re.compile(
    r"(split|fold|set|subset|partition|(image[ _]?)?id|index|width|height|unnamed: \d+)?", re.IGNORECASE
)
_NUMBERS = re.compile(r"[-+.\d]+(\s+[-+.\d]+)+")
_ONE_HOT = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_TOP = 20  # rows in which the header is looked for, since a title may stand above it
_OURS = ("path", "class", "use")  # the columns of to_label.csv


class ColumnError(ValueError):
    """It is not clear which columns hold the paths and the labels."""

    @classmethod
    def advising(cls, problem: str) -> "ColumnError":
        return cls(f"{problem} Name just one column 'path' and one 'label'.")


class Row(NamedTuple):
    """What a row says of one image."""

    number: int  # as a spreadsheet numbers it
    path: str
    label: str
    use: str | None = None  # None unless the table is a to_label.csv


class Columns(NamedTuple):
    """The columns that the user named."""

    path: str | None = None
    label: str | None = None
    labelled: bool = True  # False if no label is wanted


def read_rows(file: Path, columns: Columns) -> list[Row]:
    """The rows of a table with a header, or of a list without one."""
    try:
        rows = (_sheet_rows if file.suffix.lower() in WORKBOOKS + FRAMES else _text_rows)(file, columns)
    except (csv.Error, UnicodeError) as error:
        raise ValueError(f"{file} cannot be read: {error}. Save it as CSV in UTF-8.") from error
    rows = [Row(number, from_cell(path), from_cell(label), use) for number, path, label, use in rows]
    return [row for row in rows if not is_junk(row.path.replace("\\", "/").rpartition("/")[2])]


def _text_rows(file: Path, columns: Columns) -> list[Row]:
    text = read_text(file)
    stripped = (line.rstrip(",; \t\xa0\n") for line in io.StringIO(text, newline=None))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line.strip() and not _is_comment(line)]
    above_images = list(takewhile(lambda line: not _split(line[1])[0], lines[:_TOP]))
    for delimiter in "\t,;| ":
        # The words of a title would pass for columns, so only the first line can be a header with spaces.
        for number, line in above_images[: 1 if delimiter == " " else _TOP]:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if _is_header(names, columns):
                return _table_rows(file, delimited(text, delimiter, number), columns, delimiter)
    return _list_rows(file, lines, columns)


def _sheet_rows(file: Path, columns: Columns) -> list[Row]:
    grids = {name: grid for name, grid in read_grids(file).items() if grid}
    tables = {}
    for name, grid in grids.items():
        if starts := [at for at, (_, cells) in enumerate(grid[:_TOP]) if _is_header(cells, columns)]:
            tables[name] = grid[starts[0] :]
    if len(tables or grids) > 1:
        raise ValueError(f"{file} has the sheets {examples(list(tables or grids))}. Save the one that you mean as CSV.")
    if tables:
        return _table_rows(file, tables.popitem()[1], columns, "\t")
    return _list_rows(
        file, [(number, "\t".join(trimmed(row))) for grid in grids.values() for number, row in grid], columns
    )


def _list_rows(file: Path, lines: list[tuple[int, str]], columns: Columns) -> list[Row]:
    if lines and (columns.path or columns.label or not any(it in lines[0][1].lower() for it in IMAGE_SUFFIXES)):
        found = [name.strip() for name in re.split("[\t,;|]", lines[0][1][:2000])]
        wanted = repr(columns.path) if columns.path else "known to hold the images' paths"
        raise ColumnError.advising(f"{_columns_in(file, found)} in line {lines[0][0]}, and none is {wanted}.")
    rows = []
    for number, line in lines:
        path, label = _split(line)
        if not path or _NUMBERS.fullmatch(label):
            raise ValueError(
                f"{file}, line {number}: expected an image's path with its suffix, and at most one label, "
                f"but found {line[:200]!r}. Write lines like 'cats/1.jpg 0', or name the columns in a header."
            )
        rows.append(Row(number, path, label))
    return rows


def _table_rows(file: Path, grid: Grid, columns: Columns, delimiter: str) -> list[Row]:
    (_, header), *body = grid
    path, labels, use = _choose(file, names := trimmed(header), columns)
    if isinstance(labels, int):  # a column with no name then holds only notes
        names = header
    cells = {}
    for number, row in body:
        if _is_comment(row[0]) and (use is None or not is_image(row[0])):
            continue
        row = trimmed(row)
        if path == 0 and (len(row) > len(names) or not is_image(row[0])):
            row = _with_whole_path(row, delimiter, len(names))
        if len(row) > len(names):
            raise ValueError(
                f"{file}, row {number}: has {len(row)} cells, but the header has {len(names)}. "
                f"Name every column, and put quotation marks around a cell that holds {delimiter!r}."
            )
        cells[number] = row + [""] * (len(names) - len(row))
    if isinstance(labels, int):
        written = [row[labels] for row in cells.values()]
    else:
        written = [_hot(file, number, names, {names[at]: row[at] for at in labels}) for number, row in cells.items()]
    numbered = zip(cells.items(), written, strict=True)
    return [Row(number, row[path], label, None if use is None else row[use]) for (number, row), label in numbered]


def _choose(file: Path, names: list[str], columns: Columns) -> tuple[int, int | list[int], int | None]:
    """The positions of the path, of the label or else of the columns that must be one-hot, and of the use."""
    ours = [_named(names, name) for name in _OURS]
    if not (columns.path or columns.label) and all(len(found) == 1 for found in ours):
        return ours[0][0], ours[1][0], ours[2][0]
    roboflow = file.name == "_classes.csv" and not columns.label  # where a class may be called "y" or "file"
    paths = _path_columns(names, columns)[: 1 if roboflow else None]
    labels = _named(names, columns.label) if columns.label else [] if roboflow else _matching(names, _LABEL_COLUMN)
    if columns.labelled and columns.label and not labels:
        raise ValueError(f"{_columns_in(file, names)}, and none is {columns.label!r}.")
    if len(paths) > 1 or (columns.labelled and len(labels) > 1):
        raise _ambiguous(file, names)
    if not columns.labelled:
        return paths[0], [], None
    others = [
        at for at, name in enumerate(names) if at not in paths and (roboflow or not _OTHER_COLUMN.fullmatch(name))
    ]
    if not labels and len(others) == 1 and not roboflow:
        raise _ambiguous(file, names)
    return paths[0], labels[0] if labels else others, None


def _hot(file: Path, number: int, names: list[str], cells: dict[str, str]) -> str:
    """The class whose column has a 1."""
    if not all(cell.lower() in _ONE_HOT for cell in cells.values()):
        raise _ambiguous(file, names)
    hot = [name for name, cell in cells.items() if _ONE_HOT[cell.lower()] and name != "Unlabeled"]  # Roboflow's word
    if len(hot) > 1:
        raise ColumnError.advising(f"{file}, row {number}: marks {examples(hot)}, but an image has one class.")
    return hot[0] if hot else ""


def _ambiguous(file: Path, names: list[str]) -> ValueError:
    return ColumnError.advising(f"{_columns_in(file, names)}. If none holds labels, keep the paths alone.")


def _columns_in(file: Path, names: list[str]) -> str:
    return f"{file} has the columns {examples([name[:40] + '...' * (len(name) > 40) for name in names], 20)}"


def _is_header(cells: Sequence[str], columns: Columns) -> bool:
    return bool(_path_columns(trimmed([cell.strip() for cell in cells]), columns)) and not any(map(is_image, cells))


def _path_columns(names: list[str], columns: Columns) -> list[int]:
    if columns.path:
        return _named(names, columns.path)
    if len(names) == 2 and not names[0] and _LABEL_COLUMN.fullmatch(names[1]):
        return [0]  # pandas' index, and the only other column
    return _matching(names, _PATH_COLUMN) or _matching(names, _ID_COLUMN)


def _named(names: list[str], wanted: str) -> list[int]:
    alike = [at for at, name in enumerate(names) if normalised(name) == normalised(wanted.strip())]
    return [at for at in alike if names[at] == wanted] or alike


def _matching(names: Iterable[str], pattern: re.Pattern[str]) -> list[int]:
    return [at for at, name in enumerate(names) if pattern.fullmatch(name)]


def _with_whole_path(row: list[str], delimiter: str, width: int) -> list[str]:
    """Mends a row whose path holds the delimiter, with no quotation marks around it."""
    path, rest = _split(delimiter.join(row))
    return [path, *(rest.split() if delimiter == " " and width > 2 else filter(None, [rest]))] if path else row


def _is_comment(line: str) -> bool:
    return line.startswith("# ") or (line.startswith("#") and not _LINE.fullmatch(line))


def _split(line: str) -> tuple[str, str]:
    match = _LINE.fullmatch(line.strip())
    return (match["path"].strip(), (match["quoted"] or match["label"] or "").strip()) if match else ("", "")
