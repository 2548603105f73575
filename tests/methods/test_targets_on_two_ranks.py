"""Open, uneven and even targets give two processes the description, and the labels, that they give one."""

from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import TensorDataset

from sfda_lightning import EBPR, SHOT, Consensus
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.testing import processes
from sfda_lightning.testing.toys import AfterStep, differing, quiet_trainer, snapshot, toy_images, toy_model
from tests.toy_guide import guided

IMAGES, LABELS = toy_images(61, noise=0.1)
GREY = torch.full_like(IMAGES[:14], 110) + IMAGES[:14].amin(1, keepdim=True) // 4
# At most 64 images, so that one process and two take BatchNorm's statistics from the same two batches.
TARGETS = {"even": IMAGES, "uneven": IMAGES[LABELS < 2], "open": torch.cat([IMAGES[:50], GREY])}
CASES = [
    (EBPR, "even", {"prior": "uniform"}),
    (EBPR, "uneven", {}),
    (SHOT, "open", {"setting": "open", "rejection": "two-means"}),
    (partial(guided, Consensus), "uneven", {}),
    (EBPR, "open", {"setting": "open", "rejection": "two-means", "prior": "uniform"}),
]
DDP = {"strategy": "ddp", "devices": 2}


def fit(model, make, target, options, resume=None, **settings):
    method, data = make(model, seed=0, **options), DatasetDataModule(TensorDataset(TARGETS[target]), batch_size=32)
    quiet_trainer(**settings).fit(method, data, ckpt_path=resume)
    return method


def first_beliefs(model, case, **settings):
    method = fit(model, *case, max_steps=1, **settings)
    return {"prior": method.census.prior, "known": method.census.known, "labels": method.labels.labels}


def on_a_rank(model, folder):
    beliefs = [first_beliefs(model, case, **DDP) for case in CASES]
    for number, case in enumerate(CASES):
        callbacks = [
            AfterStep(processes.assert_ranks_agree),
            ModelCheckpoint(folder / str(number), "{epoch}", save_top_k=-1),
        ]
        whole = fit(model, *case, max_epochs=2, callbacks=callbacks, **DDP)
        resumed = fit(model, *case, folder / f"{number}/epoch=0.ckpt", max_epochs=2, **DDP)
        assert differing(snapshot(whole), snapshot(resumed)) == []
    torch.save(beliefs, folder / f"rank{dist.get_rank()}.pt")


def test_two_ranks_agree_with_one_and_resume_exactly(tmp_path):
    processes.run_ranks(partial(on_a_rank, toy_model(), tmp_path))
    alone = [first_beliefs(toy_model(), case, accelerator="cpu") for case in CASES]
    for (_, target, _), beliefs in zip(CASES, alone, strict=True):
        assert (bool(beliefs["known"].all()), bool(beliefs["prior"][2] < 0.1)) == (target != "open", target == "uneven")
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"rank{rank}.pt"), alone, atol=1e-3, rtol=0)
