"""What the machine can do fast."""

from typing import Literal

import torch


def fast_precision() -> Literal["bf16-mixed", "32-true"]:
    """bf16 where the device that Lightning picks computes in it. Emulated bf16 is slower than fp32."""
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = not torch.backends.mps.is_available() and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if native else "32-true"
