"""What the machine can do fast, and what differs between its devices."""

import copy
import ctypes
import multiprocessing
import platform
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Literal

import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator

from sfda_lightning.internals import cpu_has_bf16
from sfda_lightning.models import Classifier
from sfda_lightning.models.layers import convolutions, is_convolutional
from sfda_lightning.models.preprocessing import Size, checked_size, shape_of

TINY = 16  # pixels, at which a ResNet strides a 1 x 1 map
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def fast_precision(
    image_size: Size | Classifier = 224,
    accelerator: str | Accelerator = "auto",
    devices: int | str | list[int] = "auto",
) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """The fastest precision in which a Trainer with this `accelerator` and these `devices` computes right.

    That is bf16 where the hardware has it, fp16 on other CUDA GPUs, and otherwise fp32: emulated bf16 is slower.
    Pass the model itself, or its `image_size` if it is not built yet. CUDA is left uninitialised.
    """
    if accelerator in ("auto", "gpu"):
        accelerator = "mps" if MPSAccelerator.is_available() else "cuda" if CUDAAccelerator.is_available() else "cpu"
    if (accelerator == "cuda" or isinstance(accelerator, CUDAAccelerator)) and CUDAAccelerator.is_available():
        gpus = CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices) or []
        return "bf16-mixed" if _ask_apart(gpus) else "16-mixed"
    if (accelerator == "cpu" or isinstance(accelerator, CPUAccelerator)) and cpu_has_bf16():
        return "32-true" if _too_small_for_bf16(image_size) else "bf16-mixed"
    return "32-true"


def _have_bf16(gpus: list[int]) -> bool:
    return all(torch.cuda.get_device_capability(gpu) >= (8, 0) for gpu in gpus)


def _ask_apart(gpus: list[int]) -> bool:
    """`_have_bf16`, from a child process. Once a process has used CUDA it cannot fork, as DDP in a notebook must."""
    can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    if can_fork and not torch.cuda.is_initialized():
        # The child fails if something else has started the driver here. Then there is nothing left to protect.
        with suppress(RuntimeError), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(_have_bf16, gpus).result()
    return _have_bf16(gpus)


def _too_small_for_bf16(size: Size | Classifier) -> bool:
    if isinstance(size, Classifier):
        return strides_one_pixel(size)
    return max(shape_of(checked_size("image_size", size))) <= TINY


@torch.no_grad()
def strides_one_pixel(model: Classifier) -> bool:
    """Whether a strided convolution gets a 1 x 1 map. On the CPU, torch leaves its bf16 gradient uninitialised."""
    if not is_convolutional(model):
        return False
    probe, maps = copy.deepcopy(model).eval(), set()
    for layer in convolutions(probe):
        if max(layer.stride) > 1:
            layer.register_forward_pre_hook(lambda _, inputs: maps.add(inputs[0].shape[2:]))
    with torch.compiler.set_stance("force_eager"):
        probe(probe.mean.new_zeros(1, 3, *model.preprocessing.crop_shape))
    return (1, 1) in maps


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the host's generator, which draws views, and the device's, which draws dropout. Both are put back after."""
    gpus = [device] if device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(gpus, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.get_device_module(device).manual_seed(seed)
        yield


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
