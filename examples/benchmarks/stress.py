"""What adaptation gains or loses, on any tree of `<domain>/<class>/`, whole and cut unevenly.

  python examples/benchmarks/stress.py --roots data/office31 --rows names labels --draws 0 1 2
  python examples/benchmarks/stress.py --roots data/shifts/* --tasks source:target --cases "whole target" --rows adapt

Each case is a flat folder, under names that say nothing. The rows "names" and "labels" train nothing: they score the
guide's reading of the class names, and the consensus. They are worked out afresh each time, from cached outputs.
The rows "30-..." give `adapt` 30 of the data set's own labels, and score the other images.
Results go to OUT/stress.csv as they come. A training that is there is skipped, so use a new --out after a change.
"""

import argparse
import hashlib
import logging
import random
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import ledger
import torch
from cuts import CUTS, cut
from domains import SOURCES, Source, domain, source_model, trainer
from ledger import Job, Result
from rows import ROWS, UNTRAINED, answer

from sfda_lightning import Method, Outputs
from sfda_lightning.callbacks import Guide
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.functional.metrics import accuracies

# Their source model knows two fifths of the classes. The last two run with setting="open".
OPEN = ("fifth unknown", "open set", "nothing unknown")
CASES = ("no shift", *CUTS, *OPEN)
NAMES = ("real", "numbered", "shuffled")


def renamed(classes, names, chance):
    if names == "numbered":
        return [f"class_{number}" for number in range(len(classes))]
    return chance.sample(classes, len(classes)) if names == "shuffled" else classes


def score(case, predictions, truth, classes):
    """In percent: HOS in an open set, the share that is kept where nothing is unknown, and else the accuracy."""
    if case == "open set":
        value = accuracies(predictions, truth, classes, True)["hos"]
    else:
        value = (predictions < classes if case == "nothing unknown" else predictions == truth)[truth < classes]
    return round(100 * float(value.float().mean()), 2)


def measure(root, job, source, guide, out):
    start, target = job.task.split(":")
    known = round(0.4 * len(domain(root, start).classes)) if job.case in OPEN else None
    model = source_model(root, start, source, job.seed, out, known)
    classes = model.classes
    model.classes = renamed(classes, job.names, random.Random(f"{job.task} {job.draw}"))

    def truth(files):
        names = (file.resolve().parent.name for file in files)
        return torch.tensor([classes.index(name) if name in classes else len(classes) for name in names])

    if job.case == "no shift":
        files = domain(root, start, holdout=source.holdout).files
    else:
        files = cut(domain(root, target).files, job.case, job.task, job.most, job.draw, classes)
    with tempfile.TemporaryDirectory() as scratch:
        (flat := Path(scratch, "images")).mkdir()
        for file in files:
            name = hashlib.sha256(file.relative_to(root).as_posix().encode()).hexdigest()
            (flat / f"{name}{file.suffix}").symlink_to(file)
        data = ImageFolderDataModule(flat)
        labels, names = truth(data.files), [*model.classes, None]
        by_path = {path: names[label] for path, label in zip(data.paths, labels.tolist(), strict=True)}
        setting = "open" if job.case in OPEN[1:] else "closed"
        found = answer(job, model, data, guide, setting, out, Path(scratch), by_path)
        rest = torch.tensor([path not in found.taught for path in data.paths])
        before, after = (score(job.case, each[rest], labels[rest], len(classes)) for each in found[:2])
    later = ""
    if found.model and job.case == "whole target" and (root / "later").is_dir():
        data = domain(root, "later", labels=False)
        outputs = Outputs.join(trainer(model).predict(Method(found.model), data))
        later = score(job.case, outputs.predictions, truth(data.files), len(classes))
    return Result(len(files), before, after, str(later), int(found.uneven), int(found.noted), *found.verdicts)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--roots", nargs="+", type=lambda path: Path(path).absolute(), required=True, metavar="TREE")
    add("--out", type=Path, default=Path("runs"), help="(default: runs)")
    add(
        "--tasks",
        nargs="+",
        default=["amazon:webcam", "webcam:dslr"],
        metavar="SOURCE:TARGET",
        help="each runs in the trees that have its source",
    )
    add("--cases", nargs="+", default=CUTS, choices=CASES)
    add("--rows", nargs="+", default=UNTRAINED, choices=ROWS)
    add("--draws", nargs="+", type=int, default=[0], metavar="N", help="each picks other classes and images")
    add("--seeds", nargs="+", type=int, default=[0], help="each has its own source model")
    add("--names", nargs="+", default=["real"], choices=NAMES, help="the source model's class names")
    add("--epochs", type=int, default=0, help="(default: each row's own)")
    add("--most", type=int, default=800, metavar="N", help="cut the cases from a sample of this size (default: 800)")
    add("--guide", help="(default: adapt's)")
    add("--backbone", help="for the source models; see domains.py for the defaults")
    add("--image-size", type=int)
    add("--source-epochs", type=int)
    add("--by-case", action="store_true", help="show the mean over the tasks")
    add("--verdicts", action="store_true", help="show how often adapt's verdicts were right")
    add("--table-only", action="store_true", help="run nothing, and show the results that are there")
    args = parser.parse_args(arguments)

    given = {"backbone": args.backbone, "image_size": args.image_size, "epochs": args.source_epochs}
    path, guide, results = args.out / "stress.csv", Guide(args.guide, cache=args.out / "guides"), {}
    stored = ledger.read(path)
    choices = args.cases, args.draws, args.seeds, args.rows, args.names
    for root, task, *choice in product(args.roots, args.tasks, *choices):
        source = SOURCES.get(task.split(":")[0]) or SOURCES.get(root.name, Source())
        source = replace(source, **{name: value for name, value in given.items() if value})
        models = f"{source.backbone} {source.image_size} {source.epochs} {args.guide or ''}".strip()
        job = Job(root.name, task, *choice, args.most, args.epochs, models)
        runs = not args.table_only and (root / task.split(":")[0]).is_dir()
        if runs and (job.row in UNTRAINED or job not in ledger.read(path)):
            ledger.add(path, job, measure(root, job, source, guide, args.out))
        if result := (ledger.read(path) if runs else stored).get(job):
            results[job] = result
    if not results:
        parser.error("There is no result for these roots and tasks.")
    return ledger.verdict_table(results) if args.verdicts else ledger.table(results, args.rows, args.by_case)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    print(main())
