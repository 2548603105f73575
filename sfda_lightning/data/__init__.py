"""DataModules: each holds one domain's images, and takes size and class order from the model that it is given to."""

from sfda_lightning.data.base import DomainDataModule
from sfda_lightning.data.batch import UNLABELLED, Batch
from sfda_lightning.data.benchmarks.domainnet import DomainNetDataModule
from sfda_lightning.data.benchmarks.download import DownloadError
from sfda_lightning.data.benchmarks.office31 import Office31DataModule
from sfda_lightning.data.benchmarks.office_home import OfficeHomeDataModule
from sfda_lightning.data.benchmarks.visda import VisDACDataModule
from sfda_lightning.data.dataset import DatasetDataModule
from sfda_lightning.data.decoding import UnreadableImageError, read_image
from sfda_lightning.data.folder import ImageFolderDataModule
from sfda_lightning.data.foreign import as_datamodule
from sfda_lightning.data.given import Label, read_labels
from sfda_lightning.data.image_list import ImageListDataModule

__all__ = [
    "UNLABELLED",
    "Batch",
    "DatasetDataModule",
    "DomainDataModule",
    "DomainNetDataModule",
    "DownloadError",
    "ImageFolderDataModule",
    "ImageListDataModule",
    "Label",
    "Office31DataModule",
    "OfficeHomeDataModule",
    "UnreadableImageError",
    "VisDACDataModule",
    "as_datamodule",
    "read_image",
    "read_labels",
]
