"""DomainNet, by Peng, Bai, Xia, Huang, Saenko and Wang (ICCV 2019), and the 126-class subset of Saito et al. (2019)."""

from pathlib import Path
from typing import Any, Literal

from sfda_lightning.data.base import Entry
from sfda_lightning.data.benchmarks.base import Benchmark, BenchmarkDataModule
from sfda_lightning.data.benchmarks.download import Remote
from sfda_lightning.data.files import by_file_name
from sfda_lightning.data.names import match_names

URL = "http://csr.bu.edu/ftp/visda/2019/multi-source/"
MD5 = {
    "clipart.zip": "cd0d8f2d77a4e181449b78ed62bccf1e",
    "infograph.zip": "720380b86f9e6ab4805bb38b6bd135f8",
    "painting.zip": "1ae32cdb4f98fe7ab5eb0a351768abfd",
    "quickdraw.zip": "bdc1b6f09f277da1a263389efe0c7a66",
    "real.zip": "dcc47055e8935767784b7162e7c7cca6",
    "sketch.zip": "658d8009644040ff7ce30bb2e820850f",
    "clipart_test.txt": "f5ddbcfd657a3acf9d0f7da10db22565",
    "clipart_train.txt": "b4349693a7f9c05c53955725c47ed6cb",
    "infograph_test.txt": "779626b50869edffe8ea6941c3755c71",
    "infograph_train.txt": "379b50054f4ac2018dca4f89421b92d9",
    "painting_test.txt": "232b35dc53f26d414686ae579e38d9b5",
    "painting_train.txt": "7db0e7ca73ad9982f6e1f7f3ef372c0a",
    "quickdraw_test.txt": "c1a828fdfe216fb109f1c0083a252c6f",
    "quickdraw_train.txt": "b732ced3939ac8efdd8c0a889dca56cc",
    "real_test.txt": "6098816791c3ebed543c71ffa11b9054",
    "real_train.txt": "8ebf02c2075fadd564705f0dc7cd6291",
    "sketch_test.txt": "d8a222e4672cfd585298aa14d02ea441",
    "sketch_train.txt": "1233bd18aa9a8a200bf4cecf1c34ef3e",
}
SIZES = {
    "clipart": 48_129,
    "infograph": 51_605,
    "painting": 72_266,
    "quickdraw": 172_500,
    "real": 172_947,
    "sketch": 69_128,
}
SIZES_126 = {"clipart": 18_523, "painting": 30_042, "real": 69_622, "sketch": 24_147}
SPLITS = ("train", "test")
LIST_FOLDERS = (".", "txt", "domainnet/txt", "splits", "image_list", "lists")


def _remote(name: str, folder: str) -> Remote:
    return Remote(name, URL + folder + name, MD5[name])


ARCHIVES = {name: _remote(f"{name}.zip", "groundtruth/" if name in ("clipart", "painting") else "") for name in SIZES}
LISTS = {name: [_remote(f"{name}_{split}.txt", "domainnet/txt/") for split in SPLITS] for name in SIZES}
SUBSET = Benchmark("DomainNet-126", "domainnet126.txt", SIZES_126, ARCHIVES)


class DomainNetDataModule(BenchmarkDataModule):
    """DomainNet's clipart, infograph, painting, quickdraw, real or sketch.

    With 345 classes it trains on the train list and scores on the test list. With `num_classes=126` it trains and
    scores on those classes' images from both lists. `BenchmarkDataModule` describes the other arguments.
    """

    benchmark = Benchmark("DomainNet", "domainnet.txt", SIZES, ARCHIVES)

    def __init__(
        self,
        root: str | Path,
        domain: str | list[str],
        num_classes: Literal[345, 126] = 345,
        *args: Any,
        **options: Any,
    ) -> None:
        if num_classes not in (345, 126):
            raise ValueError(f"DomainNet has 345 classes and a subset of 126, so num_classes cannot be {num_classes}.")
        self.num_classes = num_classes
        if num_classes == 126:
            self.benchmark = SUBSET
        super().__init__(root, domain, *args, **options)

    def _domain_entries(self, domain: str) -> list[Entry]:
        self._folder(domain)  # says how to get a domain that is not there
        train, test = (self._listed_entries(self._list_file(remote)) for remote in LISTS[domain])
        if self.num_classes == 345:
            return train + [entry._replace(test_only=True) for entry in test]
        kept = match_names({str(entry.label) for entry in train + test}, self.benchmark.classes)
        return by_file_name(entry for entry in train + test if entry.label in kept)

    def _list_file(self, remote: Remote) -> Path:
        if file := self._find_list(remote):
            return file
        raise FileNotFoundError(
            f"{self.root} lacks the list {remote.name}. Pass download=True, or put it there, from {remote.url}"
        )

    def _find_list(self, remote: Remote) -> Path | None:
        return next(filter(Path.is_file, (self.root / folder / remote.name for folder in LIST_FOLDERS)), None)

    def _to_fetch(self) -> list[Remote]:
        absent = [remote for domain in self.domains for remote in LISTS[domain] if not self._find_list(remote)]
        return (absent if self.download else []) + super()._to_fetch()
