"""Finding a recipe's mistakes, and the name that was probably meant."""

import difflib
import pkgutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from sfda_lightning.options import check_choice

T = TypeVar("T")
WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: '"none"'}


@contextmanager
def within(place: str, kinds: type[Exception] | tuple[type[Exception], ...] = ValueError) -> Iterator[None]:
    """Raise these errors again as ValueErrors that say where the mistake is."""
    try:
        yield
    except kinds as error:
        raise ValueError(f"In {place}: {error}") from error


def nearest(name: object, choices: Iterable[object]) -> str:
    """A question that names the closest of `choices`, or nothing if none is close."""
    spellings = {str(choice).casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).casefold(), spellings, 1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""


def check_name(what: str, name: object, choices: Collection[object]) -> None:
    try:
        check_choice(what, name, list(choices))
    except ValueError as error:
        raise ValueError(f"{error}{nearest(name, choices)}") from None


def check_value(name: str, value: object, annotation: Any) -> None:
    """Refuse a value that does not fit an annotation made of plain types or literals. Any other lets all pass."""
    kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if all(kind is NoneType or get_origin(kind) is Literal for kind in kinds):
        check_name(name, value, [choice for kind in kinds for choice in get_args(kind) or [None]])
    fits = type(value) in kinds or (type(value) is int and float in kinds)
    if all(kind in list(WORDS) for kind in kinds) and not fits:
        raise ValueError(f"{name} must be {' or '.join(WORDS[kind] for kind in kinds)}, not {value!r}.")


def imported(name: str, base: type[T], base_name: str) -> type[T]:
    """A user's subclass of `base`, named as "module:Class"."""

    def fits(found: object) -> bool:
        return isinstance(found, type) and issubclass(found, base)

    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        module, _, attribute = name.partition(":")
        advice = " Is its module installed, or on PYTHONPATH?"
        if module in sys.modules:
            advice = nearest(attribute, [key for key, it in vars(sys.modules[module]).items() if fits(it)])
        raise ValueError(f"Cannot import {name!r}: {error}.{advice}") from error
    if not fits(found):
        raise ValueError(f"{name!r} is not a subclass of {base_name}.")
    return found
