"""The time and memory of everything that is computed from the whole target, on synthetic features.

  python examples/benchmarks/scale.py --images 17000 170000 1700000
  python examples/benchmarks/scale.py --images 17295 172947 --parts labels

"methods" is a refresh of every method's state, and "labels" a guide's consensus and the choice of images to label.
Each size runs in a new process, whose peak memory is printed. 1,700,000 images need 14 GB for "methods".
Run it on an idle machine.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
import torch.nn.functional as F

from sfda_lightning import Outputs
from sfda_lightning.callbacks import Census, CentroidLabels, EnergyThreshold, MemoryBank, Prototypes, TransportLabels
from sfda_lightning.functional.consensus import Votes, consensus
from sfda_lightning.functional.scores import label_free_scores
from sfda_lightning.functional.teaching import most_useful
from sfda_lightning.target import Target

WIDTH, GUIDE_WIDTH, BATCH, STEPS, QUESTIONS = 256, 768, 64, 10, 30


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


def labelling(outputs):
    """A first call's labels and questions, and a second call's labels with the answers."""
    _, features, logits = outputs
    generator, (images, classes) = torch.Generator().manual_seed(1), logits.shape
    embeddings = F.normalize(features @ torch.randn(WIDTH, GUIDE_WIDTH, generator=generator))
    renormalised, names = (torch.randn(images, classes, generator=generator).add_(logits) for _ in range(2))
    agree = partial(consensus, logits, renormalised, embeddings, Votes(names, torch.zeros(images)), features=features)
    doubt, given = torch.empty(images), torch.full((images,), -1)

    def ask():
        asked = most_useful(embeddings, doubt, given < 0, given >= 0, QUESTIONS)
        given[asked] = asked % (classes * 9 // 10)

    return {
        "consensus": lambda: doubt.copy_(agree().doubt),
        "questions": ask,
        "consensus with the answers": partial(agree, given=given),
    }


PARTS = {"methods": parts, "labels": labelling}


@torch.no_grad()
def measure(parts, images, classes):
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
    parser.add_argument("--parts", choices=PARTS, default="methods")
    args = parser.parse_args(arguments)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        columns = list(pool.map(partial(measure, PARTS[args.parts], classes=args.classes), args.images))
    print("| Images |", " | ".join(f"{images:,}" for images in args.images), "|\n|---|" + "--:|" * len(columns))
    for name in columns[0]:
        print(f"| {name} |", " | ".join(f"{column[name]:.2f}" for column in columns), "|")


if __name__ == "__main__":
    main()
