"""Checking arguments."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a value that is not among `choices`, naming them."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_positive(**values: float | None) -> None:
    """Refuse any of the named values that is given and not above zero."""
    for name, value in values.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, not {value!r}.")


def check_spelling(
    given: Iterable[str],
    taker: Callable[..., Any],
    beside: Callable[..., Any] | None = None,
    elsewhere: Mapping[str, Callable[..., Any]] | None = None,
) -> None:
    """Refuse a keyword that `taker` lacks, and name the nearest one of its own or of the function `beside` it.

    `elsewhere` maps an argument that holds further options to what takes those.
    """
    known, open_ended = _keywords(taker)
    for name in () if open_ended else set(given) - known:
        homes = [home for home, other in (elsewhere or {}).items() if name in _keywords(other)[0]]
        [nearest] = difflib.get_close_matches(name, known | (_keywords(beside)[0] if beside else set()), 1, cutoff=0)
        advice = f"It belongs in {homes[0]}={{{name!r}: ...}}. The nearest here is" if homes else "Did you mean"
        raise TypeError(f"There is no option {name!r}. {advice} {nearest!r}{'.' if homes else '?'}")


def _keywords(taker: Any) -> tuple[set[str], bool]:
    """The keywords that it names, and whether it takes others too. A class is taken to pass those on to its bases."""
    while isinstance(taker, partial):
        taker = taker.func
    takers = (
        [kind.__init__ for kind in taker.__mro__ if "__init__" in vars(kind)] if isinstance(taker, type) else [taker]
    )  # type: ignore[misc]
    names: set[str] = set()
    for each in takers:
        parameters = inspect.signature(each).parameters.values()
        names |= {it.name for it in parameters if it.kind in (it.KEYWORD_ONLY, it.POSITIONAL_OR_KEYWORD)} - {"self"}
        if all(it.kind != it.VAR_KEYWORD for it in parameters):
            return names, False
    return names, True
