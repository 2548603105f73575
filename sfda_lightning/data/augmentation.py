"""Leaving a Dataset's augmentation out. Methods make their own views, and predictions are of the plain images."""

import copy
import re
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision.transforms import v2

from sfda_lightning.data.items import seeded
from sfda_lightning.data.transforms import DEPTH, LONGEST, WRAPPED

DRAWS = 24  # that must agree, or something is random
_AUGMENTING = re.compile("Rand|Aug|Jitter|Gaussian|Elastic|JPEG")


def without_augmentation(holder: Any, left_out: list[str], depth: int = DEPTH) -> Any:
    """A Dataset or transform less torchvision's and timm's random steps, whose names are added to `left_out`.

    Only what leads to such a step is copied, and the user's objects are never changed.
    """
    if _augments(holder):
        left_out.append(type(holder).__name__)
        return v2.Identity()
    if not depth:
        return holder
    before = len(left_out)
    if type(holder) in (list, tuple, nn.Sequential) and len(holder) <= LONGEST:
        steps = [without_augmentation(step, left_out, depth - 1) for step in holder]
        if len(left_out) > before:
            return nn.Sequential(*steps) if isinstance(holder, nn.Sequential) else steps
    parts = {name: it for name, it in getattr(holder, "__dict__", {}).items() if name in WRAPPED or _is_stock(it)}
    parts = {name: without_augmentation(part, left_out, depth - 1) for name, part in parts.items()}
    if len(left_out) == before:
        return holder
    # copy.copy recurses without end on a wrapper whose __getattr__ asks the dataset inside it.
    twin = object.__new__(type(holder)) if hasattr(type(holder), "__getattr__") else copy.copy(holder)
    vars(twin).update(vars(holder) | parts)
    return twin


def _is_stock(step: Any) -> bool:
    return callable(step) and type(step).__module__.startswith(("torchvision.", "timm.data."))


def _augments(step: Any) -> bool:
    """False of a step that is random only in name, such as `RandomInvert(p=1)`."""
    if not (_is_stock(step) and _AUGMENTING.search(type(step).__name__)):
        return False
    if isinstance(chance := getattr(step, "p", getattr(step, "probability", None)), float) and chance < 1:
        return chance > 0
    with seeded(0):
        probe = torch.randint(256, (3, 13, 17), dtype=torch.uint8)
        try:
            first = step(probe.clone())
            return not all(np.array_equal(step(probe.clone()), first) for _ in range(DRAWS))
        except Exception:  # it takes only Pillow images, floats or larger images
            return True
