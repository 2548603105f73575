"""Turning a flat table of settings into a fit, and refusing mistakes before hours are spent."""

from typing import Any

import sfda_lightning
from sfda_lightning.experiments.run import Stage, defaults
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.options import check_choice

DATA_SETTINGS = ("batch_size", "holdout")


def stage(settings: dict[str, Any], data: dict[str, Any]) -> Stage:
    """`method`, `preset`, a length and the DataModule's settings are picked out. The rest are the method's."""
    options = dict(settings)
    method, preset = options.pop("method", None), options.pop("preset", None)
    methods = {name: it for name, it in vars(sfda_lightning).items() if _is_method(it)}
    check_choice("method", method, methods)
    if preset:
        check_choice(f"{method}'s preset", preset, ["PAPER" if hasattr(methods[method], "PAPER") else None])
        options |= getattr(methods[method], preset)
    epochs, steps = options.pop("epochs", None), options.pop("steps", None)
    data = data | {name: options.pop(name) for name in DATA_SETTINGS if name in options}
    for length in (epochs, steps):
        if length is not None and (type(length) is not int or length < 1):
            raise ValueError(f"A length is a whole number of epochs or steps, 1 or more, not {length!r}.")
    for name in options:
        check_choice(f"An argument of {method}", name, defaults(method))
    return Stage(method, data, options, epochs, steps)


def _is_method(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, ClassifierModule) and value is not sfda_lightning.Method
