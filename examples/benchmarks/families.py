"""Whether `Classifier.wrap` takes the smallest network of every architecture family in timm and torchvision.

  python examples/benchmarks/families.py
  python examples/benchmarks/families.py --models timm/dla46_c torchvision/squeezenet1_1

A family is one of the library's modules. Each network has ten classes and random weights, so nothing is downloaded.
It passes if the wrapped model, the one read back from its file and the unwrapped one all give the original's logits.
"""

import argparse
import math
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import timm
import torch
import torchvision

from sfda_lightning import Classifier

CLASSES = [f"class {index}" for index in range(10)]
LEFT_OUT = ["test_*", "*_enc"]  # timm's toys, and encoders that cannot have a head
SMALL_SIDE = 96
LARGEST_SIDE = 448  # a network for larger images is built for 224 pixels


def build(model):
    """The network, and its image size."""
    library, name = model.split("/")
    if library == "torchvision":
        size = torchvision.models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
        options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(name, num_classes=len(CLASSES), **options), size
    config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    size = config.input_size[1:] if max(config.input_size) <= LARGEST_SIDE else 224
    options = {"img_size": size} if config.fixed_input_size else {}
    return timm.create_model(name, num_classes=len(CLASSES), **options), size


def parameters(model):
    try:
        with torch.device("meta"):
            return sum(weight.numel() for weight in build(model)[0].parameters())
    except (RuntimeError, NotImplementedError):  # its constructor reads a tensor's values
        return math.inf


def model_families():
    families = defaultdict(list)
    for module in timm.list_modules():
        families[module] = [f"timm/{name}" for name in timm.list_models(module=module, exclude_filters=LEFT_OUT)]
    for name in torchvision.models.list_models(torchvision.models):
        families[torchvision.models.get_model_builder(name).__module__].append(f"torchvision/{name}")
    return [models for models in families.values() if models]


@torch.no_grad()
def small_size(network, size):
    """Saves time where the network takes it."""
    try:
        network(torch.zeros(1, 3, SMALL_SIDE, SMALL_SIDE))
    except Exception:
        return size
    return SMALL_SIDE


def check(model):
    """Raises unless the model passes. Returns how it was wrapped."""
    torch.manual_seed(0)
    network, size = build(model)
    for weight in network.eval().parameters():
        if not weight.any():  # a head of zeros would make any two models agree
            torch.nn.init.normal_(weight, std=0.02)
    size = small_size(network, size)
    wrapped = Classifier.wrap(network, CLASSES, image_size=size, resize=size, mean=0.5, std=0.25)
    layout, images = wrapped.architecture, torch.rand(1, 3, *wrapped.preprocessing.crop_shape)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        wrapped.save(file := Path(folder, "model.safetensors"))
        loaded = Classifier.load(file, module=network if layout.library == "custom" else None)
        expected = network(4 * images - 2)
        for logits in (wrapped(images), loaded(images), loaded.unwrap()(4 * images - 2)):
            torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    kind = "linear" if layout.is_linear else "not linear"
    return f"{len(layout.last_layers)} last layer(s), {kind}" + ", needs module=" * (layout.library == "custom")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", help="each as library/name")
    passed, failed = [], []
    smallest = (min(models, key=parameters) for models in model_families())
    for model in parser.parse_args(arguments).models or smallest:
        try:
            with warnings.catch_warnings(action="ignore"):
                print(f"{model}: {check(model)}", flush=True)
            passed.append(model)
        except Exception as error:
            print(f"{model}: FAILED with {error!r:.300}", flush=True)
            failed.append(model)
    total = len(passed) + len(failed)
    print(f"{len(passed)} of {total} pass ({len(passed) / total:.1%}). Failures: {', '.join(failed) or 'none'}")


if __name__ == "__main__":
    main()
