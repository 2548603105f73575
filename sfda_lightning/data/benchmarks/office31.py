"""Office-31."""

from pathlib import Path

from sfda_lightning.data.base import CACHE_GB, DomainDataModule, Entry
from sfda_lightning.data.files import folder_entries


class Office31DataModule(DomainDataModule):
    """Office-31: amazon, dslr or webcam. A list of domains pools them."""

    def __init__(
        self,
        root: str | Path,
        domain: str | list[str],
        classes: list[str] | None = None,
        holdout: float = 0.0,
        batch_size: int = 64,
        num_workers: int = 0,
        cache_gb: float = CACHE_GB,
    ) -> None:
        super().__init__(classes, holdout, batch_size, num_workers, cache_gb)
        self.root, self.domains = Path(root).expanduser(), [domain] if isinstance(domain, str) else list(domain)
        if not set(self.domains) <= {"amazon", "dslr", "webcam"}:
            raise ValueError(f"Office-31 has no domain {domain!r}. Choose from amazon, dslr, webcam.")

    def list_images(self) -> list[Entry]:
        folders = [self.root / domain for domain in self.domains]
        folders = [folder / "images" if (folder / "images").is_dir() else folder for folder in folders]
        return [entry for folder in folders for entry in folder_entries(self.root, folder)]
