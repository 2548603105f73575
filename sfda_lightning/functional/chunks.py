"""Work on a large target, a few thousand images at a time."""

from collections.abc import Callable

from torch import Tensor

ROWS = 4096


def rowwise(
    function: Callable[..., Tensor], *tensors: Tensor, out: Tensor | None = None, rows: int | None = None
) -> Tensor:
    """`function(*tensors)`, where each row of the result needs only the same row of the tensors.

    Only the result is ever whole in memory. `out` may be one of the tensors, and `rows` go at a time.
    """
    count, rows = len(tensors[0]), rows or ROWS
    for start in range(0, max(1, count), rows):
        part = function(*(tensor[start : start + rows] for tensor in tensors))
        out = part.new_empty(count, *part.shape[1:]) if out is None else out
        out[start : start + rows] = part
    return out  # type: ignore[return-value]
