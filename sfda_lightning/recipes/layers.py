"""Reading a recipe's file and those that it builds on, and laying their settings over each other."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from sfda_lightning.options import check_choice

FOLDER = Path(__file__).parent / "files"
LENGTHS = ("epochs", "steps")
KEYS: dict[str, type] = {
    **dict.fromkeys(["extends", "borrows", "title", "datamodule", "setting"], str),
    **dict.fromkeys(["tasks", "metrics", "notes"], list),
    **dict.fromkeys(["multi_source", "per_class"], bool),
    "shared_classes": int,
    **dict.fromkeys(["domains", "data", "model", "source", "adaptation"], dict),
}
TABLES_OF_TABLES = ("sources", "rows", "variants", "studies", "published")

Layer = dict[str, Any]


class Setting(NamedTuple):
    value: Any
    ours: bool


def packaged() -> list[str]:
    """The recipes in the package. A file whose name starts with an underscore only holds what they share."""
    return sorted(path.stem for path in FOLDER.glob("[!_]*.toml"))


def read(name: str | Path, children: tuple[Path, ...] = ()) -> list[Layer]:
    """A recipe's layers, the most basic first. A path is relative to the file that names it."""
    path = FOLDER / f"{name}.toml"
    if isinstance(name, Path) or name.endswith(".toml"):
        path = ((children[-1].parent if children else Path()) / Path(name).expanduser()).resolve()
    if not path.is_file():
        raise ValueError(f"There is no recipe {str(name)!r}. Give a .toml file, or one of {', '.join(packaged())}.")
    if path in children:
        raise ValueError(f"{path} extends itself. Remove one `extends` from the circle.")
    try:
        layer = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check(layer)
    except ValueError as error:
        raise ValueError(f"{path} is not a recipe: {error}") from error
    parent = layer.get("extends") or layer.get("borrows")
    layers = read(parent, (*children, path)) if parent else []
    if "borrows" in layer:
        layers[-1]["borrowed"] = True
    return [*layers, layer]


def merge(tables: Iterable[tuple[Layer, dict[str, Any]]], base: dict[str, Setting] | None = None) -> dict[str, Setting]:
    """Each layer's table of settings laid over those before it. Either kind of length replaces the other."""
    merged = dict(base or {})
    for layer, table in tables:
        own = {name: Setting(value, "borrowed" in layer) for name, value in table.items() if name != "ours"}
        own |= {name: Setting(value, True) for name, value in table.get("ours", {}).items()}
        if all(name in own for name in LENGTHS):
            raise ValueError("A length is either `epochs` or `steps`, not both.")
        if any(name in own for name in LENGTHS):
            merged = {name: setting for name, setting in merged.items() if name not in LENGTHS}
        merged |= own
    return merged


def values(settings: dict[str, Setting]) -> dict[str, Any]:
    """TOML has no null, so "none" stands for it."""
    return {name: None if value == "none" else value for name, (value, _) in settings.items()}


def _check(layer: Layer) -> None:
    for key, value in layer.items():
        check_choice("A top-level key", key, [*KEYS, *TABLES_OF_TABLES])
        if not isinstance(value, kind := KEYS.get(key, dict)):
            raise ValueError(f"{key} must be a {kind.__name__}, not {value!r}.")
        tables = layer[key] if key in TABLES_OF_TABLES else {key: value} if kind is dict else {}
        for name, table in tables.items():
            if not isinstance(table, dict) or not isinstance(table.get("ours", {}), dict):
                raise ValueError(f"{name} and its `ours` must be tables of settings, as in `ours.epochs = 10`.")
    if "extends" in layer and "borrows" in layer:
        raise ValueError("it may have `extends` or `borrows`, not both.")
