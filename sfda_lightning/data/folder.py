"""A folder of images."""

from pathlib import Path
from typing import Any

from sfda_lightning.data.base import DomainDataModule, Entry
from sfda_lightning.data.files import folder_entries
from sfda_lightning.data.names import match_names
from sfda_lightning.data.splits import refuse_wrappers


class ImageFolderDataModule(DomainDataModule):
    """The images at any depth in `root`. An image's label is its top-level folder; one directly in `root` has none.

    Pass `labels=False` where the sub-folders are not classes. `DomainDataModule` describes the other arguments.
    """

    label_advice = " If the folders are not classes, use ImageFolderDataModule(root, labels=False)."

    def __init__(self, root: str | Path, labels: bool = True, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.root, self.labels = Path(root).expanduser(), labels

    def list_images(self) -> list[Entry]:
        entries = folder_entries(self.root, self.root, self.labels)
        folders = {entry.label for entry in entries if isinstance(entry.label, str)}
        if self.labels and not match_names(folders, self.chosen_classes or []):
            refuse_wrappers(self.root, (entry.path for entry in entries))
        return entries
