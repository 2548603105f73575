"""The time and memory of everything that is computed from the whole target, on synthetic features.

  python examples/benchmarks/scale.py --images 17000 170000 1700000

Each size runs in a new process, which holds every method's state at once, and whose peak memory is printed.
The largest needs 14 GB. Run it on an idle machine.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch

from sfda_lightning import Outputs
from sfda_lightning.callbacks import Census, CentroidLabels, EnergyThreshold, MemoryBank, Prototypes, TransportLabels
from sfda_lightning.functional.scores import label_free_scores
from sfda_lightning.target import Target

WIDTH, BATCH, STEPS = 256, 64, 10


def synthetic_target(images, classes):
    """Overlapping clusters of nine classes in ten, so that the prior has some to drop, and a head that often errs."""
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(classes, WIDTH, generator=generator)
    features = torch.empty(images, WIDTH).normal_(std=5, generator=generator)
    for rows in features.split(classes * 9 // 10):
        rows += means[: len(rows)]
    return Outputs(torch.arange(images), features, features @ (means.T / 40))


def parts(outputs):
    """Each part's refresh, by name."""
    target, bank = Target.of(outputs), MemoryBank()
    readers = {"prior": Census(), "centroids": CentroidLabels(), "prototypes": Prototypes()}
    readers |= {"transport": TransportLabels(), "thresholds": EnergyThreshold(), "bank": bank}
    return {name: partial(reader.refresh, target) for name, reader in readers.items()} | {
        "scores": lambda: label_free_scores(target.features, target.logits, target.logits),
        f"neighbours, {STEPS} steps": lambda: [bank.neighbours(target.indices[:BATCH], 3) for _ in range(STEPS)],
    }


@torch.no_grad()
def measure(images, classes):
    for part in parts(synthetic_target(200, 4)).values():  # imports POT and scikit-learn
        part()
    figures = {}
    for name, part in parts(synthetic_target(images, classes)).items():
        start = time.perf_counter()
        part()
        figures[f"{name}, s"] = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return figures | {"peak memory, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[17_000, 172_947])
    parser.add_argument("--classes", type=int, default=345)
    args = parser.parse_args(arguments)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        columns = list(pool.map(measure, args.images, [args.classes] * len(args.images)))
    print("| Images |", " | ".join(f"{images:,}" for images in args.images), "|\n|---|" + "--:|" * len(columns))
    for name in columns[0]:
        print(f"| {name} |", " | ".join(f"{column[name]:.2f}" for column in columns), "|")


if __name__ == "__main__":
    main()
