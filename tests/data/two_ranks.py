"""Two processes report what they decoded and what they can read. Run by test_cache.py."""

import json
from unittest import mock

from torch.utils.data import DataLoader

from sfda_lightning.data import ImageFolderDataModule, UnreadableImageError, decoding
from tests.data.helpers import Recorder, everything, greys, trainer


class Reporter(Recorder):
    def on_train_end(self):
        folder, data = self.folder, self.trainer.datamodule
        report = {"decodes": decoding._decode.call_count}
        if self.global_rank == 0:
            (folder / "images").rename(folder / "gone")
            worker = {"num_workers": 1, "multiprocessing_context": "spawn"}
            (batch,) = DataLoader(data.scoring_images, None, sampler=[list(range(6))], **worker)
            report["from_worker"] = greys(batch)
        self.trainer.strategy.barrier()
        report["greys"] = greys(everything(data))

        broken = ImageFolderDataModule(folder / "broken")
        broken.trainer = self.trainer
        broken.setup("fit")
        try:
            broken.train_dataloader()
        except UnreadableImageError as error:
            report["error"] = str(error)
        (folder / f"{self.global_rank}.json").write_text(json.dumps(report))


def run(folder):
    (reporter := Reporter("a")).folder = folder
    with mock.patch.object(decoding, "_decode", wraps=decoding._decode):
        trainer(devices=2, strategy="ddp").fit(reporter, ImageFolderDataModule(folder / "images"))
