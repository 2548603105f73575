"""Turning a flat table of settings into a fit, and refusing mistakes before hours are spent."""

from typing import Any

from sfda_lightning.experiments.methods import defaults, method_class
from sfda_lightning.experiments.run import Stage
from sfda_lightning.options import check_choice

DATA_SETTINGS = ("batch_size", "holdout")


def stage(settings: dict[str, Any], data: dict[str, Any]) -> Stage:
    """`method`, `preset`, a length and the DataModule's settings are picked out. The rest are the method's."""
    options = dict(settings)
    method, preset = options.pop("method", None), options.pop("preset", None)
    kind = method_class(method)
    if preset:
        check_choice(f"{method}'s preset", preset, ["PAPER" if hasattr(kind, "PAPER") else None])
        options |= getattr(kind, preset)
    epochs, steps = options.pop("epochs", None), options.pop("steps", None)
    data = data | {name: options.pop(name) for name in DATA_SETTINGS if name in options}
    for length in (epochs, steps):
        if length is not None and (type(length) is not int or length < 1):
            raise ValueError(f"A length is a whole number of epochs or steps, 1 or more, not {length!r}.")
    for name in options:
        check_choice(f"An argument of {method}", name, defaults(method))
    return Stage(method, data, options, epochs, steps)
