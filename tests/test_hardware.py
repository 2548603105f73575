"""GPUs are stood in for, so these check our decisions and not a device."""

import os

import pytest
import timm
import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator

from sfda_lightning import SHOT, Classifier
from sfda_lightning.hardware import fast_precision, seeded, strides_one_pixel
from sfda_lightning.testing.toys import CLASSES, toy_data

V100, T4, A100, H100 = (7, 0), (7, 5), (8, 0), (9, 0)


@pytest.fixture
def machine(monkeypatch):
    """Sets what the machine has. Returns the list of the GPUs that this very process has asked CUDA about."""

    def build(gpus=(), cpu_bf16=False, mac=False):
        asked = []
        monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: cpu_bf16)
        monkeypatch.setattr("lightning.fabric.accelerators.MPSAccelerator.is_available", lambda: mac)
        monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
        monkeypatch.setattr("torch.cuda.device_count", lambda: len(gpus))
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda gpu: asked.append(gpu) or gpus[gpu])
        return asked

    return build


@pytest.mark.parametrize(
    ("has", "arguments", "expected"),
    [
        ({"cpu_bf16": True}, (), "bf16-mixed"),
        ({}, (), "32-true"),
        ({"cpu_bf16": True}, (16,), "32-true"),
        ({"cpu_bf16": True}, ((12, 16),), "32-true"),
        ({"cpu_bf16": True}, ([16, 64],), "bf16-mixed"),
        ({"gpus": [A100]}, (), "bf16-mixed"),
        ({"gpus": [H100]}, (16, "gpu"), "bf16-mixed"),
        ({"gpus": [T4], "cpu_bf16": True}, (), "16-mixed"),
        ({"gpus": [V100]}, (224, CUDAAccelerator()), "16-mixed"),
        ({"gpus": [A100]}, (224, "cpu"), "32-true"),
        ({"gpus": [T4], "cpu_bf16": True}, (224, CPUAccelerator()), "bf16-mixed"),
        ({"gpus": [A100, T4]}, (), "16-mixed"),
        ({"gpus": [A100, T4]}, (224, "cuda", 1), "bf16-mixed"),
        ({"gpus": [A100, T4]}, (224, "cuda", [1]), "16-mixed"),
        ({"gpus": [T4, A100]}, (224, "auto", "1,"), "bf16-mixed"),
        ({"mac": True, "cpu_bf16": True}, (), "32-true"),
        ({"cpu_bf16": True}, (224, "mps"), "32-true"),
        ({}, (224, "cuda"), "32-true"),  # it is for the Trainer to say that there is none
    ],
)
def test_the_precision_suits_the_chosen_devices_and_cuda_is_asked_elsewhere(machine, has, arguments, expected):
    asked = machine(**has)
    assert fast_precision(*arguments) == expected
    assert asked == []


@pytest.mark.parametrize("case", ["initialised", "no fork", "driver started"])
def test_cuda_is_asked_directly_where_a_child_cannot(machine, monkeypatch, case):
    asked, parent = machine([T4]), os.getpid()
    capability = torch.cuda.get_device_capability

    def only_in_the_parent(gpu):
        if os.getpid() != parent:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        return capability(gpu)

    changes = {
        "initialised": ("torch.cuda.is_initialized", lambda: True),
        "no fork": ("multiprocessing.get_all_start_methods", lambda: ["spawn"]),
        "driver started": ("torch.cuda.get_device_capability", only_in_the_parent),
    }
    monkeypatch.setattr(*changes[case])
    assert (fast_precision(), asked) == ("16-mixed", [0])


def test_nothing_before_the_trainer_stops_a_fork(machine, monkeypatch, tmp_path):
    """Beside a GPU even a backward pass on the CPU does, since it starts autograd's threads for the devices."""
    asked = machine([A100])
    for name in ("cuda._lazy_init", "cuda.is_bf16_supported", "autograd.backward", "autograd.grad"):
        monkeypatch.setattr(f"torch.{name}", lambda *_, name=name, **__: asked.append(name))
    model = Classifier.wrap(timm.create_model("test_resnet", num_classes=3), CLASSES, image_size=32)
    model.save(tmp_path / "model.safetensors")
    method = SHOT(tmp_path / "model.safetensors")
    toy_data().bind(method.model, "closed")
    assert (fast_precision(method.model), asked) == ("bf16-mixed", [])
    assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"  # Lightning's, which makes `is_available` harmless


@pytest.mark.parametrize(("size", "expected"), [((12, 16), True), ((16, 40), False)])
def test_one_pixel_maps_are_found_for_any_shape(size, expected):
    assert strides_one_pixel(Classifier.from_timm("test_resnet", CLASSES, size, pretrained=False)) == expected


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_gpus_generator_is_seeded_and_put_back(monkeypatch, kind):
    generator, device = torch.Generator().manual_seed(1), torch.device(kind, 0)
    monkeypatch.setattr(f"torch.{kind}.manual_seed", generator.manual_seed)
    monkeypatch.setattr(f"torch.{kind}.get_rng_state", lambda _: generator.get_state())
    monkeypatch.setattr(f"torch.{kind}.set_rng_state", lambda state, _: generator.set_state(state))
    before = torch.stack([generator.get_state(), torch.get_rng_state()])
    with seeded(7, device):
        drawn = torch.stack([torch.rand(3, generator=generator), torch.rand(3)])
    assert drawn.equal(torch.rand(3, generator=torch.Generator().manual_seed(7)).expand(2, 3))
    assert torch.stack([generator.get_state(), torch.get_rng_state()]).equal(before)
