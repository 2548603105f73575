"""VisDA-C, by Peng, Usman, Kaushik, Hoffman, Wang and Saenko (2017)."""

from sfda_lightning.data.base import Entry
from sfda_lightning.data.benchmarks.base import Benchmark, BenchmarkDataModule
from sfda_lightning.data.benchmarks.download import Remote

SIZES = {"train": 152_397, "validation": 55_388}
ARCHIVES = {name: Remote(f"{name}.tar", f"http://csr.bu.edu/ftp/visda17/clf/{name}.tar") for name in SIZES}


class VisDACDataModule(BenchmarkDataModule):
    """VisDA-C's train (or "synthetic") or validation (or "real"). `BenchmarkDataModule` describes the arguments."""

    benchmark = Benchmark("VisDA-C", "visda.txt", SIZES, ARCHIVES, {"synthetic": "train", "real": "validation"})

    def _domain_entries(self, domain: str) -> list[Entry]:
        list_file = self._folder(domain) / "image_list.txt"  # with the list, missing images can be named
        return self._listed_entries(list_file) if list_file.is_file() else super()._domain_entries(domain)
