"""Making sure that a listed path, once it has lost its leading folders, still means the same file."""

import filecmp
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from sfda_lightning.data.files import IMAGE_SUFFIXES
from sfda_lightning.data.layout import WRAPPERS, canonical
from sfda_lightning.data.splits import split_named

Parts = tuple[str, ...]

# Domains and splits share their file names, so one's list would seem to fit another's folder.
_TWINS = (
    frozenset({"amazon", "dslr", "webcam", "art", "clipart", "product", "real"}),
    frozenset({"clipart", "infograph", "painting", "quickdraw", "real", "sketch", "cartoon"}),
    frozenset({"source", "target"}),
)


def refuse_namesakes(moves: Mapping[Parts, Mapping[str, Path]], folder: Path, list_file: Path) -> None:
    """Raise if the leading folders that were dropped from the paths, their "start", mean another folder than `folder`.

    `moves` maps each start to the rest of each path, and that to the file that was found for it.
    """
    # If one start has this folder's name, a start with another name is a different folder.
    is_named = any(_last_names(start)[-1:] == _last_names(folder.parts)[-1:] for start in moves)
    for start, files in moves.items():
        if os.access(exact := Path("/", *start), os.R_OK) and exact.samefile(folder):
            continue
        neighbour = is_named and _last_names(start)[-1:] != _last_names(folder.parts)[-1:]
        if (twins := _twins(start, folder)) or (neighbour and len({other[:-1] for other in moves}) == 1):
            listed, given = twins or (start[-1], folder.name)
            raise ValueError(
                f"{list_file} lists images of {listed!r}, but the folder holds {given!r}. Pass the folder that holds "
                "both as root. If they are the same images, write the paths relative to the root."
            )
        for place in _places(start, folder, list_file):
            if rest := _other_file(place, files):
                raise ValueError(
                    f"{list_file} names {place / rest}, and {files[rest]} is not that file. Pass {place} as root. "
                    "To read the other files, write the paths relative to the root."
                )


def _last_names(parts: Parts) -> list[str]:
    return [canonical(part) for part in parts if part not in WRAPPERS]


def _shared_end(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _twins(start: Parts, folder: Path) -> tuple[str, str] | None:
    """The names by which the two are different domains, splits or numbered parts of one data set."""
    listed, given = _last_names(start), _last_names(folder.parts)
    for twins in _TWINS:
        ours, theirs = twins.intersection(listed[-2:]), twins.intersection(given[-2:])
        if ours and theirs and not ours & theirs:
            return min(ours), min(theirs)
    shared = _shared_end(listed, given)
    if shared == min(len(listed), len(given)):
        return None
    one, other = listed[-shared - 1], given[-shared - 1]
    if split_named(one) and split_named(other) and split_named(one) != split_named(other):
        return one, other
    return (one, other) if not shared and _series(one) == _series(other) else None


def _series(name: str) -> str:
    """The same for cam1 and cam12, or for site-a and site-b, but not for visda17 and visda2017."""
    return re.sub(r"\b[a-z]$", "@", re.sub(r"\d{1,3}", "#", name))


def _places(start: Parts, folder: Path, list_file: Path) -> Iterator[Path]:
    """Other folders of this machine that the start could mean."""
    anchors = [folder, list_file.absolute().parent, Path.cwd(), *folder.parents]
    places = [anchor / os.path.expanduser("/".join(start)) for anchor in anchors]  # noqa: PTH111 (it never raises)
    shared = _shared_end(start, folder.parts)
    if shared < min(len(start), len(folder.parents)):
        places.append(folder.parents[shared].joinpath(*start[-shared - 1 :]))
    places = [place for place in dict.fromkeys(places) if os.access(place, os.R_OK | os.X_OK) and place.is_dir()]
    # The places are in order of likelihood, so those after the folder itself do not matter.
    return takewhile(lambda place: not place.samefile(folder), places)


def _other_file(place: Path, files: Mapping[str, Path]) -> str | None:
    """A path that shows that `place` holds other images than `files`. None if it holds copies of them, or none."""
    if present := [rest for rest in files if (place / rest).is_file()]:
        return next((rest for rest in present if not filecmp.cmp(place / rest, files[rest], False)), None)
    first = next(iter(files))
    beside = (path.name.lower() for path in (place / first).parent.glob("*"))
    return first if any(name.endswith(IMAGE_SUFFIXES) for name in beside) else None
