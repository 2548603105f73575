import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from sfda_lightning.reporting import read_predictions
from sfda_lightning.testing.processes import run_processes
from sfda_lightning.testing.toys import toy_model
from tests.adapt_on_ranks import main, run


@pytest.mark.parametrize(("strategy", "devices", "nodes"), [("ddp", 2, 1), ("ddp", 1, 2), ("ddp_spawn", 2, 1)])
def test_several_processes_give_one_device_s_labels(tmp_path, write_photos, no_report, strategy, devices, nodes):
    photos = write_photos(tmp_path / "photos", 200)
    for file in sorted(photos.iterdir())[9:]:  # an uneven target, whose size no batch divides
        if int(file.stem) % 3:
            file.unlink()
    toy_model().save(tmp_path / "source.safetensors")
    arguments = tmp_path, strategy, str(devices), str(nodes)
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    if strategy == "ddp" and devices > 1:  # Lightning starts the other processes by running the script again
        command = [sys.executable, "-m", "tests.adapt_on_ranks", *arguments]
        subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | cluster, check=True, timeout=300)
    else:
        machines = (partial(main, *arguments, **cluster, NODE_RANK=str(at)) for at in range(nodes))
        assert run_processes(*machines) == [0] * nodes
    labels, shares, _, _ = run(tmp_path, "one")

    first, *others = (torch.load(file) for file in sorted(tmp_path.glob("returned-*.pt")))
    assert torch.allclose(first[0], labels, atol=1e-4) and torch.allclose(first[1], shares, atol=1e-4)
    assert shares[1] < 0.15 and all(other[2].equal(first[2]) and other[3] == first[3] for other in others)
    one, several = tmp_path / "one", tmp_path / "several"
    assert {file.name for file in several.iterdir()} == {file.name for file in one.iterdir()}
    assert (several / "to_label.csv").read_text() == (one / "to_label.csv").read_text()
    taught, *rest = read_predictions(several / "predictions.csv")
    assert taught.name == "blue" and rest == read_predictions(several / "again.csv")[1:]
