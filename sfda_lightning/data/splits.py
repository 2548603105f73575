"""Telling folders that hold a split, or all the classes, from folders that are a class."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from sfda_lightning.data.names import examples
from sfda_lightning.models.names import normalised

_SPLIT = re.compile(
    r"(?:(?:seg|data|images?|imgs?|split)[ -])?"
    r"(?:(?P<train>train(?:ing)?(?:val)?)|(?P<validation>val(?:id(?:ation|ate)?)?|dev|eval(?:uation)?)"
    r"|(?P<test>test(?:ing)?|hold[ -]?out))"
    r"(?:[ -]?(?:set|split|data|images?|imgs?|\d+))?"
)
_CONTAINERS = frozenset({"images", "imgs", "img", "data", "dataset", "photos"})


def split_named(name: str) -> str | None:
    """Which split a name such as `Val`, `test_set` or `train2017` stands for: train, validation or test."""
    match = _SPLIT.fullmatch(normalised(name))
    return match.lastgroup if match else None


def refuse_wrappers(root: Path, paths: Iterable[str]) -> None:
    """Raise if the top-level folders of these images' paths are not their classes."""
    inside: dict[str, Counter[str]] = defaultdict(Counter)  # images by sub-folder, and under "" those in none
    for top, *rest in (path.split("/") for path in paths if "/" in path):
        inside[top][rest[0] if rest[1:] else ""] += 1
    splits = sorted(filter(split_named, inside))
    wrappers = splits if len(splits) > 1 else sorted(name for name in inside if _wraps(name, inside))
    if wrappers:
        first = next((name for name in wrappers if split_named(name) == "train"), wrappers[0])
        raise ValueError(
            f"{root} holds {examples(wrappers, 10)}, and a split or a folder of class folders is no class. "
            f"Pass the folder that you mean, such as {root / first}. To read all the images without labels, "
            "pass ImageFolderDataModule(root, labels=False). If these are classes, name them all in classes=[...]."
        )


def _wraps(name: str, inside: dict[str, Counter[str]]) -> bool:
    def is_nested(folder: str) -> bool:
        return inside[folder][""] < inside[folder].total() / 2

    suspect = split_named(name) or normalised(name) in _CONTAINERS
    if not is_nested(name) or not (suspect or len(inside) == 1):
        return False
    children, siblings = inside[name].keys() - {""}, inside.keys() - {name}
    if not siblings:
        return bool(suspect) or len(children) > 1
    # Among several folders that all have sub-folders, "train" is one more vehicle.
    like_its_siblings = len(siblings) > 1 and all(map(is_nested, siblings))
    return bool(children & siblings) or (len(children) > 1 and not like_its_siblings)
