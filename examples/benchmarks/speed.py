"""How near is a fit to the network's own cost, and how far ahead of a plain loop? Run it on an idle machine.

  python examples/benchmarks/speed.py --root data/office31 --backbone resnet18.tv_in1k --image-size 112
  python examples/benchmarks/speed.py --root data/office31 --workers 4    # ResNet-50 at 224, on the GPU if there is one

ceiling     the forward, backward and optimiser work that the method needs, refreshes included, on a tensor in memory
fit         Trainer.fit on a new DataModule: listing, decoding, views, labels and all
scored      the same, with the accuracy after each epoch
scored-32   that in fp32
plain       plain_loops.py: the same method with the accuracy after each epoch, in the usual research style

Methods have the papers' uniform prior. Each column is warmed up on one batch first.
Accuracies mean something only with --model, a trained source model.
"""

import argparse
import copy
import logging
import platform
import random
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import lightning as L
import torch
from plain_loops import LOOPS

from sfda_lightning import EBPR, SHOT, AaD, Classifier, CRCo, SourceModel, Views
from sfda_lightning.data import ImageListDataModule, Office31DataModule
from sfda_lightning.hardware import fast_precision, keep_freed_memory

METHODS = {"source": SourceModel, "shot": SHOT, "aad": AaD, "crco": CRCo, "ebpr": EBPR}


@dataclass(frozen=True)
class Job:
    """One method's training, which each of `ceiling`, `fit` and `plain` carries out in its own way."""

    name: str
    model: Classifier
    root: Path
    files: list[Path]
    epochs: int
    batch_size: int
    workers: int
    device: torch.device
    precision: str
    compiled: bool = False

    @property
    def steps_per_epoch(self):
        return len(self.files) // self.batch_size

    def method(self):
        options = {} if self.name == "source" else {"prior": "uniform"}
        if self.name == "ebpr":  # whose further passes would weigh far more in so short a run than in a real one
            options |= {"refresh_every": self.steps_per_epoch, "target_statistics": False}
        method = METHODS[self.name](self.model, seed=0, views=Views(flip=True), **options)
        if self.compiled:
            method.model.compile()
        return method

    def prepare_ceiling(self):
        """Everything is built and allocated here, outside the timing."""
        method = self.method().to(self.device)
        student, shape = method.model, self.model.preprocessing.crop_shape
        views, taught = len(getattr(method, "student_views", [1])), len(getattr(method, "teacher_views", []))
        teacher = copy.deepcopy(student).requires_grad_(False).train()
        passes = self.epochs if hasattr(method, "labels") else int(hasattr(method, "bank"))
        images = torch.rand(max(views, taught) * self.batch_size, 3, *shape, device=self.device)
        images = images.contiguous(memory_format=student.memory_format)
        weights = [weight for weight in student.parameters() if weight.requires_grad]
        optimizer = torch.optim.SGD(weights, 1e-6, 0.9, weight_decay=1e-3, nesterov=True, fused=True)
        half = torch.float16 if self.precision == "16-mixed" else torch.bfloat16
        scaler = torch.amp.GradScaler(self.device.type, init_scale=1, enabled=half == torch.float16)

        def forward(model, count):
            with torch.autocast(self.device.type, half, enabled=self.precision != "32-true"):
                return model.head(model.bottleneck(model.encoder(images[:count])))

        def ceiling():
            keep_freed_memory(True)  # as a fit does
            student.eval()
            with torch.no_grad():
                for batch in torch.arange(len(self.files)).split(self.batch_size) * passes:
                    forward(student, len(batch))
            student.train()
            for _ in range(self.epochs * self.steps_per_epoch):
                optimizer.zero_grad()
                scaler.scale(forward(student, views * self.batch_size).float().square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                if taught:
                    with torch.no_grad():
                        forward(teacher, taught * self.batch_size)
                        torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.01)
            keep_freed_memory(False)

        return ceiling

    def prepare_fit(self, scored, precision=None):
        method = self.method()
        trainer = L.Trainer(
            accelerator=self.device.type,
            devices=1,
            precision=precision or self.precision,
            max_epochs=self.epochs,
            limit_val_batches=None if scored else 0,
            num_sanity_val_steps=0,
            **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
        )

        def fit():
            with tempfile.TemporaryDirectory() as folder:
                listed = Path(folder, "images.txt")
                listed.write_text("\n".join(file.relative_to(self.root).as_posix() for file in self.files))
                options = {"batch_size": self.batch_size, "num_workers": self.workers}
                trainer.fit(method, ImageListDataModule(self.root, listed, "folders", **options))
            return method.history.epochs[-1].get("val/accuracy")

        return fit

    def prepare_plain(self):
        return partial(
            LOOPS[self.name](self.model, self.files, self.batch_size, self.workers, self.device).fit, self.epochs
        )


COLUMNS = {
    "ceiling": Job.prepare_ceiling,
    "fit": partial(Job.prepare_fit, scored=False),
    "scored": partial(Job.prepare_fit, scored=True),
    "scored-32": partial(Job.prepare_fit, scored=True, precision="32-true"),
    "plain": Job.prepare_plain,
}
RATIOS = {
    "Share of the ceiling": ("ceiling", "fit", ".0%"),
    "Times as fast as plain": ("plain", "scored", ".2f"),
    "The same in fp32": ("plain", "scored-32", ".2f"),
}


def measure(prepare, job):
    """Seconds, and the last accuracy if there is one."""
    prepare(replace(job, files=job.files[: job.batch_size], epochs=1))()
    torch.manual_seed(0)
    run, wait = prepare(job), torch.get_device_module(job.device).synchronize
    wait()
    start = time.perf_counter()
    accuracy = run()
    wait()
    return time.perf_counter() - start, accuracy


def hardware(device):
    return (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type.upper()}"
    )


def print_table(job, methods, columns, accuracies=False):
    network = f"{job.model.architecture.name} at {job.model.preprocessing.image_size}"
    print(f"{network}, {len(job.files)} images, batch {job.batch_size}, {job.epochs} epochs.")
    machine = f"{hardware(job.device)}, {torch.get_num_threads()} threads"
    print(f"{machine}, {job.precision}, torch {torch.__version__}. In seconds:\n")
    ratios = {name: ratio for name, ratio in RATIOS.items() if set(ratio[:2]) <= set(columns)}
    print("| Method |", " | ".join([*columns, *ratios]), "|\n|---|" + "--:|" * (len(columns) + len(ratios)))
    for name in methods:
        seconds, cells = {}, []
        for column in columns:
            seconds[column], accuracy = measure(COLUMNS[column], replace(job, name=name))
            cells.append(f"{seconds[column]:.1f}" + (f" ({accuracy:.1%})" if accuracies and accuracy else ""))
        cells += [format(seconds[above] / seconds[below], style) for above, below, style in ratios.values()]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--root", type=lambda path: Path(path).absolute(), required=True, help="Office-31's folder")
    add("--domain", default="webcam")
    add("--images", type=int, metavar="N", help="a sample of the domain (default: all)")
    add("--backbone", default="resnet50.tv_in1k")
    add("--image-size", type=int, default=224)
    add("--model", type=Path, help="a source model's file, in place of an untrained --backbone")
    add("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    add("--columns", nargs="+", default=list(COLUMNS), choices=COLUMNS)
    add("--epochs", type=int, default=15)
    add("--batch-size", type=int, default=64)
    add("--workers", type=int, default=0, help="loader processes, for ours and for the plain loop")
    add("--compile", action="store_true", help="torch.compile our network. Give a multiple of a batch as --images.")
    args = parser.parse_args(arguments)

    data = Office31DataModule(args.root, args.domain)
    files = random.Random(0).sample(data.files, min(args.images or data.num_images, data.num_images))
    if len(files) < args.batch_size:
        parser.error(f"{len(files)} images do not fill a batch of {args.batch_size}.")
    if args.model:
        model = Classifier.load(args.model)
    else:
        model = Classifier.from_timm(args.backbone, data.classes, args.image_size, pretrained=False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    settings = (args.epochs, args.batch_size, args.workers, device, fast_precision(model, device.type, 1), args.compile)
    print_table(Job("", model, args.root, files, *settings), args.methods, args.columns, accuracies=bool(args.model))


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    main()
