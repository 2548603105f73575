"""Reading a recipe's file and the files that it extends, and merging their settings."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from sfda_lightning.recipes.checks import check_name, check_value, nearest

FOLDER = Path(__file__).parent / "files"
LENGTHS = ("epochs", "steps")
KEYS: dict[str, type] = {
    **dict.fromkeys(["extends", "title", "datamodule", "setting"], str),
    **dict.fromkeys(["tasks", "metrics", "notes"], list),
    **dict.fromkeys(["multi_source", "per_class", "flip"], bool),
    "shared_classes": int,
    **dict.fromkeys(["domains", "data", "model", "source", "adaptation", "ours"], dict),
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
        known = f"Give a .toml file, or one of {', '.join(packaged())}.{nearest(name, packaged())}"
        raise ValueError(f"There is no recipe {str(name)!r}. {known}")
    if path in children:
        raise ValueError(f"{path} extends itself. Remove one `extends` from the circle.")
    try:
        layer = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _check(layer)
    except ValueError as error:
        raise ValueError(f"{path} is not a recipe: {error}") from error
    borrowed = layer.get("ours", {}).get("extends")
    layers = read(parent, (*children, path)) if (parent := layer.get("extends", borrowed)) else []
    if borrowed:  # the base's settings were published for another benchmark, so here they are our choice
        layers[-1]["borrowed"] = True
    return [*layers, layer]


def merge(tables: Iterable[tuple[Layer, dict[str, Any]]], base: dict[str, Setting] | None = None) -> dict[str, Setting]:
    """Later tables override earlier ones. `epochs` also replaces `steps`, and the reverse."""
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
    if "borrows" in layer:
        raise ValueError(f'write `ours.extends = "{layer["borrows"]}"` in place of `borrows`.')
    for key, value in layer.items():
        check_name("A top-level key", key, [*KEYS, *TABLES_OF_TABLES])
        if not isinstance(value, kind := KEYS.get(key, dict)):
            raise ValueError(f"{key} must be a {kind.__name__}, not {value!r}.")
        tables = layer[key] if key in TABLES_OF_TABLES else {key: value} if kind is dict else {}
        for name, table in tables.items():
            if not isinstance(table, dict) or not isinstance(table.get("ours", {}), dict):
                raise ValueError(f"{name} and its `ours` must be tables of settings, as in `ours.epochs = 10`.")
            if "preset" in table | table.get("ours", {}):
                raise ValueError(
                    f'in {name}, write `like = "crco-paper"` or `like = "ebpr-paper"` in place of `preset`.'
                )
    for name in (*layer.get("tasks", []), *layer.get("domains", {}).values()):
        check_value("A task or a domain", name, str)
    for study in layer.get("studies", {}).values():
        for key in study:
            check_name("A study's key", key, ["title", "rows", "notes"])
    for note in (note for table in (layer, *layer.get("studies", {}).values()) for note in table.get("notes", [])):
        if not (isinstance(note, str) or (isinstance(note, dict) and note.keys() == {"rows", "text"})):
            raise ValueError(f'a note is text, or {{ rows = ["shot"], text = "..." }}, not {note!r}.')
    if (ours := layer.get("ours")) and ("extends" in layer or ours != {"extends": str(ours.get("extends"))}):
        raise ValueError("a top-level `ours` holds only `extends`, in place of a plain `extends`.")
    if both := layer.get("rows", {}).keys() & layer.get("variants", {}).keys():
        raise ValueError(f"{min(both)} is under both `rows` and `variants`. Move all its settings to `rows`.")
