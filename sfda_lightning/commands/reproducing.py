"""`sfda reproduce`."""

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from sfda_lightning.commands import hardware
from sfda_lightning.commands.output import in_shell_words, quiet_transformers
from sfda_lightning.commands.parsing import UsageError, path
from sfda_lightning.experiments import Cell, Run, Runner, Table, Tracking, records
from sfda_lightning.recipes import Recipe

CHANGES = ("backbone", "image_size", "pretrained", "batch_size", "source_epochs", "epochs", "steps", "flip")


def reproduce(args: Namespace) -> None:
    words = list(args.root or [])
    if not (name := args.recipe or (words[1:] and words.pop())):  # --root swallows a RECIPE that comes after it
        raise UsageError("the following arguments are required: RECIPE")
    if not words and not args.table_only:
        raise UsageError("give --root, the benchmark's folder. Only --table-only can do without.")
    out, roots = args.out, [root for root in map(path, words) if not (words[1:] and root.is_file())]  # * gives files
    try:
        recipe, runs = _planned(_on_trees(Recipe.load(name), roots, args), args)
    except ValueError as error:
        raise UsageError(str(error)) from error

    if not args.table_only and any(run.target.options.get("guide") for run in runs.values()):
        quiet_transformers()
    trainer = {} if args.table_only else hardware.trainer_options(args.device)
    tracking = Tracking(args.wandb, recipe.name, out) if args.wandb else None
    runner = Runner(roots, out, {"download": args.download, "num_workers": args.workers}, trainer, tracking)
    results = runner.read_all(runs) if args.table_only else runner.run_all(runs)
    table = Table(recipe, results)
    saved = table.save(out / "tables")
    print(table.markdown())
    print("Wrote", ", ".join(map(str, saved)))
    if args.pack:
        records.pack(out / "records" / f"{Path(name).stem}.jsonl", runs)
    if tracking:
        tracking.log_table(table)
    if args.table_only and not any(results.records.values()):
        print(f"No record in {out} has these settings. Try the --precision that they were run in.", file=sys.stderr)
    if results.failures:
        reasons = in_shell_words("\n".join(dict.fromkeys(results.failures.values())), args.parser.options)
        sys.exit(f"{len(results.failures)} of {len(runs)} runs failed, and are left out of the table:\n{reasons}")


def _planned(recipe: Recipe, args: Namespace) -> tuple[Recipe, dict[Cell, Run]]:
    recipe = recipe.study(args.study) if args.study else recipe
    recipe = recipe.changed(**{name: getattr(args, name) for name in CHANGES})
    accelerator = args.device.get("accelerator", "auto")
    return recipe, recipe.runs(args.tasks, args.methods, args.seeds, args.precision, accelerator)


def _on_trees(recipe: Recipe, roots: list[Path], args: Namespace) -> Recipe:
    """With no --root, the trees are those that have a record for this table."""
    if not recipe.takes_trees:
        if roots[1:]:
            raise ValueError(f"{recipe.name} takes one --root. Only folders, or a recipe that extends it, takes more.")
        return recipe
    if args.download:
        raise ValueError(f"{recipe.name} has nothing to download. Leave out --download.")
    if args.root:
        return recipe.on(*roots)
    reader = Runner(None, args.out)
    if not (recorded := reader.recorded_trees()):
        raise ValueError(f"{args.out} has no record of any tree. Give the --out that the runs had.")
    shown = {}
    for tree, domains in recorded.items():
        with suppress(ValueError):  # it lacks a domain that was asked for
            results = reader.read_all(_planned(recipe.on_domains({tree: domains}), args)[1])
            if results.failures or any(results.records.values()):
                shown[tree] = domains
    return recipe.on_domains(shown or recorded)
