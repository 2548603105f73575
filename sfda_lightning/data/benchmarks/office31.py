"""Office-31, by Saenko, Kulis, Fritz and Darrell (ECCV 2010)."""

from sfda_lightning.data.benchmarks.base import Benchmark, BenchmarkDataModule
from sfda_lightning.data.benchmarks.download import Remote, google_drive

SIZES = {"amazon": 2_817, "dslr": 498, "webcam": 795}
ARCHIVE = Remote(
    "domain_adaptation_images.tar.gz",
    google_drive("0B4IapRTv9pJ1WGZVd1VDMmhwdlE", "0-gNMHVtZfRAyO_t2_WrOunA"),
    "1b536d114869a5a8aa4580b89e9758fb",
)


class Office31DataModule(BenchmarkDataModule):
    """Office-31's amazon, dslr or webcam. `BenchmarkDataModule` describes the arguments."""

    benchmark = Benchmark("Office-31", "office31.txt", SIZES, dict.fromkeys(SIZES, ARCHIVE))
