"""Watching a step's tensor operations on the CPU, to see what would hold up a GPU."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sfda_lightning.internals import TorchDispatchMode, tree_leaves

READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu}  # on the CPU these reach no operator
INDEXING = {"index", "index_put", "index_put_"}


class Operations(TorchDispatchMode):
    """Counts operators, notes the `largest` result, and lists in `waits` those that need a value from the device."""

    def __init__(self) -> None:
        super().__init__()
        self.count, self.largest = 0, 0
        self.waits: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        if operator.overloadpacket.__name__ in INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)
        self.waits += [str(operator)] * waits
        result = operator(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(each.numel() for each in tree_leaves(result) if isinstance(each, Tensor))])
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, waits: list[str]) -> None:
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in READS:
            self.waits.append(function.__name__)
        return function(*args, **(kwargs or {}))


class WatchStep(Callback):
    """Fills `operations` from the end of the second step to the end of the third, hooks and all, then stops the fit."""

    def __init__(self) -> None:
        self.operations, self._modes = Operations(), ExitStack()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 2:
            self._modes.enter_context(self.operations)
            self._modes.enter_context(_Reads(self.operations.waits))
        elif trainer.global_step == 3:
            self._modes.close()
            trainer.should_stop = True

    def on_exception(self, *_: Any) -> None:
        self._modes.close()
