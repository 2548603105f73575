"""A text file, a workbook or a data frame's file, as rows of text."""

import csv
import io
import re
import reprlib
from itertools import islice
from pathlib import Path
from typing import Any

Grid = list[tuple[int, list[str]]]  # the rows that are not empty, each with its number in a spreadsheet

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
FRAMES = (".json", ".jsonl", ".ndjson", ".parquet")


def read_text(file: Path) -> str:
    """UTF-8, or what else Excel saves: UTF-16 and its Western code pages."""
    from ftfy import guess_bytes

    text = guess_bytes(file.read_bytes())[0].removeprefix("\ufeff")
    if re.search(r"[\x00-\x08]", text):
        raise ValueError(f"{file} is not text. Unpack it, or save it as CSV in UTF-8.")
    return text


def delimited(text: str, delimiter: str, start: int) -> Grid:
    """The rows from line `start` on. Raises `csv.Error`."""
    lines = islice(io.StringIO(text + "\r\n\r\n", newline=""), start - 1, None)
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    if rows[-1]:  # the empty line at the end went into a cell
        raise csv.Error(f"row {start + len(rows) - 1} opens a quotation mark and never closes it")
    return _grid(rows, start)


def read_grids(file: Path) -> dict[str, Grid]:
    """Each sheet of a workbook, or the one table of a data frame's file, whose header is row 0."""
    import pandas as pd

    suffix = file.suffix.lower()
    try:
        if suffix in WORKBOOKS:
            sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, keep_default_na=False)
            return {name: _grid(sheet.to_numpy().tolist(), start=1) for name, sheet in sheets.items()}
        if suffix == ".parquet":
            frame = pd.read_parquet(file)
        else:
            frame = pd.read_json(io.StringIO(read_text(file)), lines=suffix != ".json", dtype=False)
    except Exception as error:  # each engine raises its own kinds, and a missing engine is named
        raise ValueError(f"{file} cannot be read as a {suffix} file: {error}") from error
    frame = frame.reset_index(drop=frame.index.name is None)
    return {"": _grid([list(frame), *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()], start=0)}


def cell_text(value: Any) -> str:
    """A value as a CSV file would hold it."""
    if isinstance(value, dict | list | bytes):  # such as an embedded image
        return reprlib.repr(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def trimmed(cells: list[str]) -> list[str]:
    """A row without the empty cells at its end."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _grid(rows: list[list[Any]], start: int) -> Grid:
    numbered = enumerate(([cell_text(cell).strip() for cell in row] for row in rows), start)
    return [(number, row) for number, row in numbered if any(row)]
