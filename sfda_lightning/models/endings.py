"""What a network returns: where its logits are, and what it does to them last."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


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


def main_output(output: Any) -> Tensor:
    """The logits, or the probabilities, among what a classifier returns."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, (tuple, list)):  # torch 2.6 cannot compile a union
        output = output[0]
    if not isinstance(output, Tensor):
        raise TypeError("The module must return logits: alone, first in a tuple, or under the key 'logits'.")
    return output


def with_main_output(output: Any, main: Tensor) -> Any:
    if isinstance(output, Tensor):
        return main
    if hasattr(output, "_fields"):
        return type(output)(main, *output[1:])
    if isinstance(output, tuple | list):
        return type(output)([main, *output[1:]])
    output["logits"] = main
    return output
