"""What the machine can do fast."""

import copy
import ctypes
import platform
from typing import Literal

import torch

from sfda_lightning.internals import cpu_has_bf16
from sfda_lightning.models import Classifier
from sfda_lightning.models.layers import convolutions, is_convolutional

TINY = 16  # pixels, at which a ResNet strides a 1 x 1 map
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def fast_precision(image_size: int | Classifier = 224, accelerator: str = "auto") -> Literal["bf16-mixed", "32-true"]:
    """bf16 where the Trainer's `accelerator` computes in it, and computes right. Emulated bf16 is slower than fp32.

    Pass the model itself, or its `image_size` if it is not built yet.
    """
    if image_size <= TINY if isinstance(image_size, int) else strides_one_pixel(image_size):
        return "32-true"
    if accelerator == "cpu" or not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        native = cpu_has_bf16()
    else:
        native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16-mixed" if native else "32-true"


@torch.no_grad()
def strides_one_pixel(model: Classifier) -> bool:
    """Whether a strided convolution gets a 1 x 1 map. On the CPU, torch leaves its bf16 gradient uninitialised."""
    if not is_convolutional(model):
        return False
    probe, maps, size = copy.deepcopy(model).eval(), set(), model.preprocessing.image_size
    for layer in convolutions(probe):
        if max(layer.stride) > 1:
            layer.register_forward_pre_hook(lambda _, inputs: maps.add(inputs[0].shape[2:]))
    with torch.compiler.set_stance("force_eager"):
        probe(probe.mean.new_zeros(1, 3, size, size))
    return (1, 1) in maps


def keep_freed_memory(keep: bool) -> None:
    """Have glibc reuse a step's large tensors. By itself it gives them back, and each step faults them in again.

    Turning this off returns the memory, and leaves the limits that glibc settles on when large blocks are freed.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(M_MMAP_MAX, 0 if keep else 2**16)
    libc.mallopt(M_TRIM_THRESHOLD, -1 if keep else 2**26)
    if not keep:
        libc.malloc_trim(0)
