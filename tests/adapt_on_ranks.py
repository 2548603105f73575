"""A user's script for test_several_devices.py: FOLDER STRATEGY DEVICES NODES."""

import os
import sys
from pathlib import Path

import torch

from sfda_lightning import adapt, predict
from sfda_lightning.reporting import method_sections, sections
from tests.toy_guide import Reads


def run(folder, out, **trainer):
    trainer |= {"accelerator": "cpu", "enable_progress_bar": False, "precision": "32-true"}
    options = {"guide": Reads(), "labels": {"000.png": "blue"}, "setting": "open", "trainer_options": trainer}
    result = adapt(folder / "source.safetensors", folder / "photos", folder / out, epochs=2, **options)
    predict(result.model, folder / "photos", folder / out / "again.csv", open_set=True, trainer_options=trainer)
    return result.method.guide.consensus, result.method.census.prior, result.after.logits, str(result.verdict)


def main(folder, strategy, devices, nodes, **environment):
    os.environ |= environment
    sections.feature_maps = method_sections.curves = lambda *_: None  # figures take most of a toy run's time
    found = run(Path(folder), "several", strategy=strategy, devices=int(devices), num_nodes=int(nodes))
    torch.save(found, Path(folder, f"returned-{torch.distributed.get_rank() if strategy == 'ddp' else 0}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
