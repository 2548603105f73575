"""Looking inside a user's Dataset, for its parts and for what its transform does."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import ConcatDataset, Subset
from torchvision.transforms import Normalize, v2

DEPTH, LONGEST = 8, 100  # of the wrappers and the lists that are searched for a transform
WRAPPED = ("dataset", "datasets", "subset", "transform", "transforms")


def parts_of(dataset: Any) -> list[Any]:
    """The datasets inside any Subsets and ConcatDatasets."""
    if isinstance(dataset, ConcatDataset):
        return [part for inner in dataset.datasets for part in parts_of(inner)]
    return parts_of(dataset.dataset) if isinstance(dataset, Subset) else [dataset]


def normalisers(dataset: Any) -> dict[str, Any]:
    """torchvision's `Normalize` steps in a Dataset, by the expression that leads to each."""
    return dict(_steps(dataset, lambda step: isinstance(step, Normalize | v2.Normalize)))


def crops(dataset: Any) -> bool:
    """Whether the transform has a step that is named a crop, or is the preset of torchvision's weights."""
    return any(_steps(dataset, lambda it: callable(it) and ("Crop" in type(it).__name__ or hasattr(it, "crop_size"))))


def _steps(
    holder: Any, wanted: Callable[[Any], bool], place: str = "dataset", depth: int = DEPTH
) -> Iterator[tuple[str, Any]]:
    if wanted(holder):
        yield place, holder
    elif depth and isinstance(holder, list | tuple | nn.Sequential):
        for at, step in enumerate(islice(holder, LONGEST)):
            yield from _steps(step, wanted, f"{place}[{at}]", depth - 1)
    elif depth:
        # A torchvision dataset holds its transform under both names, so the first that has one counts.
        names = [name for name in WRAPPED if hasattr(holder, name)]
        inside = (list(_steps(getattr(holder, name), wanted, f"{place}.{name}", depth - 1)) for name in names)
        yield from next(filter(None, inside), [])
