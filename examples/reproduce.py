"""Run a benchmark's tasks x methods x seeds, and write its table beside the published figures.

  python examples/reproduce.py office31-small --root data/office31 --tasks amazon:webcam webcam:dslr
  python examples/reproduce.py office-home --root data/office-home --download --seeds 0 1 2 --device cuda:0
  python examples/reproduce.py office-home --root data/office-home --study crco-table5

Kill it at any time: the same command goes on from the last epoch and skips what is done. A run takes one device.
For several, start the command once for each, with the same --out, and they share the work.
The exit code is 1 if a run failed or a record could not be used.
"""

import argparse
import logging
import sys
from pathlib import Path

import torch

from sfda_lightning.experiments import Runner, Table, Tracking, records
from sfda_lightning.fit.trainers import PRECISIONS
from sfda_lightning.recipes import Recipe

CHANGES = ("backbone", "image_size", "pretrained", "batch_size", "source_epochs", "epochs", "steps")


def make_parser():
    small = Recipe.load("office31-small")
    studies = [f"  {name:16}{study['title']}" for name, study in small.studies.items()]
    epilog = "\n".join(["recipes:", *(f"  {name}" for name in Recipe.names()), "", "studies:", *studies])
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("recipe", help="one of those below, or your own .toml file")
    add("--root", type=Path, help="the folder with the benchmark's domains, or with its archives")
    add("--out", type=Path, default=Path("runs"), help="for records, source models and tables (default: runs)")
    add("--download", action="store_true", help="fetch the benchmark into --root if it is not there")
    add("--table-only", action="store_true", help="train nothing, and make the table from the records in --out")
    add("--pack", action="store_true", help="move the table's records into one file, records/RECIPE.jsonl")
    add("--wandb", nargs="?", const="sfda-lightning", metavar="PROJECT", help="log each run and the table to W&B")

    add = parser.add_argument_group("what to run").add_argument
    add("--tasks", nargs="+", metavar="TASK", help="like amazon:webcam or A:W, or a target alone (default: all)")
    add("--methods", nargs="+", metavar="ROW", help=f"{', '.join(small.rows)} (the default), or a study's rows")
    add("--seeds", nargs="+", type=int, default=[0], metavar="SEED", help="(default: 0)")
    add("--study", help="an ablation or a sweep from those below, in place of the main table")

    add = parser.add_argument_group("hardware").add_argument
    add("--precision", choices=PRECISIONS, help="each has its own records (default: bf16-mixed where it is fast)")
    add("--device", type=device, default={}, help="like cpu, cuda:1 or mps (default: the first GPU, if there is one)")
    add("--workers", type=int, default=0, help="loader processes (default: 0)")

    add = parser.add_argument_group("changes for a short run, which the table and the records show").add_argument
    add("--backbone", help="a timm name, with its weights' tag")
    add("--image-size", type=int, metavar="N")
    add("--no-pretrained", dest="pretrained", action="store_false", default=None, help="start from random weights")
    add("--batch-size", type=int, metavar="N")
    add("--source-epochs", type=int, metavar="N")
    add("--epochs", type=int, metavar="N", help="of adaptation, for every method")
    add("--steps", type=int, metavar="N", help="in place of --epochs")
    return parser


def device(name):
    """The Trainer's arguments for a device."""
    try:
        chosen = torch.device(name)
    except RuntimeError as error:
        raise ValueError(name) from error
    return {"accelerator": chosen.type, "devices": [chosen.index or 0] if chosen.type == "cuda" else 1}


def main(arguments=None):
    parser = make_parser()
    args = parser.parse_args(arguments)
    if args.root is None and not args.table_only:
        parser.error("give --root, the benchmark's folder. Only --table-only can do without.")
    try:
        recipe = Recipe.load(args.recipe)
        recipe = recipe.study(args.study) if args.study else recipe
        recipe = recipe.changed(**{name: getattr(args, name) for name in CHANGES})
        runs = recipe.runs(args.tasks, args.methods, args.seeds, args.precision, args.device.get("accelerator", "auto"))
    except ValueError as error:
        parser.error(str(error))

    out = args.out.expanduser()
    tracking = Tracking(args.wandb, recipe.name, out) if args.wandb else None
    runner = Runner(args.root, out, {"download": args.download, "num_workers": args.workers}, args.device, tracking)
    results = runner.read_all(runs) if args.table_only else runner.run_all(runs)
    try:
        table = Table(recipe, results)
    except ValueError as error:
        sys.exit(str(error))
    saved = table.save(out / "tables")
    print(table.markdown())
    print("Wrote", ", ".join(map(str, saved)))
    if args.pack:
        records.pack(out / "records" / f"{Path(args.recipe).stem}.jsonl", runs)
    if tracking:
        tracking.log_table(table)
    if args.table_only and not any(results.records.values()):
        print(f"No record in {out} has these settings. Try the --precision that they were run in.", file=sys.stderr)
    if results.failures:
        reasons = "\n".join(dict.fromkeys(results.failures.values()))
        sys.exit(f"{len(results.failures)} of {len(runs)} runs failed, and are left out of the table:\n{reasons}")


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("sfda_lightning").setLevel(logging.INFO)
    for package in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(package).setLevel(logging.WARNING)
    main()
