import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from sfda_lightning.reporting import read_predictions
from sfda_lightning.testing.toys import toy_model
from tests.adapt_on_ranks import run


@pytest.mark.parametrize(("strategy", "devices", "nodes"), [("ddp", 2, 1), ("ddp", 1, 2), ("ddp_spawn", 2, 1)])
def test_several_processes_give_one_device_s_labels(tmp_path, write_photos, no_report, strategy, devices, nodes):
    photos = write_photos(tmp_path / "photos", 200)
    for file in sorted(photos.iterdir())[9:]:  # an uneven target, whose size no batch divides
        if int(file.stem) % 3:
            file.unlink()
    toy_model().save(tmp_path / "source.safetensors")
    command = [sys.executable, "-m", "tests.adapt_on_ranks", tmp_path, strategy, str(devices), str(nodes)]
    cluster = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    root = Path(__file__).parents[1]
    machines = [subprocess.Popen(command, cwd=root, env=cluster | {"NODE_RANK": str(at)}) for at in range(nodes)]
    try:
        labels, shares, _, _ = run(tmp_path, "one")
        assert [machine.wait(300) for machine in machines] == [0] * nodes
    finally:
        for machine in machines:
            machine.kill()

    first, *others = (torch.load(file) for file in sorted(tmp_path.glob("returned-*.pt")))
    assert torch.allclose(first[0], labels, atol=1e-4) and torch.allclose(first[1], shares, atol=1e-4)
    assert shares[1] < 0.15 and all(other[2].equal(first[2]) and other[3] == first[3] for other in others)
    one, several = tmp_path / "one", tmp_path / "several"
    assert {file.name for file in several.iterdir()} == {file.name for file in one.iterdir()}
    assert (several / "to_label.csv").read_text() == (one / "to_label.csv").read_text()
    taught, *rest = read_predictions(several / "predictions.csv")
    assert taught.name == "blue" and rest == read_predictions(several / "again.csv")[1:]
