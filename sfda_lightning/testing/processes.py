"""The parts of the suite that run in processes of their own."""

import multiprocessing
import os
import signal
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.callbacks import ModelCheckpoint

from sfda_lightning import Classifier, Method, Outputs
from sfda_lightning.callbacks import State
from sfda_lightning.data import Batch
from sfda_lightning.distributed import gather, make_equal
from sfda_lightning.testing.toys import (
    AfterStep,
    FixedViews,
    MakeMethod,
    differing,
    evaluated_batches,
    quiet_trainer,
    snapshot,
    toy_data,
)

PATIENCE = 300  # seconds after which a process is taken to hang


def fork_server() -> Any:
    """Starts processes that share nothing with this one but their arguments, like "spawn", yet import nothing again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    return context


def run_processes(*jobs: Callable[[], None]) -> list[int | None]:
    """Run each job in a process of its own, all at once, and return their exit codes. None is a hang."""
    processes = [fork_server().Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def run_ranks(job: Callable[[], None]) -> None:
    """Run `job` on two ranks, as `torchrun` would start them."""
    port = find_free_network_port()
    assert run_processes(*(partial(_as_rank, rank, port, job) for rank in range(2))) == [0, 0]


def _as_rank(rank: int, port: int, job: Callable[[], None]) -> None:
    os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    torch.set_num_threads(1)
    job()


def fit_until_killed(method: Method, folder: Path, step: int) -> None:
    def kill(method: Method) -> None:
        if method.global_step == step:
            os.kill(os.getpid(), signal.SIGKILL)

    saver = ModelCheckpoint(folder, "latest", every_n_train_steps=2)
    quiet_trainer(accelerator="cpu", max_epochs=3, callbacks=[saver, AfterStep(kill)]).fit(method, toy_data())


def assert_ranks_agree(method: Method) -> None:
    """The student's BatchNorm statistics are the one thing that may differ between steps."""
    buffers = {f"model/{name}" for name, _ in method.model.named_buffers()}
    states: list[Any] = [None, None]
    dist.all_gather_object(states, {name: value for name, value in snapshot(method).items() if name not in buffers})
    assert differing(*states) == []


def first_gradients(method: Method, **options: Any) -> torch.Tensor:
    gradients = []

    def keep(method: Method) -> None:
        gradients.append(torch.cat([p.grad.flatten() for p in method.parameters() if p.grad is not None]))

    quiet_trainer(max_steps=2, callbacks=[AfterStep(keep)], **options).fit(method, toy_data())
    return torch.stack(gradients)


def evaluation(method: Method, **options: Any) -> dict[str, Any]:
    trainer, data = quiet_trainer(**options), toy_data(21)
    batches: Any = trainer.predict(method, data)
    return {"metrics": trainer.test(method, data, verbose=False), "predicted": tuple(Outputs.join(batches))}


class OwnWeights(Callback):
    """Processes are handed the weights in shared memory, which Lightning copies only after a true "spawn"."""

    def setup(self, trainer: Trainer, method: Any, stage: str) -> None:
        for tensor in [*method.parameters(), *method.buffers()]:
            tensor.data = tensor.data.clone()


class StarveSecondRank(State):
    """Takes away the labels of every image that the second rank is about to train on."""

    role = "starve"

    def on_train_batch_start(self, trainer: Trainer, method: Any, batch: Batch, batch_idx: int) -> None:
        starved = gather(batch.indices, trainer).chunk(2)[1]
        for state in method.states.values():
            for mask in state.tensors().values():
                if mask.dtype == torch.bool and len(mask) == method.data.num_images:
                    mask[starved] = False


def fit_on_two_ranks(make: MakeMethod, resnet: Classifier, vit: Classifier, folder: Path) -> None:
    """Everything that is checked under "ddp", in one start of the processes."""
    ddp = {"strategy": "ddp", "devices": 2}
    results: dict[str, Any] = {"gradient": first_gradients(make(vit, views=FixedViews(), seed=0), **ddp)}
    results |= evaluation(make(resnet), **ddp)

    # The ranks are left unseeded, as a user may leave them.
    torch.seed()
    method, saver = make(resnet), ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    evaluated = evaluated_batches(method)
    checks = [AfterStep(assert_ranks_agree), saver]
    quiet_trainer(max_epochs=2, limit_val_batches=0, callbacks=checks, **ddp).fit(method, toy_data())
    resumed = make(resnet)
    quiet_trainer(max_epochs=2, **ddp).fit(resumed, toy_data(), ckpt_path=folder / "epoch=0.ckpt")
    results |= {
        "usual_share": statistics.mode(evaluated),
        "resume_differs": differing(snapshot(method), snapshot(resumed)),
    }

    make_equal([], method.trainer)  # as for a reader that holds no tensor
    starved = [StarveSecondRank(), AfterStep(assert_ranks_agree)]
    quiet_trainer(max_epochs=1, callbacks=starved, **ddp).fit(make(resnet), toy_data())
    if dist.get_rank() == 0:  # the process group is still there
        results["one_device"] = evaluation(make(resnet), accelerator="cpu")["metrics"]
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
