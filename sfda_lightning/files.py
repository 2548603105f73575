"""Writing a file so that a reader, a crash or a second writer never meets half of it."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and move what was written there to `path` if the block succeeds.

    Missing folders are made. The file gets the permissions of the one it replaces, or else those of any new file.
    A write that fails raises an `OSError` that names `path` and the cause.
    """
    path = Path(path).resolve()  # write through a link, not over it
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
            temporary = Path(folder, path.name)
            temporary.touch()
            mode = (path if path.exists() else temporary).stat().st_mode
            try:
                yield temporary
            except RuntimeError:  # torch.save hides why a write failed; one more write raises the real error
                with temporary.open("ab") as file:
                    file.write(bytes(2**16))
                raise
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)  # some writers, safetensors among them, make their files private
            temporary.replace(path)
    except Exception as error:
        if number := _error_number(error):
            raise OSError(number, f"Could not write {path}: {os.strerror(number)}") from error
        raise


def _error_number(error: Exception) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    stated = re.search(r"os error (\d+)|Os \{ code: (\d+)", str(error))  # safetensors gives it only as text
    return int(stated[1] or stated[2]) if stated else None


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Be the only call that may write `path`, among threads and processes. A claim ends when its process dies."""
    path = path.resolve()
    marker = path.with_name(f".{path.name}.lock")
    new_folders = [folder for folder in path.parents if not folder.exists()]
    try:
        held = FileLock(marker, blocking=False).acquire()
    except Timeout:
        raise BlockingIOError(f"Another call is writing {path}. Wait for it, or choose another `out`.") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                marker.unlink()  # deleted while still locked, so that no other call can lock the old file
                for folder in new_folders:
                    folder.rmdir()  # only if the call wrote nothing
