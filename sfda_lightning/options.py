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
    if open_ended or not (unknown := [name for name in given if name not in known]):
        return
    spelt = {name: f"{home}={{{name!r}: ...}}" for home, it in (elsewhere or {}).items() for name in _keywords(it)[0]}
    own = {name: repr(name) for name in known | (_keywords(beside)[0] if beside else set())}
    name, spelt = unknown[0], spelt | own
    initials = "".join(word[:1] for word in name.split("_"))  # "lr" looks nothing like "learning_rate"
    nearest = [initials] if initials in own else difflib.get_close_matches(name, own, 1, cutoff=0.7)
    nearest = nearest or difflib.get_close_matches(name, spelt, 1, cutoff=0)
    raise TypeError(f"There is no option {name!r}. Did you mean {spelt[nearest[0]]}?")


def _keywords(taker: Any) -> tuple[set[str], bool]:
    """The keywords that it names, and whether it takes others too. A class is taken to pass those on to its bases."""
    while isinstance(taker, partial):
        taker = taker.func
    bases = taker.__mro__ if isinstance(taker, type) else ()
    takers = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)] or [taker]
    names: set[str] = set()
    for each in takers:
        parameters = inspect.signature(each).parameters.values()
        names |= {it.name for it in parameters if it.kind in (it.KEYWORD_ONLY, it.POSITIONAL_OR_KEYWORD)} - {"self"}
        if all(it.kind != it.VAR_KEYWORD for it in parameters):
            return names, False
    return names, True
