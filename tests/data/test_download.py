import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sfda_lightning.data import DomainNetDataModule, DownloadError, Office31DataModule
from sfda_lightning.data.benchmarks import domainnet
from sfda_lightning.data.benchmarks.download import Remote
from tests.data.helpers import Recorder, plant, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*not be comparable")
MEMBERS = ["amazon/images/mug/1.jpg", "webcam/images/bike/1.jpg", "webcam/images/mug/2.jpg"]


@pytest.fixture
def serve(monkeypatch):
    """Publishes bytes on a loopback server. `None` is a dead link, and `sent` cuts the connection early."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content, sent = files[self.path[1:]]
            if content is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:sent])

    def publish(name, content, md5_of=None, sent=None):
        files[name] = content, sent
        return Remote(name, f"http://127.0.0.1:{server.server_port}/{name}", md5_of and hashlib.md5(md5_of).hexdigest())

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield publish
        server.shutdown()


@pytest.fixture
def pack(tmp_path):
    image = plant(tmp_path / "one", "1.jpg") / "1.jpg"

    def archive(name, members=MEMBERS):
        buffer = io.BytesIO()
        if name.endswith(".zip"):
            with zipfile.ZipFile(buffer, "w") as opened:
                for member in members:
                    opened.writestr(member, image.read_bytes())
        else:
            with tarfile.open(fileobj=buffer, mode="w:gz" if name.endswith(".gz") else "w") as opened:
                for member in members:
                    opened.add(image, member)
        return buffer.getvalue()

    return archive


@pytest.fixture
def webcam(tmp_path, monkeypatch):
    def make(remote, download=True):
        monkeypatch.setitem(Office31DataModule.benchmark.archives, "webcam", remote)
        return Office31DataModule(tmp_path / "root", "webcam", download=download)

    return make


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_a_fit_downloads_once(serve, pack, webcam, name):
    content = pack(name, [f"domain_adaptation_images/{member}" for member in MEMBERS])
    data = webcam(serve(name, content, content))
    assert len(data.classes) == 31
    trainer().fit(module := Recorder(data.classes), data)
    assert (len(module.trained), names(data.root)) == (2, ["amazon", "webcam"])
    webcam(serve(name, None)).prepare_data()


def test_an_archive_fetched_by_hand_is_unpacked_and_overwrites_nothing(serve, pack, webcam):
    data = webcam(serve("a.zip", None, content := pack("a.zip")), download=False)
    (plant(data.root, "amazon/mine.jpg") / "a.zip").write_bytes(content)
    data.prepare_data()
    assert (data.paths, names(data.root / "amazon")) == (MEMBERS[1:], ["mine.jpg"])
    assert names(data.root) == ["a.zip", "amazon", "webcam"]


def test_nothing_is_downloaded_unasked(serve, pack, webcam):
    data = webcam(serve("a.zip", pack("a.zip")), download=False)
    data.prepare_data()
    assert not data.root.exists()


def refused(data, cause, left=()):
    with pytest.raises(DownloadError, match=cause):
        data.prepare_data()
    assert names(data.root) == list(left)


def test_bad_downloads_leave_nothing(serve, pack, webcam):
    whole = pack("a.zip")
    refused(webcam(serve("a.zip", None)), r"404.*in a browser")
    refused(webcam(serve("a.zip", b"\n<!DOCTYPE html><p>Sign in", whole)), "web page")
    refused(webcam(serve("a.zip", whole, sent=100)), "failed")
    refused(webcam(serve("a.zip", whole[:100], whole)), "MD5")
    refused(webcam(serve("a.zip", whole[:-100])), "cannot be unpacked")
    refused(webcam(serve("a.tar.gz", pack("a.tar.gz")[:-60])), "cannot be unpacked")


def test_half_a_tar_is_noticed_without_a_checksum(serve, pack, webcam):
    whole = pack("a.tar")
    last = tarfile.open(fileobj=io.BytesIO(whole)).getmembers()[-1]  # noqa: SIM115
    for cut in (last.offset, last.offset + 100, last.offset_data + 10):
        refused(webcam(serve("a.tar", whole[:cut])), "cannot be unpacked")


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_a_member_that_escapes_is_refused(serve, pack, webcam, tmp_path, name):
    refused(webcam(serve(name, pack(name, [*MEMBERS, "../../../out.jpg"]))), "outside the destination")
    assert not (tmp_path / "out.jpg").exists()


def test_a_damaged_archive_of_the_users_is_kept(serve, pack, webcam):
    data = webcam(serve("a.zip", content := pack("a.zip"), content))
    data.root.mkdir()
    (data.root / "a.zip").write_bytes(content[:100])
    refused(data, "MD5.*Delete", left=["a.zip"])


def test_domainnet_fetches_its_lists_too(serve, pack, tmp_path, monkeypatch):
    paths = {"train": "real/cat/1.jpg", "test": "real/dog/2.jpg"}
    lists = [serve(f"real_{split}.txt", text := f"{path} 0".encode(), text) for split, path in paths.items()]
    monkeypatch.setitem(domainnet.LISTS, "real", lists)
    monkeypatch.setitem(domainnet.ARCHIVES, "real", serve("real.zip", pack("real.zip", paths.values())))
    data = DomainNetDataModule(tmp_path / "root", "real", download=True)
    assert len(data.classes) == 345
    data.prepare_data()
    assert (names(data.root), data.paths) == (["real", "real_test.txt", "real_train.txt"], ["real/dog/2.jpg"])
