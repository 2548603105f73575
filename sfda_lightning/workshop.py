"""The folder in which `adapt` works, and how its results get from there into `out`."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

RESULTS = ("model.safetensors", "predictions.csv", "labels_used.csv", "to_label.csv", "report.html")
MODEL, PREDICTIONS, LABELS_USED, TO_LABEL, REPORT = RESULTS
UNFINISHED = ".unfinished"


def refuse_replacing(files: Iterable[Path], overwrite: bool, advice: str = "") -> None:
    for file in files:
        if file.is_dir():
            raise IsADirectoryError(f"{file} is a folder, where a file must go. Choose another `out`.")
        if file.exists() and not overwrite:
            raise FileExistsError(f"{file} exists. Choose another `out`, or pass overwrite=True.{advice}")


class Workshop:
    """One run's checkpoint and unpublished files. A run that finishes deletes those of all unfinished runs."""

    def __init__(self, out: Path, run_name: str, overwrite: bool) -> None:
        self.out, self.folder = out, out / UNFINISHED / run_name
        self.checkpoint = out / UNFINISHED / f"{run_name}.ckpt"
        self._results = [out / name for name in RESULTS]
        self._replaced = self.folder / "replaced"  # exists once this run has begun to publish
        self._overwrite = overwrite or self._replaced.exists()
        refuse_replacing(self._results, self._overwrite)

    def deliver(self, writers: Mapping[str, Callable[[Path], object]]) -> None:
        """Write each result, then publish them together. If one cannot be written, the earlier ones are kept."""
        written = []
        try:
            for name, write in writers.items():
                write(self.folder / name)
                written.append(name)
            refuse_replacing(self._results, self._overwrite)  # one may have appeared meanwhile
            self._publish(written)
        except Exception as error:
            if 0 < len(written) < len(writers) and not any(file.exists() for file in self._results):
                self._publish(written)
                error.add_note(f"The adapted model is in {self.out}.")
                if not isinstance(error, OSError):  # the same call would fail again
                    shutil.rmtree(self.out / UNFINISHED, ignore_errors=True)
            elif written:
                error.add_note(f"The adapted model is kept in {self.folder}, and the same call needs no new training.")
            raise
        shutil.rmtree(self.out / UNFINISHED, ignore_errors=True)

    def _publish(self, names: list[str]) -> None:
        """Move all old results out before any new one goes in, so that even a kill leaves no mix of two runs."""
        moves = [(file, self._replaced / file.name) for file in self._results if file.exists()]
        moves += [(self.folder / name, self.out / name) for name in names]
        self._replaced.mkdir(exist_ok=True)
        try:
            for source, destination in moves:
                source.replace(destination)
        except BaseException:
            for source, destination in reversed(moves):
                if not source.exists():
                    destination.replace(source)
            if not any(self._replaced.iterdir()):
                self._replaced.rmdir()
            raise
