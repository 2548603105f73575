"""Images that a text file lists."""

from pathlib import Path
from typing import Any, Literal

from sfda_lightning.data.base import DomainDataModule, Entry
from sfda_lightning.data.files import file_entries
from sfda_lightning.data.list_file import Listed, one_to_one, read_list
from sfda_lightning.data.names import examples, match_names
from sfda_lightning.data.splits import split_named
from sfda_lightning.data.table import NUMBER, ColumnError, Columns
from sfda_lightning.options import check_choice


class ImageListDataModule(DomainDataModule):
    """The images below `root` that `list_file` names, one on a line: `path`, `path number` or `path name`.

    `list_file` may be a table with a header: CSV, Excel, JSON Lines or Parquet. `path_column` and `label_column` name
    its columns, where the usual names do not settle them.

    Lists number their classes in many orders, so by default a number stands for the folder that its images are in.
    Where the folders are not classes, it is a position in `classes`. Where the two disagree, that is an error, which
    `labels_from` settles: "folders" ignores the label column, and "column" ignores the folders and takes numbers as
    positions in `classes`, or else in the model's classes. `DomainDataModule` describes the other arguments.
    """

    label_advice = " If the list's folders are not its classes, pass labels_from='column' and classes=[names]."

    def __init__(
        self,
        root: str | Path,
        list_file: str | Path,
        labels_from: Literal["auto", "folders", "column"] = "auto",
        *args: Any,
        path_column: str | None = None,
        label_column: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        check_choice("labels_from", labels_from, ("auto", "folders", "column"))
        self.root, self.list_file, self.labels_from = Path(root).expanduser(), Path(list_file).expanduser(), labels_from
        # pandas numbers the columns that have no names.
        self.path_column, self.label_column = (None if it is None else str(it) for it in (path_column, label_column))
        self._classes_select = True

    @property
    def numbered_classes(self) -> list[str] | None:
        self._domain  # noqa: B018 (the list shows what `classes` is for)
        return None if self._classes_select else self.chosen_classes

    def list_images(self) -> list[Entry]:
        list_file = self.list_file if self.list_file.exists() else self.root / self.list_file
        if not list_file.is_file():
            raise FileNotFoundError(f"There is no list file {self.list_file}. Pass its path, or its name in the root.")
        columns = Columns(self.path_column, self.label_column, self.labels_from != "folders")
        try:
            lines = read_list(list_file, self.root, columns)
        except ColumnError as error:
            raise ValueError(f"{error} Or give ImageListDataModule path_column= and label_column=.") from None
        return file_entries(self.root, zip((line.path for line in lines), self._read_labels(lines), strict=True))

    def _of_chosen_classes(self, entries: list[Entry]) -> list[Entry]:
        return super()._of_chosen_classes(entries) if self._classes_select else entries

    def _read_labels(self, lines: list[Listed]) -> list[str | int | None]:
        self._classes_select = True
        if self.labels_from == "folders":
            return [line.folder for line in lines]
        written = {line.label for line in lines if line.label is not None}
        if self.labels_from == "auto" and len(written) > 1 and all(map(split_named, written)):
            raise ValueError(
                f"The labels in {self.list_file} are {examples(sorted(written))}, which name splits. List one split's "
                "images without that column. If they are classes, pass labels_from='column'."
            )
        if not all(map(NUMBER.fullmatch, written)):
            return [line.label for line in lines]
        numbers = {label: int(float(label)) for label in written}
        pairs = {(numbers[line.label], line.folder) for line in lines if line.label is not None}
        if pairs and self.labels_from == "auto" and self._folders_are_classes(pairs):
            return [None if line.label is None else line.folder for line in lines]

        self._classes_select = False  # `classes` names the numbers, and selects no images
        names = self.chosen_classes
        if names and max(numbers.values(), default=0) >= len(names):
            if set(map(str, numbers.values())) <= set(names):  # classes such as 1 to 5, or years
                return [None if line.label is None else str(numbers[line.label]) for line in lines]
            raise ValueError(
                f"{self.list_file} has the label {max(numbers.values())}, but classes= has {len(names)} names. "
                "Pass the name of every number, counting from 0."
            )
        labels: dict[str | None, str | int] = {text: names[at] if names else at for text, at in numbers.items()}
        return [labels.get(line.label) for line in lines]

    def _folders_are_classes(self, pairs: set[tuple[int, str | None]]) -> bool:
        """Whether the folders name the numbers, or else `classes` does. Raises where that is not clear."""
        folders = {folder for _, folder in pairs if folder}
        if self.chosen_classes and not match_names(folders, self.chosen_classes):
            return False
        if one_to_one(pairs):
            return True
        if not folders:
            raise ValueError(
                f"The labels in {self.list_file} are numbers, and no folders say which class each means. Pass "
                "classes=[the name of 0, of 1, ...], or labels_from='column' if they are in the model's order."
            )
        raise ValueError(
            f"The numbers in {self.list_file} do not match its images' folders one to one, so it is not clear which "
            "class each means. To go by the folders, pass labels_from='folders'. To go by the numbers, pass "
            "labels_from='column', with classes=[the name of 0, of 1, ...] unless they are in the model's order."
        )
