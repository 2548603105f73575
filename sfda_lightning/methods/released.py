"""The defaults of 0.1.0 that have changed since. Its checkpoints and run records leave them unsaid."""

from typing import Any

DEFAULTS: dict[str, dict[str, Any]] = {
    "EBPR": {
        "lr": 0.01,
        "target_statistics": False,
        "features": "bottleneck",
        "clusters_per_class": 4,
        "epsilon": 0.05,
        "vote": "product",
        "class_energy": "logits",
        "threshold_scale": 1.0,
        "contrast": "hard",
        "temperature": 0.1,
    }
}


def unsaid(method: str, stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a run of 0.1.0 had, and that are missing or None among its `stored` ones."""
    found = {name: value for name, value in DEFAULTS.get(method, {}).items() if stored.get(name) is None}
    return {name: value for name, value in found.items() if name != "lr" or stored.get("optimizer") == "sgd"}


def as_recorded(method: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options as they name a record. Spelling out the old defaults names 0.1.0's, and nothing else can."""
    if not (old := DEFAULTS.get(method)):
        return options
    if old.keys() <= options.keys():
        return {name: value for name, value in options.items() if name not in old or old[name] != value}
    return options | {"defaults": 2}
