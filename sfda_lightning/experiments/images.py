"""The images of a run's source and target, and their hashes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from sfda_lightning.data import DomainDataModule, as_datamodule
from sfda_lightning.experiments.records import file_hashes
from sfda_lightning.recipes import trees
from sfda_lightning.recipes.run import BENCHMARKS, Run, datamodule_class, digest


class Images:
    """Builds DataModules on `root`, or on one of several trees. A `side` is "source" or "target"."""

    def __init__(self, root: Path | Sequence[Path] | None, options: dict[str, Any], lock: Path) -> None:
        self.roots = [root] if isinstance(root, str | Path) else list(root or [])
        self.options, self.lock = options, lock
        self._hashes: dict[str, dict[str, str]] = {}  # hashing a large domain takes minutes
        self._classes: dict[str, list[str]] = {}

    def root(self, run: Run) -> Path:
        roots = [it for name, it in trees.by_name(self.roots).items() if name == run.tree] if run.tree else self.roots
        if not roots:
            raise FileNotFoundError("Training needs the benchmark's images. Give their folder as the root.")
        if len(roots) > 1:
            raise ValueError("Only the recipe `folders`, and those that extend it, take several roots.")
        return Path(roots[0]).expanduser()

    def fetched(self, run: Run, side: str) -> DomainDataModule:
        with FileLock(self.lock):  # or each process would download its own copy
            (images := self._built(run, side)).prepare_data()
        return images

    def classes(self, run: Run, side: str) -> list[str]:
        """A benchmark knows its classes before it is downloaded. Other images are fetched and listed."""
        if (key := _key(run, side)) not in self._classes:
            if run.datamodule in BENCHMARKS:
                images = self._built(run, side)
            else:
                (images := self.fetched(run, side)).num_images  # noqa: B018 (lists them even if the classes are given)
            self._classes[key] = images.classes
        return self._classes[key]

    def hashes(self, run: Run, side: str) -> dict[str, str]:
        """None at all where the images are absent."""
        if (key := _key(run, side)) not in self._hashes:
            with suppress(FileNotFoundError):
                self._hashes[key] = file_hashes(side, self._built(run, side))
        return self._hashes.get(key, {})

    def _built(self, run: Run, side: str) -> DomainDataModule:
        root, kind = self.root(run), datamodule_class(run.datamodule)
        options = {name: it for name, it in getattr(run, side).data.items() if it is not None}
        options |= {name: it for name, it in self.options.items() if it or run.datamodule in BENCHMARKS}
        if run.tree:
            del options["tree"]
        if issubclass(kind, DomainDataModule):
            return kind(root, **options)
        ours = {name: options.pop(name) for name in ("batch_size", "holdout", "num_workers") if name in options}
        return as_datamodule(kind(root, **options), **ours)


def _key(run: Run, side: str) -> str:
    return digest([side, run.datamodule, getattr(run, side).data])
