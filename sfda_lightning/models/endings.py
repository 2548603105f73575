"""What a network returns: where its logits are, and what it does to them last."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Key = int | str | None  # the logits' place in a tuple or a dict; None is the first, or "logits"
_USUAL = "Return the logits alone, first in a tuple, or under the key 'logits'."


class Ending(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]  # a softmax loses the logits' mean, which no probability depends on


ENDINGS = {
    "logits": Ending(lambda logits: logits, lambda output: output),
    "softmax": Ending(lambda logits: logits.softmax(1), lambda output: output.clamp(min=1e-37).log()),
    "log_softmax": Ending(lambda logits: logits.log_softmax(1), lambda output: output),
    "sigmoid": Ending(torch.sigmoid, lambda output: output.logit(1e-7)),
    "log_sigmoid": Ending(F.logsigmoid, lambda output: output.exp().logit(1e-7)),
}


def ending_of(outputs: Tensor) -> str:
    """The ending that made these rows out of logits that lay far to both sides of zero."""
    for name, probabilities in [("{}", outputs), ("log_{}", outputs.exp())]:
        if ((probabilities >= 0) & (probabilities <= 1)).all():
            adds_up = outputs.shape[1] > 1 and (probabilities.sum(1) - 1).abs().max() < 1e-3
            return name.format("softmax" if adds_up else "sigmoid")
    return "logits"


def key_of(output: Any, images: int, classes: int) -> Key:
    """Where the logits are, if they are not in the usual place: the one part with a number for each class."""
    if not isinstance(output, Mapping | tuple | list):
        return None
    parts = dict(output) if isinstance(output, Mapping) else dict(enumerate(output))
    sizes = (images * classes, images) if classes == 2 else (images * classes,)  # one logit may serve two classes
    tensors = {key: it for key, it in parts.items() if isinstance(it, Tensor) and it.is_floating_point()}
    fitting = [key for key, it in tensors.items() if it.shape[:1] == (images,) and it.numel() in sizes]
    if "logits" in parts or (0 in fitting and not isinstance(output, Mapping)) or not fitting:
        return None
    if len(fitting) > 1:
        raise TypeError(f"Any of the module's outputs {fitting} could be the logits of {classes} classes. {_USUAL}")
    return fitting[0]


def main_output(output: Any, key: Key = None) -> Tensor:
    """The logits, or the probabilities, among what a classifier returns."""
    if isinstance(output, Mapping):
        output = output.get("logits" if key is None else key)
    elif isinstance(output, (tuple, list)):  # torch 2.6 cannot compile a union
        output = output[int(key or 0)]
    if not isinstance(output, Tensor):
        raise TypeError(f"The module must return logits, with a number for each name in classes=. {_USUAL}")
    return output


def with_main_output(output: Any, main: Tensor, key: Key) -> Any:
    if isinstance(output, Tensor):
        return main
    if isinstance(output, tuple | list):
        parts = [main if at == (key or 0) else part for at, part in enumerate(output)]
        return type(output)(*parts) if hasattr(output, "_fields") else type(output)(parts)
    output["logits" if key is None else key] = main
    return output
