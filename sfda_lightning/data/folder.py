"""A folder of images."""

from pathlib import Path

from sfda_lightning.data.base import CACHE_GB, DomainDataModule, Entry
from sfda_lightning.data.files import folder_entries
from sfda_lightning.data.names import match_names
from sfda_lightning.data.splits import refuse_wrappers


class ImageFolderDataModule(DomainDataModule):
    """The images at any depth in `root`. An image's label is its top-level folder; one directly in `root` has none.

    Pass `labels=False` where the sub-folders are not classes. `DomainDataModule` describes the other arguments.
    """

    label_advice = " If the folders are not classes, use ImageFolderDataModule(root, labels=False)."

    def __init__(
        self,
        root: str | Path,
        labels: bool = True,
        classes: list[str] | None = None,
        holdout: float = 0.0,
        batch_size: int = 64,
        num_workers: int = 0,
        cache_gb: float = CACHE_GB,
        bits: int | None = None,
    ) -> None:
        super().__init__(classes, holdout, batch_size, num_workers, cache_gb, bits)
        self.root, self.labels = Path(root).expanduser(), labels

    def list_images(self) -> list[Entry]:
        entries = folder_entries(self.root, self.root, self.labels)
        folders = {entry.label for entry in entries if isinstance(entry.label, str)}
        if self.labels and not match_names(folders, self.chosen_classes or []):
            refuse_wrappers(self.root, (entry.path for entry in entries))
        return entries
