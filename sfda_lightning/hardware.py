"""What the machine can do fast."""

import ctypes
import platform
from typing import Literal

import torch

TINY = 16  # pixels
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def fast_precision(image_size: int = 224, accelerator: str = "auto") -> Literal["bf16-mixed", "32-true"]:
    """bf16 where the Trainer's `accelerator` computes in it. Emulated bf16 is slower than fp32."""
    if image_size <= TINY:  # on the CPU, a strided bf16 convolution of a 1 x 1 map leaves its gradient uninitialised
        return "32-true"
    if accelerator == "cpu" or not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        native = torch.cpu._is_avx512_bf16_supported()
    else:
        native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16-mixed" if native else "32-true"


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
