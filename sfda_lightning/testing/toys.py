"""Images, networks and Trainers small enough that a fit takes a fraction of a second."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import lightning as L
import timm
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

from sfda_lightning import Classifier, Method, Views
from sfda_lightning.callbacks import State
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.models.preprocessing import Size

CLASSES = ["red", "green", "blue"]
SIZE = 16
ACCELERATOR = "cuda" if torch.cuda.is_available() else "cpu"  # CUDA_VISIBLE_DEVICES="" hides a GPU
MakeMethod = Callable[..., Method]


def toy_images(count: int, seed: int = 0, noise: float = 0.25) -> tuple[Tensor, Tensor]:
    """Noisy 8-bit squares, each tinted more or less clearly in its class's colour, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % len(CLASSES)
    tints = 0.4 * F.one_hot(labels, len(CLASSES)) + noise * torch.rand(count, 3, generator=generator) * 2
    pixels = tints[:, :, None, None] + noise * torch.rand(count, 3, SIZE + 2, SIZE + 2, generator=generator)
    return (pixels.clamp(0, 1) * 255).byte(), labels


def toy_data(count: int = 25, seed: int = 0, batch_size: int = 8, **options: Any) -> DatasetDataModule:
    """By default three batches and one image over."""
    return DatasetDataModule(TensorDataset(*toy_images(count, seed)), CLASSES, batch_size=batch_size, **options)


@cache
def toy_model(kind: Literal["resnet", "vit"] = "resnet") -> Classifier:
    """A source model. The ResNet has BatchNorm and dropout; the ViT has neither, so a batch can be split exactly."""
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        if kind == "resnet":
            model = Classifier.from_timm("test_resnet", CLASSES, SIZE, pretrained=False, bottleneck=16, drop_rate=0.1)
        else:
            network = timm.create_model("test_vit", num_classes=len(CLASSES), img_size=SIZE, patch_size=8, depth=1)
            model = Classifier.wrap(network, CLASSES, image_size=SIZE, resize=SIZE + 2)
        optimizer = torch.optim.Adam(model.train().parameters(), 1e-2 if kind == "resnet" else 2e-3)
        for step in range(40):
            images, labels = toy_images(12, seed=100 + step, noise=0.15)
            F.cross_entropy(model(Views().weak(images, SIZE)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


class FixedViews(Views):
    """Views without chance."""

    def weak(self, images: Tensor, size: Size) -> Tensor:
        return self.test(images, size)

    def strong(self, images: Tensor, size: Size) -> Tensor:
        return self.test(images, size).flip(3) ** 2


class UpsideDownViews(FixedViews):
    """Unlike the usual views in every kind, the test view too."""

    def test(self, images: Tensor, size: Size) -> Tensor:
        return super().test(images, size).flip(2)


def quiet_trainer(**options: Any) -> L.Trainer:
    """A Trainer that prints and writes nothing unless `options` say so. It takes one GPU if there is one.

    With a `strategy` it takes the CPU, where any number of processes can run.
    """
    checkpoints = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in options.get("callbacks", []))
    quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet.update(accelerator="cpu" if "strategy" in options else ACCELERATOR, devices=1)
    quiet.update(enable_checkpointing=checkpoints)
    return L.Trainer(**quiet | options)


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Make a GPU repeat its sums and keep all of fp32's digits, as the CPU does."""
    if ACCELERATOR == "cpu":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    earlier = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.use_deterministic_algorithms(earlier[0], warn_only=earlier[1])


def snapshot(method: Method) -> dict[str, Tensor]:
    """A copy of the weights and of every callback's tensors, on the CPU."""
    tensors = {f"model/{name}": tensor for name, tensor in method.model.state_dict().items()}
    for role, state in method.states.items():
        tensors |= {f"{role}/{name}": value for name, value in state.state_dict().items() if isinstance(value, Tensor)}
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def differing(first: dict[str, Tensor], second: dict[str, Tensor]) -> list[str]:
    """The names whose tensors are not equal bit for bit, on whichever devices, or are in only one of the two."""
    equal = {name for name in first.keys() & second.keys() if first[name].cpu().equal(second[name].cpu())}
    return sorted((first.keys() | second.keys()) - equal)


class AfterStep(State):
    """Calls `action(method)` after each batch, once the method's own callbacks have acted."""

    role = "after_step"

    def __init__(self, action: Callable[[Any], object]) -> None:
        self.action = action

    def on_train_batch_end(self, trainer: L.Trainer, method: Any, *_: Any) -> None:
        self.action(method)


class Trainable(L.Callback):
    """Notes the `names` of the model's weights that may train in a fit, and whether the `backbone` has any."""

    def on_train_start(self, trainer: L.Trainer, method: Any) -> None:
        self.names = {name for name, weight in method.model.named_parameters() if weight.requires_grad}
        self.backbone = any(name.startswith("encoder") for name in self.names)


def evaluated_batches(method: Method) -> list[int]:
    """A list that grows by the size of each batch that the backbone sees outside a training step."""
    sizes: list[int] = []
    method.model.encoder.register_forward_hook(
        lambda network, _, output: None if network.training or torch.is_grad_enabled() else sizes.append(len(output))
    )
    return sizes
