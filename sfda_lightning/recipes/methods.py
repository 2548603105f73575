"""The class that a stage names, and what is known of it before it is built."""

import inspect
import pkgutil
from functools import cache
from typing import Any

import sfda_lightning
from sfda_lightning.methods import Method
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.options import check_choice

BUILT_IN = ("SourceModel", "SHOT", "AaD", "CRCo", "EBPR")


def method_class(name: str) -> type[ClassifierModule]:
    """A built-in module by its name, or a user's method as "module:Class"."""
    if ":" not in str(name):
        check_choice("method", name, [*BUILT_IN, "your_module:YourMethod"])
        return getattr(sfda_lightning, name)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import {name!r}: {error}. Is its module installed, or on PYTHONPATH?") from error
    if not (isinstance(found, type) and issubclass(found, Method)):  # any other module could train on target labels
        raise ValueError(f"{name!r} is not a subclass of sfda_lightning.Method.")
    return found


@cache
def defaults(name: str) -> dict[str, Any]:
    """The arguments that a recipe may set, with their defaults. They include those of the method's bases."""
    arguments = [it for cls in reversed(_lineage(name)) for it in inspect.signature(cls).parameters.values()]
    return {it.name: it.default for it in arguments if it.kind != it.VAR_KEYWORD and it.name not in ("model", "seed")}


@cache  # an edit during a run must not change the run's key
def own_code(name: str) -> list[str]:
    """The text of the user's files that define the method and its bases."""
    modules = {cls.__module__ for cls in _lineage(name) if cls.__module__.split(".")[0] != "sfda_lightning"}
    return [inspect.getsource(pkgutil.resolve_name(f"{module}:")) for module in sorted(modules)]


def _lineage(name: str) -> list[type]:
    return [cls for cls in method_class(name).__mro__ if issubclass(cls, ClassifierModule)]
