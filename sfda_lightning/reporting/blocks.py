"""What a report is made of. The HTML page shows every block, and W&B all but the classes' galleries."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Kind = Literal["text", "count", "share", "number"]


def readable(name: str) -> str:
    """The name as valid Unicode, with a file name's undecodable bytes spelt as in `predictions.csv`."""
    return name.encode("utf-8", "backslashreplace").decode()


class Measure(NamedTuple):
    """One number of the summary."""

    key: str
    title: str
    kind: Kind
    before: float | None
    after: float


class Column(NamedTuple):
    """With `bar`, the values are also drawn, in the colour of "before" or "after"."""

    title: str
    kind: Kind = "text"
    bar: str = ""


class Card(NamedTuple):
    """One image of a gallery. `position` is its place among the report's images."""

    position: int
    path: str
    before: str
    before_confidence: float
    after: str
    after_confidence: float
    label: str | None
    jpeg: bytes


class Table(NamedTuple):
    key: str
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]

    @property
    def longest_bar(self) -> float:
        drawn = [at for at, column in enumerate(self.columns) if column.bar]
        return max((row[at] for row in self.rows for at in drawn), default=0) or 1


class Gallery(NamedTuple):
    key: str
    title: str
    cards: Sequence[Card]


class ClassGallery(NamedTuple):
    """Some of the `size` images that the adapted model gives to one class."""

    name: str
    size: int
    typical: Sequence[Card]
    least_certain: Sequence[Card]


class ClassGalleries(NamedTuple):
    """Each of the galleries has `places` cards at most, whose thumbnails are up to `side` pixels wide."""

    key: str
    title: str
    galleries: Sequence[ClassGallery]
    places: int
    side: int


class Chart(NamedTuple):
    """A picture without words, so that no name depends on a font or a parser."""

    key: str
    title: str
    png: bytes


class Charts(NamedTuple):
    """Charts side by side. `legend` has pairs of a colour and its meaning."""

    charts: Sequence[Chart]
    legend: Sequence[tuple[str, str]] = ()


class Matrix(NamedTuple):
    """A chart whose rows and columns are classes. `names` has each row's number and name, if they are few."""

    chart: Chart
    names: Sequence[tuple[int, str]]


Block = Table | Gallery | ClassGalleries | Charts | Matrix


class Section(NamedTuple):
    title: str
    text: str
    blocks: Sequence[Block]
