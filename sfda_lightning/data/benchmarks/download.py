"""Downloading, verifying and unpacking a benchmark's files."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tqdm.auto import tqdm

from sfda_lightning.data.layout import Tree


class DownloadError(OSError):
    """A benchmark's file could not be fetched, or is not what it should be."""


class Remote(NamedTuple):
    """A file that a benchmark's authors publish."""

    name: str
    url: str
    md5: str | None = None


def google_drive(file_id: str, resource_key: str) -> str:
    """A link that skips Drive's page about large files."""
    query = f"id={file_id}&export=download&confirm=t&resourcekey={resource_key}"
    return f"https://drive.usercontent.google.com/download?{query}"


def fetch(remote: Remote, root: Path, folders: Iterable[str], progress: bool) -> None:
    """Download a list into `root`, or unpack those `folders` that `root` lacks from an archive, there or downloaded.

    Each file or folder appears whole and verified, or not at all, and nothing that is in `root` is changed.
    """
    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".fetching-", dir=root) as staging:
        archive, unpacked = root / remote.name, Path(staging, "unpacked")
        if remote.name.endswith(".txt"):
            _download(remote, Path(staging), root).replace(root / remote.name)
            return
        if archive.exists():
            advice = f"Delete {archive} and fetch it again from {remote.url}"
            _verify(archive, remote, advice)
        else:
            archive, advice = _download(remote, Path(staging), root, progress), _by_hand(remote, root)
        try:
            (_unzip if archive.suffix == ".zip" else _untar)(archive, unpacked, progress)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise DownloadError(f"{remote.name} cannot be unpacked: {error}. {advice}") from error
        inside, present = Tree(unpacked), Tree(root)
        for folder in folders:
            if (path := inside.find([folder])) and not present.find([folder]):
                _move_in(unpacked / path, root)


def _move_in(folder: Path, root: Path) -> None:
    try:
        folder.rename(root / folder.name)
    except OSError:
        if not (root / folder.name).is_dir():  # if it is there, another process unpacked it first
            raise


def _by_hand(remote: Remote, root: Path) -> str:
    return f"Try again, or download {remote.name} in a browser and put it in {root}. The link is {remote.url}"


def _download(remote: Remote, folder: Path, root: Path, progress: bool = False) -> Path:
    import pooch

    file = folder / remote.name
    try:
        pooch.HTTPDownloader(progressbar=progress, chunk_size=2**20)(remote.url, str(file), None)
    except OSError as error:  # the errors of requests are OSErrors too
        raise DownloadError(f"The download of {remote.name} failed: {error}. {_by_hand(remote, root)}") from error
    _verify(file, remote, _by_hand(remote, root))
    return file


def _verify(file: Path, remote: Remote, advice: str) -> None:
    import pooch

    with file.open("rb") as opened:
        if opened.read(512).lstrip().lower().startswith((b"<!doctype", b"<html")):
            raise DownloadError(f"{remote.name} is a web page, not the data: the link may ask for a login. {advice}")
    if remote.md5 and (md5 := pooch.file_hash(str(file), "md5")) != remote.md5:
        raise DownloadError(f"{remote.name} is incomplete or changed: its MD5 is {md5}, not {remote.md5}. {advice}")


def _unzip(archive: Path, folder: Path, progress: bool) -> None:
    with zipfile.ZipFile(archive) as opened:
        for member in tqdm(opened.namelist(), f"Unpacking {archive.name}", unit="file", disable=not progress):
            path = PureWindowsPath(member)  # it knows both kinds of slash
            if path.anchor or ".." in path.parts:
                raise zipfile.BadZipFile(f"{member!r} would be extracted outside the destination")
            opened.extract(member, folder)


def _untar(archive: Path, folder: Path, progress: bool) -> None:
    with tarfile.open(archive) as opened:
        members = tqdm(opened, f"Unpacking {archive.name}", unit="file", disable=not progress)
        opened.extractall(folder, members, filter="data")
        # tarfile takes a file that is cut between two members for a whole one.
        opened.fileobj.seek(opened.offset)
        if opened.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("unexpected end of data")
