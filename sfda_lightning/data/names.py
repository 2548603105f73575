"""Matching class names that people spell in different ways."""

import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice


def normalised(name: str) -> str:
    """A name without the differences that we ignore: letter case, `_` against a space, Unicode normal form."""
    return unicodedata.normalize("NFC", name.casefold()).replace("_", " ")


def match_names(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """The position in `classes` of each name that is there. An exact match wins."""
    alike: dict[str, list[int]] = {}
    for position, name in enumerate(classes):
        alike.setdefault(normalised(name), []).append(position)
    positions = {}
    for name in set(names):
        candidates = alike.get(normalised(name), [])
        candidates = [position for position in candidates if classes[position] == name] or candidates
        if len(candidates) > 1:
            raise ValueError(
                f"The label {name!r} could mean any of the classes {[classes[at] for at in candidates]}. "
                "Give each class a name of its own, and spell the label exactly like one of them."
            )
        if candidates:
            positions[name] = candidates[0]
    return positions


def examples(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, for an error message."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(repr, islice(items, limit))) + more
