"""A folder of images."""

from pathlib import Path

from sfda_lightning.data.base import CACHE_GB, DomainDataModule, Entry
from sfda_lightning.data.files import folder_entries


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
    ) -> None:
        super().__init__(classes, holdout, batch_size, num_workers, cache_gb)
        self.root, self.labels = Path(root).expanduser(), labels

    def list_images(self) -> list[Entry]:
        return folder_entries(self.root, self.root, self.labels)
