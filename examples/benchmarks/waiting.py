"""How long a user waits for `adapt` and `predict`, on the CPU. Run it on an idle machine.

  python examples/benchmarks/waiting.py source.safetensors data/office31/webcam/images

adapt       a first call, and a second with the data set's own labels for the images that the first asked about
plain       SHOT in plain_loops.py for --plain-epochs, scaled to the 15 that its paper trains for
guide       the guide's pass in a fit, with the decoding, against its encoder on a tensor in memory. Names are apart.
predict     the whole call, against the network on a tensor in memory

Each part runs in a new process with an empty cache of embeddings. Its imports are timed only for `adapt`.
The folder has a sub-folder for each class.
"""

import argparse
import csv
import logging
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

PAPER_EPOCHS = 15
QUIET = {"enable_progress_bar": False, "accelerator": "cpu"}


@contextmanager
def timed(figures, name):
    start = time.perf_counter()
    yield
    figures[name] = time.perf_counter() - start


def bare(network, count, size, batch_size, model):
    """The seconds that `network` needs for so many images, at the precision and with the allocator that we use."""
    import torch

    from sfda_lightning.hardware import fast_precision, keep_freed_memory

    images, figures = torch.rand(batch_size, 3, *size).contiguous(memory_format=torch.channels_last), {}
    keep_freed_memory(True)
    with torch.no_grad(), torch.autocast("cpu", enabled=fast_precision(model, "cpu") != "32-true"):
        network(images)
        with timed(figures, "bare"):
            for batch in torch.arange(count).split(batch_size):
                network(images[: len(batch)])
    return figures["bare"]


def adapting(args, folder, scratch):
    figures, asked, labels = {}, scratch / "first/to_label.csv", None
    call = "second" if asked.exists() else "first"
    if asked.exists():
        with asked.open(encoding="utf-8", newline="") as file:
            labels = {row["path"]: Path(row["path"]).parts[0] for row in csv.DictReader(file) if row["use"] == "teach"}
    with timed(figures, f"adapt, {call} call, s"):
        from sfda_lightning import adapt

        result = adapt(args.model, folder, scratch / call, labels=labels, trainer_options=QUIET)
    first = {"source model": result.before, "adapted": result.after}
    for name, outputs in ({"with the labels, on the other images": result.after} if labels else first).items():
        pairs = zip(result.paths, outputs.predictions.tolist(), strict=True)
        right = [Path(path).parts[0] == result.model.classes[at] for path, at in pairs if path not in (labels or {})]
        figures[f"{name}, %"] = 100 * sum(right) / len(right)
    return figures


def plain(args, folder, _):
    import torch
    from plain_loops import SHOT

    from sfda_lightning import Classifier

    torch.manual_seed(0)
    figures, loop = {}, SHOT(Classifier.load(args.model), sorted(folder.glob("*/*")), 64, 0, torch.device("cpu"))
    with timed(figures, "fit"):
        loop.fit(args.plain_epochs)
    with timed(figures, "scoring"):
        loop.whole_target()
    epoch = figures["fit"] / args.plain_epochs
    return {
        f"plain SHOT, scaled to {PAPER_EPOCHS} epochs, s": PAPER_EPOCHS * epoch,
        "the same without its passes for accuracy, s": PAPER_EPOCHS * (epoch - figures["scoring"]),
    }


def guiding(args, folder, _):
    import torch
    from domains import trainer

    from sfda_lightning import Classifier, Consensus
    from sfda_lightning.callbacks import Guide
    from sfda_lightning.data import ImageFolderDataModule

    class Timed(Guide):
        def on_train_start(self, trainer, method):
            with timed(figures, "guide, s"):
                super().on_train_start(trainer, method)

    class Decoding(ImageFolderDataModule):
        def train_dataloader(self):
            with timed(figures, "decoding for both networks, s"):
                return super().train_dataloader()

    figures, model, guide, data = {}, Classifier.load(args.model), Timed(), Decoding(folder, batch_size=32)
    with timed(names := {}, "reading the names, s"):
        guide.model.vote(guide.model.read(model.classes, torch.device("cpu")), model.classes)
    trainer(model, accelerator="cpu", max_steps=1).fit(Consensus(model, guide=guide), data)
    least = bare(guide.model.embed, data.num_images, guide.model.preprocessing.crop_shape, 32, model)
    return names | figures | {"bare encoder, s": least, "guide's share, %": 100 * least / sum(figures.values())}


def predicting(args, folder, scratch):
    from sfda_lightning import Classifier, predict

    figures, model = {}, Classifier.load(args.model)
    with timed(figures, "predict, s"):
        predict(model, folder, scratch / "predictions.csv", trainer_options=QUIET)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    least = bare(model, len(list(folder.glob("*/*"))), model.preprocessing.crop_shape, 64, model)
    share = 100 * least / figures["predict, s"]
    return figures | {"bare network, s": least, "predict's share, %": share, "predict's peak memory, GB": peak}


PARTS = {"adapt": [adapting, adapting], "plain": [plain], "guide": [guiding], "predict": [predicting]}


def quietly(part, *arguments):
    logging.disable(logging.INFO)
    return part(*arguments)


def sampled(folder, count, photos, to):
    """A folder with `count` of the images, some repeated if need be, and with `photos` enlarged to 12 megapixels."""
    from PIL import Image, ImageChops

    files = sorted(folder.glob("*/*"))
    random.Random(0).shuffle(files)
    grain = Image.effect_noise((4000, 3000), 4).convert("RGB") if photos else None  # or the files would be tiny
    for number in range(count or len(files)):
        file = files[number % len(files)]
        (copy := to / file.parent.name / f"{number}{file.suffix}").parent.mkdir(parents=True, exist_ok=True)
        if grain:
            ImageChops.add(Image.open(file).convert("RGB").resize(grain.size), grain, offset=-128).save(
                copy, quality=92
            )
        else:
            copy.symlink_to(file.absolute())
    return to


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", type=Path, help="a source model's file")
    add("folder", type=Path)
    add("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    add("--images", type=int, metavar="N", help="so many of the images, repeated if need be (default: all)")
    add("--photos", action="store_true", help="enlarge them to 12-megapixel files first")
    add("--plain-epochs", type=int, default=2)
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCH_HOME"], folder = scratch, args.folder
        if args.images or args.photos:
            folder = sampled(folder, args.images, args.photos, Path(scratch, "images"))
        for part in (part for name in args.parts for part in PARTS[name]):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                for name, value in pool.submit(quietly, part, args, folder, Path(scratch)).result().items():
                    print(f"| {name} | {value:.2f} |", flush=True)


if __name__ == "__main__":
    main()
