"""From --device and its relatives to the Trainer's arguments."""

import sys
from typing import Any

import torch
from lightning.pytorch.accelerators import AcceleratorRegistry

from sfda_lightning.commands.parsing import UsageError


def trainer_options(device: dict[str, Any], devices: int | str | list[int] | None = None) -> dict[str, Any]:
    """Refuses a device that is not there. Progress bars are only for a terminal."""
    options: dict[str, Any] = device | {"enable_progress_bar": sys.stdout.isatty()}
    if devices:
        if isinstance(device.get("devices"), list):
            raise UsageError("--device cuda:N is one GPU. For several, give only --devices, like 2 or 0,2.")
        options["devices"] = devices
    if isinstance(options.get("devices"), list) and options.setdefault("accelerator", "cuda") != "cuda":
        raise UsageError(f"only GPUs have numbers. Give --devices a count for {options['accelerator']}.")
    _refuse_missing(options.get("accelerator"), options.get("devices"))
    return options


def _refuse_missing(accelerator: str | None, devices: object) -> None:
    if accelerator and not AcceleratorRegistry[accelerator]["accelerator"].is_available():
        raise ValueError(f"torch finds no {accelerator} device here. Try --device cpu.")
    if accelerator in ("cuda", None) and (count := torch.cuda.device_count()):
        needed = max(devices) + 1 if isinstance(devices, list) else devices
        if isinstance(needed, int) and needed > count:
            raise ValueError(f"torch finds only {count} GPU(s) here, numbered from 0.")
