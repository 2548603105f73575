"""Reads back what the W&B client wrote for an offline run: everything that `wandb sync` would upload."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

BLOCK, HEADER, FULL, LAST = 32_768, 7, 1, 4


def offline_logger(folder, monkeypatch, **options):
    """A `WandbLogger` that keeps all its files in `folder`."""
    from lightning.pytorch.loggers import WandbLogger

    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path(folder, "wandb", name.lower())))
    return WandbLogger(save_dir=folder, mode="offline", **options)


class OfflineRun:
    """The one run below `folder`, once it is finished.

    `config` and `summary` are dicts, `history` has a dict for each call of `log`, and `artifacts` maps each artifact's
    name to its files by name. The summary holds what was set on it, not the history's last values.
    """

    def __init__(self, folder):
        import wandb

        wandb.teardown()  # an older client's service writes the log's end only after `finish` has returned
        (log,) = Path(folder).glob("**/offline-run-*/run-*.wandb")
        self.folder = log.parent
        self.config, self.summary, self.history, self.artifacts, self.artifact_types = {}, {}, [], {}, {}
        for record in _records(log.read_bytes()):
            self.config |= _nested(record.run.config.update) | _nested(record.config.update)
            self.summary |= _nested(record.summary.update)
            if record.HasField("history"):
                self.history.append(_nested(record.history.item))
            if record.HasField("artifact"):
                artifact = record.artifact
                self.artifacts[artifact.name] = {
                    file.path: Path(file.local_path) for file in artifact.manifest.contents
                }
                self.artifact_types[artifact.name] = artifact.type

    def logged(self, key):
        """Every value that was logged under `key`."""
        return [row[key] for row in self.history if key in row]

    def file(self, key):
        """The file of the last image, table or page logged under `key`."""
        return self.folder / "files" / self.logged(key)[-1]["path"]

    def table(self, key):
        """The rows of the last table logged under `key`, as dicts."""
        table = json.loads(self.file(key).read_bytes())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]

    def uploads(self):
        """The files that go with the run, by name: its own and those of its artifacts."""
        own = {str(file.relative_to(self.folder)): file for file in self.folder.glob("files/**/*") if file.is_file()}
        return own | {f"{name}/{at}": file for name, files in self.artifacts.items() for at, file in files.items()}


def _nested(items):
    values = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        place = values
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = json.loads(item.value_json)
    return values


def _records(data: bytes) -> Iterator:
    """The file is a LevelDB log of protocol buffers, which the Python client has no reader for."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, pending = HEADER, b""
    while at + HEADER <= len(data):
        if (room := BLOCK - at % BLOCK) < HEADER:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (FULL, LAST):
            yield Record.FromString(pending)
            pending = b""
