"""Does `adapt` help a model that none of this library's code trained? Office-31's amazon to webcam.

  python examples/benchmarks/trained_elsewhere.py --root data/office31

Each model is trained by a plain PyTorch loop, wrapped, and adapted with the defaults. It gets webcam as one flat folder
of shuffled names, so no label can reach it. The row huggingface needs the extra of that name.
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from sfda_lightning import Classifier, adapt
from sfda_lightning.hardware import fast_precision
from sfda_lightning.target.guides import SIGLIP2

NORMALISATION = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


def torchvision_resnet(classes):
    network = torchvision.models.resnet18(num_classes=classes)
    network.load_state_dict(timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=classes).state_dict())
    return network, network


def timm_resnet(classes):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
    return network, network


def huggingface_dinov2(classes):
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=classes)
    return network, network.classifier


# What makes the network and the part of it to train, and AdamW's peak rate.
MODELS = {
    "torchvision": (torchvision_resnet, 3e-4),
    "timm": (timm_resnet, 2e-3),
    "huggingface": (huggingface_dinov2, 2e-3),
}


def train(network: nn.Module, part: nn.Module, rate: float, images: ImageFolder, epochs: int) -> None:
    loader = DataLoader(images, 64, shuffle=True, drop_last=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network.to(device, memory_format=torch.channels_last).train().requires_grad_(False)
    optimizer = torch.optim.AdamW(part.requires_grad_(True).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * len(loader))
    for _ in range(epochs):
        for pixels, labels in loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=fast_precision(pixels.shape[-1]) == "bf16-mixed"):
                outputs = network(pixels.to(device, memory_format=torch.channels_last))
                loss = F.cross_entropy(getattr(outputs, "logits", outputs), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    network.requires_grad_(True)


def flatten(images: ImageFolder, folder: Path) -> dict[str, int]:
    """Copy the images into `folder` under shuffled numbers, and return each new name's label."""
    folder.mkdir()
    labels = {}
    for number, (path, label) in enumerate(random.Random(0).sample(images.samples, len(images))):
        name = f"{number:04}{Path(path).suffix}"
        shutil.copy(path, folder / name)
        labels[name] = label
    return labels


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="Office-31's folder")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--source-epochs", type=int, default=3)
    parser.add_argument("--guide", default=SIGLIP2, help="a guide's name, or none")
    parser.add_argument("--lr", type=float, help="for adapt, in place of its default")
    options = parser.parse_args(arguments)

    size, guide = options.image_size, None if options.guide == "none" else options.guide
    resize = size * 8 // 7
    preprocessing = {"image_size": size, "resize": resize, "interpolation": "bilinear", **NORMALISATION}
    crop = [transforms.Resize(resize), transforms.RandomCrop(size), transforms.RandomHorizontalFlip()]
    augment = transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(**NORMALISATION)])
    amazon = ImageFolder(options.root / "amazon/images", augment)
    print("| Model | Before | After |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        photos = Path(temporary) / "photos"
        labels = flatten(ImageFolder(options.root / "webcam/images"), photos)
        for name in options.models:
            torch.manual_seed(0)
            build, rate = MODELS[name]
            network, part = build(len(amazon.classes))
            train(network, part, rate, amazon, options.source_epochs)
            model = Classifier.wrap(network, amazon.classes, **preprocessing)
            result = adapt(model, photos, Path(temporary) / name, guide=guide, lr=options.lr)
            truth = torch.tensor([labels[path] for path in result.paths])
            before, after = (100 * (it.predictions == truth).float().mean() for it in (result.before, result.after))
            print(f"| {name} | {before:.1f} | {after:.1f} |", flush=True)


if __name__ == "__main__":
    main()
