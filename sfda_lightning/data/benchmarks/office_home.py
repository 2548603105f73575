"""Office-Home, by Venkateswara, Eusebio, Chakraborty and Panchanathan (CVPR 2017)."""

from sfda_lightning.data.benchmarks.base import Benchmark, BenchmarkDataModule
from sfda_lightning.data.benchmarks.download import Remote, google_drive

SIZES = {"Art": 2_427, "Clipart": 4_365, "Product": 4_439, "Real World": 4_357}
ARCHIVE = Remote(
    "OfficeHomeDataset_10072016.zip",
    google_drive("0B81rNlvomiwed0V1YUxQdC1uOTg", "0-2SNWq0CDAuWOBRRBL7ZZsw"),
    "b1c14819770c4448fd5b6d931031c91c",
)


class OfficeHomeDataModule(BenchmarkDataModule):
    """Office-Home's Art, Clipart, Product or Real World. `BenchmarkDataModule` describes the arguments.

    The partial-set and open-set protocols share the classes `OfficeHomeDataModule.benchmark.classes[:25]`.
    """

    benchmark = Benchmark("Office-Home", "office_home.txt", SIZES, dict.fromkeys(SIZES, ARCHIVE))
