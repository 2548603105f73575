"""Does adaptation do harm when the target is not what the papers assume? Cases cut from Office-31.

  python examples/stress.py --root data/office31 --tasks amazon:webcam webcam:dslr

Source models are the small protocol's. A task's whole target is its large or small shift. Results are written as they
come, and the same command skips what is done, so use a new --out after changing a method. The row guide-labels trains
nothing: it scores the centroid labels that a guided SHOT starts from, under the papers' uniform prior.
"""

import argparse
import json
import logging
import random
import tempfile
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import lightning as L

from sfda_lightning import EBPR, SHOT, AaD, CRCo, Outputs, adapt
from sfda_lightning.callbacks import Guide
from sfda_lightning.data import ImageListDataModule, Office31DataModule
from sfda_lightning.experiments import Runner
from sfda_lightning.files import atomic
from sfda_lightning.hardware import fast_precision
from sfda_lightning.recipes import Recipe

CASES = ("no shift", "whole target", "long tail", "third of classes", "two classes", "60 images", "fifth unknown")
METHODS = {"shot-uniform": partial(SHOT, prior="uniform"), "shot": SHOT, "aad": AaD, "crco": CRCo, "ebpr": EBPR}
ROWS = ("adapt", "adapt-unguided", "guide-labels", *METHODS)


def choose_files(case, root, task, known, most, draw=0):
    """The case's images, which depend on the task's name and the number of the draw alone."""
    source, target = task.split(":")
    if case == "no shift":
        return Office31DataModule(root, source, holdout=0.1).files
    chance, files = random.Random(f"{task} {draw}" if draw else task), Office31DataModule(root, target).files
    files = chance.sample(files, min(len(files), most))
    by_class = defaultdict(list)
    for file in files:
        by_class[file.parent.name].append(file)
    groups = chance.sample(list(by_class.values()), len(by_class))
    if case == "long tail":
        groups.sort(key=len, reverse=True)
        head = len(groups[0])
        groups = [group[: max(1, round(head * 20 ** (-rank / (len(groups) - 1))))] for rank, group in enumerate(groups)]
    elif case == "fifth unknown":
        ours = [file for file in files if file.parent.name in known]
        groups = [ours, [file for file in files if file.parent.name not in known][: len(ours) // 4]]
    elif case == "60 images":
        groups = [files[:60]]
    kept = {"third of classes": len(groups) // 3, "two classes": 2}.get(case)
    return [file for group in groups[:kept] for file in group]


def predictions(row, model, data, guide, epochs, folder):
    """The predictions before and after, and whether the method took the classes to be uneven."""
    quiet = {"enable_progress_bar": False}
    if row.startswith("adapt"):
        guide = guide if row == "adapt" else None
        result = adapt(model, data, folder / "out", guide=guide, epochs=epochs, trainer_options=quiet)
        return result.before.predictions, result.after.predictions, result.method.census.uneven
    untrained = row == "guide-labels"
    method = SHOT(model, guide=guide, prior="uniform") if untrained else METHODS[row](model, seed=0)
    quiet |= {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    length = {"max_steps": 1} if untrained else {"max_epochs": epochs}
    trainer = L.Trainer(**length, devices=1, precision=fast_precision(model), **quiet)
    before = Outputs.join(trainer.predict(method, data))
    trainer.fit(method, data)
    after = method.labels.labels if untrained else Outputs.join(trainer.predict(method, data)).predictions
    return before.predictions, after, method.census.uneven


def measure(task, case, draw, row, args, guide):
    recipe = Recipe.load("office31-small-open" if case == "fifth unknown" else "office31-small")
    [run] = recipe.runs([task], ["source"]).values()
    model = Runner(args.root, args.out, trainer_options={"enable_progress_bar": False}).source_model(run)
    files = choose_files(case, args.root, task, model.classes, args.most, draw)
    with tempfile.TemporaryDirectory() as folder:
        listed = Path(folder, "images.txt")
        listed.write_text("\n".join(file.relative_to(args.root).as_posix() for file in files))
        data = ImageListDataModule(args.root, listed, labels_from="column")  # there is none, so no labels
        *outputs, uneven = predictions(row, model, data, guide, args.epochs, Path(folder))
    truth = [file.parent.name for file in data.files]
    before, after = (
        sum(model.classes[predicted] == name for predicted, name in zip(each, truth, strict=True)) for each in outputs
    )
    scored = sum(name in model.classes for name in truth)
    return {"images": len(files), "scored": scored, "right_before": before, "right_after": after, "uneven": uneven}


def table(results, rows):
    lines = [f"| Task | Case | Images | Source | {' | '.join(rows)} |", "|---|---|" + "--:|" * (2 + len(rows))]
    for (task, case, draw), by_row in results.items():
        case = f"{case}, draw {draw}" if draw else case
        first = next(iter(by_row.values()))
        changes = [
            f"{100 * (r['right_after'] - r['right_before']) / r['scored']:+.1f}{'' if r['uneven'] else ' ='}"
            if r
            else "–"
            for r in map(by_row.get, rows)
        ]
        source = f"{100 * first['right_before'] / first['scored']:.1f}"
        lines.append(f"| {' | '.join([task.replace(':', ' → '), case, str(first['images']), source, *changes])} |")
    return "\n".join([*lines, "", "Points gained over the source model. = marks equal shares, and – a run not made."])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--root", type=lambda path: Path(path).absolute(), help="Office-31's folder; without it, only the table")
    add("--out", type=Path, default=Path("runs"), help="shared with reproduce.py (default: runs)")
    add("--tasks", nargs="+", default=["amazon:webcam", "webcam:dslr"], metavar="SOURCE:TARGET")
    add("--cases", nargs="+", default=CASES, choices=CASES)
    add("--rows", nargs="+", default=ROWS, choices=ROWS)
    add("--draws", nargs="+", type=int, default=[0], metavar="N", help="each picks other classes and images")
    add("--epochs", type=int, default=5, help="for every row (default: 5, which is adapt's)")
    add("--most", type=int, default=800, metavar="N", help="cut the cases from a sample of this size (default: 800)")
    args = parser.parse_args(arguments)

    guide, results = Guide(cache=args.out / "guides"), defaultdict(dict)
    for task, case, draw, row in product(args.tasks, args.cases, args.draws, args.rows):
        name = f"{task} {case} {row} draw{draw} most{args.most} epochs{args.epochs}"
        path = args.out / "stress" / f"{name}.json".replace(":", "-").replace(" ", "-")
        if args.root and not path.exists():
            result = measure(task, case, draw, row, args, guide)
            with atomic(path) as temporary:
                temporary.write_text(json.dumps(result) + "\n")
            print(name, result, flush=True)
        if path.exists():
            results[task, case, draw][row] = json.loads(path.read_text())
    print(table(results, args.rows))


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    main()
