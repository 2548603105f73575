"""Writing a file so that a reader, or a crash, never meets half of it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and move what was written there to `path` if the block succeeds.

    Missing folders are made. The file gets the permissions of the one it replaces, or else those of any new file.
    """
    path = Path(path).resolve()  # write through a link, not over it
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        temporary = Path(folder, path.name)
        temporary.touch()
        mode = (path if path.exists() else temporary).stat().st_mode
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)  # some writers, safetensors among them, make their files private
        temporary.replace(path)
