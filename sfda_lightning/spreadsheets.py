"""CSV whose text is safe in a spreadsheet, and exact when read back."""

import csv
import io
import os
import re
from collections.abc import Iterable
from typing import Any

from sfda_lightning.files import atomic

# Text that already looks escaped is escaped again, so that `from_cell` can always undo `to_cell`.
FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")
ESCAPE = re.compile(r"\\u(d[89a-f][0-9a-f]{2}|005c)")


def to_cell(text: str) -> str:
    """A text that a spreadsheet would run gets a leading apostrophe. A byte that is not UTF-8 becomes `\\udcXX`."""
    text = ESCAPE.sub(r"\\u005cu\1", text).encode(errors="backslashreplace").decode()
    return f"'{text}" if FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    """The inverse of `to_cell`."""
    text = cell.removeprefix("'") if FORMULA.match(cell) else cell
    return ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Text goes through `to_cell`, numbers stay as they are, and None is an empty cell."""
    text = io.StringIO()
    csv.writer(text).writerows([to_cell(it) if isinstance(it, str) else it for it in row] for row in rows)
    return text.getvalue()


def write_csv(path: str | os.PathLike[str], rows: Iterable[Iterable[Any]]) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(csv_text(rows).encode())
