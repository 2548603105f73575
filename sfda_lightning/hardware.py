"""What the machine can do fast."""

from typing import Literal

import torch

TINY = 16  # pixels


def fast_precision(image_size: int = 224) -> Literal["bf16-mixed", "32-true"]:
    """bf16 where the device that Lightning picks computes in it. Emulated bf16 is slower than fp32."""
    if image_size <= TINY:  # on the CPU, a strided bf16 convolution of a 1 x 1 map leaves its gradient uninitialised
        return "32-true"
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = not torch.backends.mps.is_available() and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if native else "32-true"
