"""A hash of a call's arguments, code and files included, that is the same in every process."""

import hashlib
import inspect
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning import Callback

MAX_DEPTH = 12  # objects can refer to each other in a circle


def identity(*values: Any) -> str:
    return hashlib.sha256(ascii(_described(values, MAX_DEPTH)).encode()).hexdigest()[:16]


def _described(value: Any, depth: int) -> Any:
    match value:
        case torch.Tensor():
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return value.shape, value.dtype, hashlib.sha256(content.data).hexdigest()
        case str() | Path() if os.path.isfile(value):  # noqa: PTH113 (pathlib raises for a long text)
            with Path(value).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        case list() | tuple() if depth:
            return [_described(each, depth - 1) for each in value]
        case Mapping() if depth:
            return sorted(ascii((key, _described(each, depth - 1))) for key, each in value.items())
        case set() | frozenset() if depth:
            return sorted(ascii(_described(each, depth - 1)) for each in value)
    if depth and (parts := _parts(value)) is not None:
        return type(value), _described(parts, depth - 1)
    return re.sub(r" at 0x\w+", "", repr(value))


def _parts(value: Any) -> Any:
    """What decides how an object behaves, or None if its `repr` says that."""
    match value:
        case type() | ModuleType():
            return None
        case np.ndarray():
            return value.tolist()
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__func__, value.__self__
        case FunctionType():
            outer = inspect.getclosurevars(value)
            constants = {name: it for name, it in outer.globals.items() if isinstance(it, int | float | str)}
            return value.__code__, value.__defaults__, value.__kwdefaults__, outer.nonlocals, constants
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
        case Callback():  # its other attributes change during a fit
            arguments = inspect.signature(type(value)).parameters
            return getattr(value, "arguments", None) or {name: getattr(value, name, None) for name in arguments}
    return getattr(value, "__dict__", None)
