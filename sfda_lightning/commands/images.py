"""From IMAGES and the options about them to what `adapt` and `predict` take."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from sfda_lightning.adaptation import folder_images
from sfda_lightning.commands.parsing import UsageError
from sfda_lightning.data import DomainDataModule, ImageListDataModule
from sfda_lightning.data.base import Entry
from sfda_lightning.data.files import IMAGE_SUFFIXES
from sfda_lightning.models import Classifier


class UnlabelledList(ImageListDataModule):
    def list_images(self) -> list[Entry]:
        return [entry._replace(label=None) for entry in super().list_images()]


def refuse_missing(args: Namespace) -> None:
    """Before the model is loaded, which may take a download."""
    if not (args.images.exists() or (args.root and (args.root / args.images).is_file())):
        raise FileNotFoundError(f"There is no folder or list of images {args.images}.")
    if args.images.is_file() and args.images.suffix.lower() in IMAGE_SUFFIXES:
        raise UsageError(f"{args.images} is one image. Give its folder, or a file that lists images.")
    if args.images.is_dir() and (args.root or args.path_column or args.label_column or args.labels_from != "auto"):
        raise UsageError(f"--root, --labels-from and the columns are for a list, and {args.images} is a folder.")


def images(args: Namespace, scored: Classifier | None, usual_batch: int) -> Path | DomainDataModule:
    """Their classes, if they have any, are read only where they can score a model."""
    if args.images.is_dir() and args.bits is None and not args.unlabelled:
        return args.images
    options: dict[str, Any] = {"bits": args.bits, "batch_size": usual_batch}
    scored = None if args.unlabelled else scored
    if args.images.is_dir():
        return folder_images(args.images, scored, **options)
    root: Path = args.root or args.images.parent
    options |= {"path_column": args.path_column, "label_column": args.label_column}
    if scored is not None:
        return ImageListDataModule(root, args.images, args.labels_from, **options)
    return UnlabelledList(root, args.images, "folders", **options)
