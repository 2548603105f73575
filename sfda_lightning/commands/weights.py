"""Finding a network's weights in a state dict or a checkpoint, without running any code from the file."""

import logging
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sfda_lightning.data.names import examples
from sfda_lightning.models import model_file

log = logging.getLogger(__name__)


class Skipped:
    """Stands in for each object that `weights_only` refuses, such as a Namespace among the hyper-parameters."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class Place(NamedTuple):
    """A state dict in a file, and the start of one network's keys in it."""

    name: str  # the keys that lead to the network, joined by dots
    state: Mapping[str, Any]
    prefix: str

    @property
    def weights(self) -> dict[str, Any]:
        return {key.removeprefix(self.prefix): it for key, it in self.state.items() if key.startswith(self.prefix)}


def is_model_file(file: Path) -> bool:
    """Whether `Classifier.save` wrote it, under whatever name."""
    try:
        with safe_open(file, framework="pt") as opened:
            return model_file.METADATA_KEY in (opened.metadata() or {})
    except Exception:
        return False


def read(file: Path) -> Mapping[str, Any]:
    """All the plain data and tensors in a file of `torch.save` or safetensors."""
    try:
        content = load_file(file) if file.suffix == ".safetensors" else _unpickled(file)
    except PermissionError:
        raise
    except Exception as error:  # a damaged file can make either reader raise anything
        raise ValueError(
            f"{file} is cut short, or is no state dict or checkpoint that can be read without running its code. "
            "Copy it again, or save it with torch.save(network.state_dict(), file)."
        ) from error
    if not isinstance(content, Mapping) or not any(_state_dicts(content)):
        raise ValueError(
            f"{file} holds no state dict. A whole pickled network is not read, since that would run its code: "
            "save it with torch.save(network.state_dict(), file)."
        )
    return content


def _unpickled(file: Path) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        refused = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(Skipped, name) for name in refused]):
        return torch.load(file, "cpu", weights_only=True)


def fill(network: nn.Module, content: Mapping[str, Any], file: Path, prefix: str | None = None) -> None:
    """Load every weight of the network from what `read` gave, or say what does not fit.

    They may be nested at any depth, under any prefix, as DataParallel, torch.compile and Lightning leave them.
    """
    own = network.state_dict()
    place = _place(own, content, file, prefix)
    counters = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}  # old files lack them
    weights = counters | place.weights
    if misfits := list(_misfits(own, weights)):
        raise ValueError(
            f"The weights in {file} do not fit {type(network).__name__}: {'; '.join(misfits)}. "
            "Check the network's name, --classes, --image-size and --arg."
        )
    model_file.fill(network, weights, file)
    if beside := [
        key for key, it in place.state.items() if isinstance(it, Tensor) and not key.startswith(place.prefix)
    ]:
        log.warning("Of %s, only %s is used, and not %s.", file, place.name, examples(beside, 3))


def _state_dicts(content: Mapping[Any, Any], name: str = "") -> Iterator[Place]:
    state = {key: value for key, value in content.items() if isinstance(key, str)}
    if any(isinstance(value, Tensor) for value in state.values()):
        yield Place(name, state, "")
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _state_dicts(value, f"{name}{key}.")


def _place(own: Mapping[str, Any], content: Mapping[str, Any], file: Path, chosen: str | None) -> Place:
    """Where most of the network's keys are."""
    scored = []
    for name, state, _ in _state_dicts(content):
        cuts = ((key, at) for key in state for at in range(len(key)) if at == 0 or key[at - 1] == ".")
        counts = Counter(key[:at] for key, at in cuts if key[at:] in own)
        scored += [(count, Place((name + prefix).rstrip("."), state, prefix)) for prefix, count in counts.items()]
    if not scored:
        theirs = max([list(place.state) for place in _state_dicts(content)], key=len)
        raise ValueError(
            f"The weights in {file} are of another network: they have {examples(theirs, 3)}, "
            f"where this one has {examples(list(own), 3)}."
        )
    most = max(count for count, _ in scored)
    best = [place for count, place in scored if count == most]
    names = " or ".join(place.name or "''" for place in best)
    if chosen is not None:
        chosen = chosen.rstrip(".")
        named = [place for _, place in scored if place.name == chosen]
        best = named or [place for place in best if place.name.startswith(f"{chosen}.")]
        if not best:
            raise ValueError(f"{file} has no such network under {chosen!r}. Give --prefix {names}.")
    if len(best) > 1:
        raise ValueError(f"{file} holds {len(best)} such networks. Choose one with --prefix {names}.")
    return best[0]


def _misfits(own: Mapping[str, Any], weights: Mapping[str, Any]) -> Iterator[str]:
    if missing := [key for key in own if key not in weights]:
        yield f"the file lacks {examples(missing, 3)}"
    if surplus := [key for key in weights if key not in own]:
        yield f"the network has no {examples(surplus, 3)}"
    shaped = [key for key, it in own.items() if isinstance(weights.get(key), Tensor) and not is_lazy(it)]
    if unlike := [key for key in shaped if weights[key].shape != own[key].shape]:
        first, more = unlike[0], f", and {len(unlike) - 1} more differ" if unlike[1:] else ""
        yield f"{first!r} is {list(weights[first].shape)} in the file and {list(own[first].shape)} in the network{more}"
