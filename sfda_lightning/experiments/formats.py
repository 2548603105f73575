"""A grid of text and numbers as Markdown, CSV and LaTeX, in which text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # these two would be read as arguments of the line break before them
        "*": "{*}",
        "\n": " ",
        "→": r"$\rightarrow$",
        "±": r"$\pm$",
    }
)
MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word means nothing
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def markdown(title: str, grid: Sequence[Sequence[str]], labels: int, notes: Sequence[str]) -> str:
    """The grid's first line is its header, and its first `labels` columns are names."""
    header, *lines = escaped = [[_markdown(text) for text in line] for line in grid]
    widths = [max(3, *map(len, column)) for column in zip(*escaped, strict=True)]
    rule = ["-" * (width - 1) + ("-" if at < labels else ":") for at, width in enumerate(widths)]
    padded = [
        [text.ljust(widths[at]) if at < labels else text.rjust(widths[at]) for at, text in enumerate(line)]
        for line in (header, rule, *lines)
    ]
    table = [f"| {' | '.join(line)} |" for line in padded]
    return "\n".join([f"**{_markdown(title)}**", "", *table, "", *(f"- {_markdown(note)}" for note in notes), ""])


def latex(title: str, grid: Sequence[Sequence[str]], labels: int, notes: Sequence[str]) -> str:
    """As `markdown`. It needs the graphicx package."""
    header, *lines = (" & ".join(text.translate(LATEX) for text in line) + r" \\" for line in grid)
    return "\n".join(
        [
            r"\begin{table*}",
            rf"\caption{{{title.translate(LATEX)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(grid[0]) - labels)}}}",
            *(r"\hline", header, r"\hline", *lines, r"\hline"),
            r"\end{tabular}}",
            *(rf"\par{{\footnotesize {note.translate(LATEX)}}}" for note in notes),
            r"\end{table*}",
            "",
        ]
    )


def comma_separated(grid: Sequence[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. None is an empty field."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value for value in line]
        for line in grid
    )
    return text.getvalue()


def _markdown(text: str) -> str:
    return MARKDOWN.sub(r"\\\g<0>", text.replace("\n", " "))
