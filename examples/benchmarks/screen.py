"""Try a method or a setting in seconds, on the features of a frozen backbone.

  python examples/benchmarks/screen.py data/office31 --rows SHOT "SHOT lr=0.03" EBPR "EBPR temperature=0.5" mine:Mine

The backbone embeds a few draws of each view once, and they are kept in --out. Then the real methods run, and only the
bottleneck trains. A screen ranks ideas. It cannot see what the backbone or its BatchNorm would learn, so confirm a
winner by real training.
"""

import argparse
import logging
import shlex
import warnings
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import fmean

import lightning as L
import torch
from domains import QUIET, domain
from torch import nn
from torch.utils.data import TensorDataset

from sfda_lightning import Classifier, Outputs, SourceModel, Views
from sfda_lightning.commands.parsing import assignment
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.files import atomic
from sfda_lightning.hardware import fast_precision
from sfda_lightning.identity import identity
from sfda_lightning.models import Preprocessing
from sfda_lightning.models.model_file import Description
from sfda_lightning.recipes.run import method_class
from sfda_lightning.tables import markdown_table

DRAWS = {"test": 1, "weak": 3, "strong": 3}
PLACES = torch.tensor([2**16, 2**8, 1])  # an image stands in as one pixel, which spells its number


class StoredViews(Views):
    """A view is the image's number, and which of its stored draws to take."""

    def draw(self, kind, images):
        first = sum(list(DRAWS.values())[: list(DRAWS).index(kind)])
        numbers, draws = images.flatten(1).long() @ PLACES, first + torch.randint(DRAWS[kind], images.shape[:1])
        return torch.stack([numbers, draws, draws], 1).float()[..., None, None]

    def test(self, images, size):
        return self.draw("test", images)

    def weak(self, images, size):
        return self.draw("weak", images)

    def strong(self, images, size):
        return self.draw("strong", images)


class StoredEncoder(nn.Dropout):
    def __init__(self, features):
        super().__init__(0.1)
        self.look_up = lambda numbers, draws: features[draws, numbers].float()  # so that copies share the features

    def forward(self, views):
        return super().forward(self.look_up(*views.flatten(1).long().T[:2]))


@torch.no_grad()
def embedded(model, data, views, out):
    """The backbone's features, draws x images x width, and the labels."""
    data.bind(model)
    images, size = data.scoring_images, model.preprocessing.image_size
    path = out / "screens" / f"{identity(model.encoder.state_dict(), size, views, data.fingerprint)}.pt"
    if not path.exists():
        kinds, parts = [kind for kind, count in DRAWS.items() for _ in range(count)], []
        for rows in torch.arange(len(images)).split(32):
            batch = images[rows.tolist()].images
            with torch.autocast("cpu", enabled=fast_precision(size, "cpu") == "bf16-mixed"):
                drawn = ((getattr(views, kind)(batch, size) - model.mean) / model.std for kind in kinds)
                parts.append(torch.stack([model.encoder(view) for view in drawn]).half())
        with atomic(path) as temporary:
            torch.save(torch.cat(parts, 1), temporary)
    return torch.load(path), images.labels


def on_features(model, features):
    """The model's bottleneck and head, on a domain's stored features."""
    pixel = Preprocessing(1, 1, (0, 0, 0), (1, 1, 1))
    description = replace(Description.from_json(model.describe()), preprocessing=pixel)
    return Classifier(StoredEncoder(features), model.bottleneck, model.head, description)


def fitted(kind, model, stored, epochs, seed, **options):
    """The model after a fit, and its accuracy in percent."""
    features, labels = stored
    pixels = (torch.arange(len(labels))[:, None] // PLACES % 256).byte()[..., None, None]
    data = DatasetDataModule(TensorDataset(pixels, labels), model.classes)
    module = kind(on_features(model, features), views=StoredViews(), seed=seed, **options)
    trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, limit_val_batches=0, **QUIET)
    if epochs:
        trainer.fit(module, data)
    right = Outputs.join(trainer.predict(module, data)).predictions == labels
    return module.model, 100 * float(right.float().mean())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("root", type=Path, help="a tree of <domain>/<class>/")
    add("--rows", nargs="+", default=["SHOT", "CRCo", "EBPR"], metavar="'METHOD NAME=VALUE ...'")
    add("--tasks", nargs="+", metavar="SOURCE:TARGET", help="(default: every pair of domains)")
    add("--seeds", nargs="+", type=int, default=[0, 1], help="(default: 0 1)")
    add("--epochs", type=int, default=10, help="of source training and of adaptation (default: 10)")
    add("--backbone", default="resnet50.tv_in1k", help="a timm name, with its weights' tag (default: %(default)s)")
    add("--image-size", type=int, default=112, help="(default: 112)")
    add("--flip", action="store_true", help="mirror the views")
    add("--out", type=Path, default=Path("runs"), help="(default: runs)")
    args = parser.parse_args(arguments)

    domains = sorted(folder.name for folder in args.root.iterdir() if folder.is_dir())
    tasks = [task.split(":") for task in args.tasks] if args.tasks else list(permutations(domains, 2))
    rows = {row: shlex.split(row) for row in args.rows}
    methods = {row: (method_class(name), dict(map(assignment, words))) for row, (name, *words) in rows.items()}

    def new_model(seed):
        torch.manual_seed(seed)
        classes = domain(args.root, tasks[0][0]).classes
        return Classifier.from_timm(args.backbone, classes, args.image_size, pretrained="." in args.backbone).eval()

    names, views = dict.fromkeys(name for task in tasks for name in task), Views(flip=args.flip)
    stored = {name: embedded(new_model(0), domain(args.root, name), views, args.out) for name in names}
    sources = {
        (name, seed): fitted(SourceModel, new_model(seed), stored[name], args.epochs, seed)[0]
        for name in dict(tasks)
        for seed in args.seeds
    }
    cells = [["Row", *(" → ".join(task) for task in tasks), "Mean"]]
    for row, (kind, options) in ({"Source": (SourceModel, {})} | methods).items():
        epochs, options = (args.epochs, {"prior": "uniform"} | options) if row in methods else (0, options)
        scores = [
            fmean(
                fitted(kind, sources[source, seed], stored[target], epochs, seed, **options)[1] for seed in args.seeds
            )
            for source, target in tasks
        ]
        cells.append([row, *(f"{score:.1f}" for score in (*scores, fmean(scores)))])
    print(markdown_table(cells, labels=1))


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    main()
