"""`sfda reproduce`."""

import sys
from argparse import Namespace
from pathlib import Path

from sfda_lightning.commands import hardware
from sfda_lightning.commands.output import in_shell_words
from sfda_lightning.commands.parsing import UsageError
from sfda_lightning.experiments import Runner, Table, Tracking, records
from sfda_lightning.recipes import Recipe

CHANGES = ("backbone", "image_size", "pretrained", "batch_size", "source_epochs", "epochs", "steps")


def reproduce(args: Namespace) -> None:
    if args.root is None and not args.table_only:
        raise UsageError("give --root, the benchmark's folder. Only --table-only can do without.")
    try:
        recipe = Recipe.load(args.recipe)
        recipe = recipe.study(args.study) if args.study else recipe
        recipe = recipe.changed(**{name: getattr(args, name) for name in CHANGES})
        runs = recipe.runs(args.tasks, args.methods, args.seeds, args.precision, args.device.get("accelerator", "auto"))
    except ValueError as error:
        raise UsageError(str(error)) from error

    out = args.out
    trainer = {} if args.table_only else hardware.trainer_options(args.device)
    tracking = Tracking(args.wandb, recipe.name, out) if args.wandb else None
    runner = Runner(args.root, out, {"download": args.download, "num_workers": args.workers}, trainer, tracking)
    results = runner.read_all(runs) if args.table_only else runner.run_all(runs)
    table = Table(recipe, results)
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
        reasons = in_shell_words("\n".join(dict.fromkeys(results.failures.values())), args.parser.options)
        sys.exit(f"{len(results.failures)} of {len(runs)} runs failed, and are left out of the table:\n{reasons}")
