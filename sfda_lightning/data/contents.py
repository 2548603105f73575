"""What a file holds, and whether it still does."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import Tensor

from sfda_lightning.data.cache import Decoder
from sfda_lightning.data.decoding import Resizing, UnreadableImageError

THREADS = min(os.cpu_count() or 1, 8)
FILES_PER_TASK = 64  # a task for each file would cost more than hashing a small one
RELIST = "since the images were listed; restore it, or call relist() on the DataModule and start again"


class FileVersion(NamedTuple):
    """A file's size and dates. Every write changes them, and so does a `touch` or a `chmod`."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: str) -> "FileVersion":
        status = os.stat(file)  # noqa: PTH116 (pathlib takes three times as long)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Content(NamedTuple):
    """A hash of a file's bytes, and the version that had them."""

    version: FileVersion
    digest: str


def read_contents(files: Sequence[str], known: Mapping[str, Content]) -> dict[str, Content]:
    """What each file holds now. A file whose version is `known` is not read. One error names all unreadable files."""
    contents, problems = {}, []

    def read_some(start: int) -> None:
        for file in files[start : start + FILES_PER_TASK]:
            try:
                contents[file] = _content(file, known.get(file))
            except UnreadableImageError as error:
                problems.append(str(error))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(read_some, range(0, len(files), FILES_PER_TASK)))
    if problems:
        raise UnreadableImageError.naming(problems)
    return contents


def read_unchanged(read: Decoder, contents: Mapping[Any, Content], source: Any, preprocessing: Resizing) -> Tensor:
    """`read(source, preprocessing)`, unless `source` is a file that no longer has its `contents`."""
    try:
        return read(source, preprocessing)
    finally:  # afterwards, to catch a write during the read, and to explain a read that failed
        if (listed := contents.get(source)) and _content(source, listed).digest != listed.digest:
            raise UnreadableImageError(f"{source}: has changed {RELIST}")


def _content(file: str, known: Content | None) -> Content:
    try:
        version = FileVersion.of(file)
        if known and known.version == version:
            return known
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
            return Content(version, hashlib.file_digest(stream, "sha256").hexdigest())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UnreadableImageError(f"{file}: has been moved or deleted {RELIST}") from error
    except OSError as error:
        raise UnreadableImageError(f"{file}: {error.strerror}") from error
