"""Matching class names that people spell in different ways."""

import difflib
import re
from bisect import bisect
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice

from sfda_lightning.models.names import normalised

NEIGHBOURS = 100  # names on each side in a sorted list, among which the nearest is sought
_DECIMAL = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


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


class Spellings:
    """Finds the name, among very many, that a text in a spreadsheet means."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = dict.fromkeys(names)
        self._alike: dict[str, list[str]] = {}
        for name in self.names:
            self._alike.setdefault(_loosely(name), []).append(name)

    def find(self, text: str) -> str | None:
        """None unless just one name fits. An exact match wins."""
        fitting = self._fitting(text)
        return fitting[0] if len(fitting) == 1 else None

    def same_number(self, text: str) -> list[str]:
        """The names that are this number: a spreadsheet saves 007 as 7, and 1.0 as 1."""
        value = _value(text)
        return [] if value is None else self._by_value.get(value, [])

    def why_not(self, text: str, kind: str) -> str:
        """A sentence on why `find` gave None."""
        if fitting := self._fitting(text):
            return f"the {kind} {text!r} could be any of {examples(fitting)}."
        return f"there is no {kind} {text[:200]!r}. The nearest is {self._nearest(text[:200])!r}."

    def _fitting(self, text: str) -> list[str]:
        alike = self._alike.get(_loosely(text), [])
        return [name for name in alike if name.strip() == text.strip()] or alike or self.same_number(text)

    def _nearest(self, text: str) -> str:
        # A slip leaves the start or the end of a name as it was, so difflib need see only a few of them.
        key, near = _loosely(text), set()
        for step, ordered in self._sorted.items():
            at = bisect(ordered, key[::step])
            reach = NEIGHBOURS if len(ordered) > 20 * NEIGHBOURS else len(ordered)
            near |= {name[::step] for name in ordered[max(at - reach, 0) : at + reach]}
        return self._alike[difflib.get_close_matches(key, near, 1, cutoff=0)[0]][0]

    @cached_property
    def _sorted(self) -> dict[int, list[str]]:
        return {step: sorted(name[::step] for name in self._alike) for step in (1, -1)}

    @cached_property
    def _by_value(self) -> dict[float, list[str]]:
        names: dict[float, list[str]] = {}
        for name in self.names:
            if (value := _value(name)) is not None:
                names.setdefault(value, []).append(name)
        return names


def _loosely(name: str) -> str:
    return normalised(" ".join(name.split()))  # pasted text has stray and non-breaking spaces


def _value(text: str) -> float | None:
    return float(text) if _DECIMAL.fullmatch(text) else None


def examples(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, for an error message."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(repr, islice(items, limit))) + more
