"""`sfda adapt`, `sfda predict` and `sfda check`."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from sfda_lightning import adaptation, checking
from sfda_lightning.callbacks import Guide
from sfda_lightning.commands import hardware, images, loading, networks
from sfda_lightning.commands.output import quiet_transformers, say
from sfda_lightning.commands.parsing import UsageError, entries
from sfda_lightning.methods import SHOT, Consensus, Method
from sfda_lightning.recipes.run import method_class
from sfda_lightning.target import ImageTextGuide
from sfda_lightning.views import Views
from sfda_lightning.workshop import RESULTS


def adapt(args: Namespace) -> None:
    if args.predict_only:
        return predict(args)
    if args.out.is_file():
        raise FileExistsError(f"{args.out} is a file. Give --out a folder for the results.")
    images.refuse_missing(args)
    loading.refuse_replacing_model(args, [args.out / name for name in RESULTS])
    trainer, guide = _trainer_options(args), _guide(args)
    if ":" in str(args.method):
        networks.import_from(Path.cwd())
    method: Any = args.method and method_class(args.method)
    options = _given(
        labels=args.labels,
        epochs=args.epochs,
        batch_size=args.batch_size,
        num_workers=args.workers,
        lr=args.lr,
        seed=args.seed,
        prior=args.present and entries(args.present),
        descriptions=args.descriptions and _descriptions(args.descriptions),
        setting="open" if args.open_set else None,
        views=Views(flip=args.flip),
        upload_images=args.upload_images,
        overwrite=args.overwrite,
    )
    model = loading.load(args)
    likely = method or (Consensus if guide or args.labels else SHOT)
    data = images.images(args, model, likely.default_batch_size)
    with _logger(args.wandb) as logger:
        options |= {"method": method, "guide": guide, "logger": logger, "trainer_options": trainer} | dict(args.set)
        result = adaptation.adapt(model, data, args.out, **options)
    say(f"Wrote {args.out}\n\n{result.verdict}")


def predict(args: Namespace) -> None:
    images.refuse_missing(args)
    loading.refuse_replacing_model(args, [args.out])
    trainer = _trainer_options(args)
    model, data = loading.load(args), images.images(args, None, Method.default_batch_size)
    options = {"batch_size": args.batch_size, "num_workers": args.workers, "trainer_options": trainer}
    adaptation.predict(model, data, args.out, open_set=args.open_set, overwrite=args.overwrite, **options)
    say(f"Wrote {args.out}")


def check(args: Namespace) -> None:
    say(str(checking.check(args.folder, args.labels)))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _trainer_options(args: Namespace) -> dict[str, Any]:
    return hardware.trainer_options(args.device, args.devices) | _given(precision=args.precision, num_nodes=args.nodes)


def _guide(args: Namespace) -> Guide | None:
    if args.guide and args.guide.lower() == "none":
        return None
    if args.guide_weights and not args.guide_weights.is_file():
        raise FileNotFoundError(f"There is no file {args.guide_weights}.")
    cache = False if str(args.guide_cache).lower() == "none" else args.guide_cache or True
    guide = Guide(args.guide, weights=args.guide_weights, cache=cache)
    if isinstance(guide.model, ImageTextGuide):
        quiet_transformers()
    return guide


def _descriptions(words: list[str]) -> Mapping[str, str]:
    if isinstance(found := entries(words), Mapping):
        return found
    if bare := [entry for entry in found if "=" not in str(entry)]:
        raise UsageError(f"write each description as CLASS=TEXT, in quotes if it has spaces, not {bare[0]!r}.")
    return {name.strip(): text.strip() for name, _, text in (entry.partition("=") for entry in found)}


@contextmanager
def _logger(project: str | None) -> Iterator[WandbLogger | None]:
    """W&B's run ends here, or its summary would be printed at the exit, after the verdict."""
    if not project:
        yield None
        return
    import wandb

    status = 1
    try:
        yield WandbLogger(project=project)
        status = 0
    finally:
        wandb.finish(status)
