"""Markdown and LaTeX tables in which text stays text. The first row is the header."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from tabulate import tabulate

Rows = Sequence[Sequence[Any]]
MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word means nothing
LATEX = str.maketrans(  # tabulate's own rules lack the last five
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "→": r"$\rightarrow$", "±": r"$\pm$"}
    | {"[": "{[}", "*": "{*}"}  # these two would be read as arguments of the line break before them
)


def markdown_text(text: str) -> str:
    return MARKDOWN.sub(r"\\\g<0>", " ".join(text.splitlines()))


def latex_text(text: str) -> str:
    return " ".join(text.splitlines()).translate(LATEX)


def markdown_table(rows: Rows, labels: int = 1) -> str:
    """The first `labels` columns are aligned left and the others right. Each cell is shown as `str` gives it."""
    return _table(rows, labels, "pipe", markdown_text)


def latex_table(rows: Rows, labels: int = 1) -> str:
    """As `markdown_table`, in a `tabular`."""
    return re.sub(" +", " ", _table(rows, labels, "latex_raw", latex_text))  # LaTeX ignores the padding


def _table(rows: Rows, labels: int, style: str, escape: Callable[[str], str]) -> str:
    header, *cells = [[escape(str(cell)) for cell in row] for row in rows]
    sides = ["left" if column < labels else "right" for column in range(len(header))]
    return tabulate(cells, header, style, disable_numparse=True, colalign=sides if cells else None)
