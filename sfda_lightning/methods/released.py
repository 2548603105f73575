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


def unsaid(method: type, stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a run of 0.1.0 had, and that are missing or None among its `stored` ones."""
    unused = {"lr": stored.get("optimizer", "sgd") != "sgd", "clusters_per_class": stored.get("random_clusters")}
    return {name: it for name, it in _defaults(method).items() if stored.get(name) is None and not unused.get(name)}


def as_recorded(method: type, options: dict[str, Any]) -> dict[str, Any]:
    """The options as they name a record. Spelling out the old defaults names 0.1.0's, and nothing else can."""
    if unsaid(method, options):
        return options | {"defaults": 2}
    if (old := _defaults(method)) and options.get("optimizer", "sgd") != "sgd":
        old = old | {"lr": None}  # only SGD's has changed
    return {name: it for name, it in options.items() if (name, it) not in old.items()}


def _defaults(method: type) -> dict[str, Any]:
    return next((DEFAULTS[kind.__name__] for kind in method.__mro__ if kind.__name__ in DEFAULTS), {})
