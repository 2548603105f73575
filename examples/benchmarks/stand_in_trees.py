"""Build full-size trees of tiny stand-in images for Office-Home, VisDA-C and DomainNet, and check their DataModules.

    python examples/benchmarks/stand_in_trees.py data/stand-ins --lists path/to/lists

The paths come from real list files where --lists has them, and are made up to the published counts elsewhere.
The images are hard links to a few squares of noise: these trees try code at full size, and give no accuracy.
"""

import argparse
import os
import time
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
from PIL import Image

from sfda_lightning import EBPR, SHOT, AaD, Classifier, CRCo, SourceModel
from sfda_lightning.data import DomainNetDataModule, OfficeHomeDataModule, VisDACDataModule
from sfda_lightning.data.benchmarks.domainnet import SUBSET
from sfda_lightning.models.preprocessing import Preprocessing

OFFICE_HOME_FIRST_25 = {"Art": 1_089, "Clipart": 1_675, "Product": 1_785, "Real World": 1_811}
TRAIN_SHARE = 0.7  # of a DomainNet domain that has no real lists
SQUARES = 251


def real_paths(lists, *patterns):
    """`class/file` for each line of the first list that fits a pattern, or None."""
    file = next((file for pattern in patterns if lists for file in sorted(lists.rglob(pattern))), None)
    return file and ["/".join(line.rsplit(maxsplit=1)[0].split("/")[-2:]) for line in file.read_text().splitlines()]


def made_up_paths(classes, size, subset=(), subset_size=0):
    """`size` paths spread over the classes, `subset_size` of them in `subset`."""
    others = [name for name in classes if name not in subset]
    labels = [*islice(cycle(subset), subset_size), *islice(cycle(others), size - subset_size)]
    return [f"{label}/{number:06}.jpg" for number, label in enumerate(labels)]


def make_squares(folder):
    folder.mkdir(parents=True, exist_ok=True)
    squares = [folder / f"{number}.jpg" for number in range(SQUARES)]
    for number, square in enumerate(squares):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(square)
    return cycle(squares)


def plant(folder, paths, squares):
    for label in {path.partition("/")[0] for path in paths}:
        (folder / label).mkdir(parents=True, exist_ok=True)
    for path in paths:
        if not (folder / path).exists():
            os.link(next(squares), folder / path)


def write_list(file, paths, classes, prefix=""):
    numbers = {name: number for number, name in enumerate(classes)}
    file.write_text("".join(f"{prefix}{path} {numbers[path.partition('/')[0]]}\n" for path in paths))


def build_office_home(root, lists, squares):
    benchmark = OfficeHomeDataModule.benchmark
    for domain, size in benchmark.sizes.items():
        paths = real_paths(lists, f"{domain.replace(' ', '_')}.*txt") or made_up_paths(
            benchmark.classes, size, benchmark.classes[:25], OFFICE_HOME_FIRST_25[domain]
        )
        plant(root / "OfficeHomeDataset_10072016" / domain, paths, squares)


def build_visda(root, lists, squares):
    benchmark = VisDACDataModule.benchmark
    for domain, size in benchmark.sizes.items():
        paths = real_paths(lists, f"{domain}_image_list.txt") or made_up_paths(benchmark.classes, size)
        plant(root / domain, paths, squares)
        write_list(root / domain / "image_list.txt", paths, benchmark.classes)


def build_domainnet(root, lists, squares):
    benchmark = DomainNetDataModule.benchmark
    for domain, size in benchmark.sizes.items():
        train, test = real_paths(lists, f"{domain}_train.txt"), real_paths(lists, f"{domain}_test.txt")
        if not (train and test):
            subset = (SUBSET.classes, SUBSET.sizes[domain]) if domain in SUBSET.sizes else ()
            paths = np.random.default_rng(0).permutation(made_up_paths(benchmark.classes, size, *subset)).tolist()
            train, test = paths[: round(TRAIN_SHARE * size)], paths[round(TRAIN_SHARE * size) :]
        plant(root / domain, train + test, squares)
        write_list(root / f"{domain}_train.txt", train, benchmark.classes, f"{domain}/")
        write_list(root / f"{domain}_test.txt", test, benchmark.classes, f"{domain}/")


def cases(out):
    """Each DataModule, with its published number of images and of classes."""
    for domain, size in OfficeHomeDataModule.benchmark.sizes.items():
        yield OfficeHomeDataModule(out / "office-home", domain), size, 65
    shared = OfficeHomeDataModule.benchmark.classes[:25]
    for domain, size in OFFICE_HOME_FIRST_25.items():
        yield OfficeHomeDataModule(out / "office-home", domain, classes=shared), size, 25
    for domain, size in VisDACDataModule.benchmark.sizes.items():
        yield VisDACDataModule(out / "visda-c", domain), size, 12
    for domain, size in DomainNetDataModule.benchmark.sizes.items():
        yield DomainNetDataModule(out / "domainnet", domain), size, 345
    for domain, size in SUBSET.sizes.items():
        yield DomainNetDataModule(out / "domainnet", domain, num_classes=126), size, 126


def check(data, size, num_classes):
    """Print a row of the table, and say whether its counts are the published ones."""
    preprocessing = Preprocessing(32, 32, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    start = time.perf_counter()
    data.bind(SimpleNamespace(classes=data.benchmark.classes, preprocessing=preprocessing))
    seconds = time.perf_counter() - start
    images = data.num_images + (0 if data.validates_on_training_images else len(data.paths))
    right = (images, len(data.classes)) == (size, num_classes)
    counts = f"{len(data.classes):7} {data.num_images:8,} {len(data.paths):8,} {images:8,} {size:9,}"
    print(f"{data.benchmark.title:14} {data.domains[0]:11} {counts} {seconds:7.1f} {'ok' if right else 'WRONG'}")
    return right


def fit_each_method(data):
    """Three steps and a test, with a tiny untrained network. The passes are over the whole domain."""
    model = Classifier.from_timm("test_resnet", data.benchmark.classes, image_size=16, pretrained=False)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    for method in (SourceModel(model), SHOT(model), AaD(model), CRCo(model), CRCo(model, "aad"), EBPR(model)):
        trainer, start = L.Trainer(max_steps=3, limit_val_batches=0, devices=1, **quiet), time.perf_counter()
        trainer.fit(method, data)
        trainer.test(method, data, verbose=False)
        counts = f"{trainer.global_step} steps on {data.num_images:,}, tested {len(method.evaluation.outputs.logits):,}"
        print(f"{data.benchmark.title:14} {type(method).__name__:12} {counts}, {time.perf_counter() - start:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder, or one that this script made")
    parser.add_argument(
        "--lists",
        type=Path,
        help="a folder that holds real lists at any depth: Art.txt, validation_image_list.txt, clipart_train.txt...",
    )
    parser.add_argument("--fit", action="store_true", help="also run every method briefly on each largest target")
    arguments = parser.parse_args()
    out, lists = arguments.out, arguments.lists
    if any(out.glob("*")) and not (out / "squares").is_dir():
        parser.error(f"{out} holds other files. Choose a new folder, so that stand-ins never mix with real images.")
    if lists and not lists.is_dir():
        parser.error(f"{lists} is not a folder.")

    squares = make_squares(out / "squares")
    for name, build in {"office-home": build_office_home, "visda-c": build_visda, "domainnet": build_domainnet}.items():
        print(f"Building {out / name}", flush=True)
        build(out / name, lists, squares)
    print(f"{'benchmark':14} {'domain':11} classes training  scoring      all published setup s")
    if not all([check(*case) for case in cases(out)]):  # noqa: C419 (every row is printed)
        raise SystemExit("Some counts differ from the published ones.")
    if arguments.fit:
        fit_each_method(OfficeHomeDataModule(out / "office-home", "Product", batch_size=512))
        fit_each_method(VisDACDataModule(out / "visda-c", "validation", batch_size=512))
        fit_each_method(DomainNetDataModule(out / "domainnet", "real", num_classes=126, batch_size=512))
        fit_each_method(DomainNetDataModule(out / "domainnet", "real", batch_size=512))


if __name__ == "__main__":
    main()
