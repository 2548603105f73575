"""What every DataModule yields."""

from typing import NamedTuple

from torch import Tensor

UNLABELLED = -1
UNKNOWN = "(unknown)"  # in an open set, the name of the class of all that the model lacks


class Batch(NamedTuple):
    """8-bit RGB images at the model's `resize`, their rows in the data set, and their labels.

    A label is a position in the model's classes, `UNLABELLED`, or, in an open set, the number of classes for "unknown".
    """

    images: Tensor
    indices: Tensor
    labels: Tensor
