"""What the benchmarks share."""

import warnings
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from sfda_lightning.data.base import DomainDataModule, Entry
from sfda_lightning.data.benchmarks.download import Remote, fetch
from sfda_lightning.data.files import by_file_name, file_entries, folder_entries
from sfda_lightning.data.layout import Tree, canonical
from sfda_lightning.data.list_file import read_list
from sfda_lightning.data.names import match_names


@dataclass(frozen=True)
class Benchmark:
    """What is published about a benchmark. `sizes` and `archives` are keyed by domain."""

    title: str
    class_file: str
    sizes: dict[str, int]
    archives: dict[str, Remote]
    aliases: dict[str, str] = field(default_factory=dict)

    @property
    def classes(self) -> list[str]:
        return (files(__package__) / "classes" / self.class_file).read_text(encoding="utf-8").split()

    def domain(self, name: str) -> str:
        """The published name of a domain, from any usual spelling."""
        known = {canonical(domain): domain for domain in self.sizes} | self.aliases
        if canonical(name) not in known:
            raise ValueError(f"{self.title} has no domain {name!r}. Choose from {', '.join(map(repr, self.sizes))}.")
        return known[canonical(name)]


class BenchmarkDataModule(DomainDataModule):
    """One domain of a benchmark whose files are in `root`. A list of domains pools them.

    An archive in `root` is unpacked when its domain is missing. With `download`, one that is not there is fetched.
    `DomainDataModule` describes the other arguments.
    """

    benchmark: Benchmark

    def __init__(
        self, root: str | Path, domain: str | list[str], download: bool = False, *args: Any, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.root, self.download = Path(root).expanduser(), download
        self.domains = [self.benchmark.domain(name) for name in ([domain] if isinstance(domain, str) else domain)]
        if not self.domains or len(set(self.domains)) < len(self.domains):
            raise ValueError(f"domain={domain!r} must name one or more domains, each once.")

    @property
    def classes(self) -> list[str]:
        """The classes of these images in the published order, or all published ones until the images are fetched."""
        if self.chosen_classes or self._to_fetch():
            return list(self.chosen_classes or self.benchmark.classes)
        found, published = super().classes, self.benchmark.classes
        positions = match_names(found, published)
        in_order = [published[position] for position in sorted(set(positions.values()))]
        return in_order + [name for name in found if name not in positions]

    def prepare_data(self) -> None:
        progress = self.trainer is None or self.trainer.progress_bar_callback is not None
        for remote in self._to_fetch():
            fetch(remote, self.root, self.benchmark.sizes, progress)

    def list_images(self) -> list[Entry]:
        pooled = []
        for domain in self.domains:
            entries = self._domain_entries(domain)
            if len(entries) != (published := self.benchmark.sizes[domain]):
                warnings.warn(
                    f"{self.benchmark.title}'s {domain} has {published:,} images, but {self.root} has "
                    f"{len(entries):,}. Results will not be comparable with published ones.",
                    stacklevel=2,
                )
            pooled += entries
        return pooled

    def _domain_entries(self, domain: str) -> list[Entry]:
        folder = self._folder(domain)
        return folder_entries(self.root, folder / "images" if (folder / "images").is_dir() else folder)

    def _listed_entries(self, list_file: Path) -> list[Entry]:
        lines = read_list(list_file, self.root)
        return by_file_name(file_entries(self.root, ((line.path, line.folder) for line in lines)))

    def _folder(self, domain: str) -> Path:
        path = Tree(self.root).find([domain])
        if path is None:
            archive = self.benchmark.archives[domain]
            raise FileNotFoundError(
                f"{self.root} has no folder {domain!r}. Pass the folder that holds {self.benchmark.title}'s domains, "
                f"or pass download=True, or put {archive.name} in it, from {archive.url}"
            )
        return self.root / path

    def _to_fetch(self) -> list[Remote]:
        """The archives of the missing domains, if they are in the root or may be downloaded."""
        needed = [self.benchmark.archives[domain] for domain in self.domains if not Tree(self.root).find([domain])]
        return [archive for archive in dict.fromkeys(needed) if self.download or (self.root / archive.name).is_file()]
