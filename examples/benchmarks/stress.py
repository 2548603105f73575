"""What adaptation gains or loses, on any tree of `<domain>/<class>/`, whole and cut unevenly.

  python examples/benchmarks/stress.py --roots data/office31 --tasks amazon:webcam webcam:dslr
  python examples/benchmarks/stress.py --roots data/shifts/* --tasks source:target --cases "whole target"

Each case is a flat folder, under names that say nothing. Results are added to OUT/stress.csv as they come, and the same
command skips what is done, so use a new --out after changing a method.
"""

import argparse
import hashlib
import logging
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import ledger
from cuts import CUTS, cut
from domains import SOURCES, Source, domain, source_model, trainer
from ledger import Job, Result

from sfda_lightning import EBPR, SHOT, AaD, CRCo, Outputs, adapt
from sfda_lightning.callbacks import Guide
from sfda_lightning.data import ImageFolderDataModule

CASES = ("no shift", *CUTS, "fifth unknown")
METHODS = {"shot": SHOT, "aad": AaD, "crco": CRCo, "ebpr": EBPR}
METHODS |= {f"{name}-uniform": partial(method, prior="uniform") for name, method in METHODS.items()}
ROWS = ("adapt", *METHODS)


def predictions(job, model, data, out, folder):
    """The predictions before and after, and whether the method took the classes to be uneven."""
    if job.row == "adapt":
        options = {"guide": Guide(cache=out / "guides"), "trainer_options": {"enable_progress_bar": False}}
        result = adapt(model, data, folder / "out", epochs=job.epochs, seed=job.seed, **options)
        return result.before.predictions, result.after.predictions, result.method.census.uneven
    method, fitter = METHODS[job.row](model, seed=job.seed), trainer(model, max_epochs=job.epochs)
    before = Outputs.join(fitter.predict(method, data))
    fitter.fit(method, data)
    return before.predictions, Outputs.join(fitter.predict(method, data)).predictions, method.census.uneven


def measure(root, job, out):
    start, target = job.task.split(":")
    source = SOURCES.get(start) or SOURCES.get(root.name, Source())
    known = round(0.4 * len(domain(root, start).classes)) if job.case == "fifth unknown" else None
    model = source_model(root, start, source, job.seed, out, known)
    if job.case == "no shift":
        files = domain(root, start, holdout=source.holdout).files
    else:
        files = cut(domain(root, target).files, job.case, job.task, job.most, job.draw, model.classes)
    with tempfile.TemporaryDirectory() as folder:
        (flat := Path(folder, "images")).mkdir()
        for file in files:
            name = hashlib.sha256(file.relative_to(root).as_posix().encode()).hexdigest()
            (flat / f"{name}{file.suffix}").symlink_to(file)
        data = ImageFolderDataModule(flat)
        *outputs, uneven = predictions(job, model, data, out, Path(folder))
        truth = [file.readlink().parent.name for file in data.files]
    right = (sum(model.classes[at] == name for at, name in zip(each, truth, strict=True)) for each in outputs)
    scored = sum(name in model.classes for name in truth)
    return Result(len(files), *(round(100 * count / scored, 2) for count in right), int(uneven))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--roots", nargs="+", type=lambda path: Path(path).absolute(), required=True, metavar="TREE")
    add("--out", type=Path, default=Path("runs"))
    add("--tasks", nargs="+", default=["amazon:webcam", "webcam:dslr"], metavar="SOURCE:TARGET")
    add("--cases", nargs="+", default=CASES, choices=CASES)
    add("--rows", nargs="+", default=ROWS, choices=ROWS)
    add("--draws", nargs="+", type=int, default=[0], metavar="N", help="each picks other classes and images")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--epochs", type=int, default=5)
    add("--most", type=int, default=800, metavar="N", help="cut the cases from a sample of this size (default: 800)")
    add("--table-only", action="store_true", help="run nothing, and show the results that are there")
    args = parser.parse_args(arguments)

    path, results = args.out / "stress.csv", {}
    for root, *choice in product(args.roots, args.tasks, args.cases, args.draws, args.seeds, args.rows):
        job = Job(root.name, *choice, args.most, args.epochs)
        if not args.table_only and job not in ledger.read(path):
            ledger.add(path, job, measure(root, job, args.out))
        if result := ledger.read(path).get(job):
            results[job] = result
    print(ledger.gains(results, args.rows))


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    main()
