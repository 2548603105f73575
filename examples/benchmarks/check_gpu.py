"""Does the library work on this GPU? Needs the `test` extra, and no network or data.

  python examples/benchmarks/check_gpu.py
  python examples/benchmarks/check_gpu.py --device mps

It trains a small network on coloured squares, adapts it with each method in each precision, resumes each method, calls
`adapt`, and prints speed.py's table for a ResNet-50. Each check prints a line. The exit status is 1 if any failed.
"""

import argparse
import logging
import sys
import tempfile
import time
import traceback
import warnings
from functools import cached_property, partial
from pathlib import Path

import speed
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import to_pil_image

from sfda_lightning import Classifier, Consensus, Method, Outputs, SourceModel, Views, adapt, methods
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.hardware import fast_precision
from sfda_lightning.models import Preprocessing
from sfda_lightning.target import GuideModel
from sfda_lightning.testing.toys import CLASSES, differing, exact_arithmetic, quiet_trainer, snapshot, toy_images

EXPORTED = {name.lower(): getattr(methods, name) for name in methods.__all__}
METHODS = {name: kind for name, kind in EXPORTED.items() if issubclass(kind, Method) and kind is not Method}
PRECISIONS = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
SIZE, BATCH, EPOCHS = 32, 16, 2
LEAST_ACCURACY = 0.7  # of three classes


class ColourGuide(GuideModel):
    """A guide that needs no download."""

    preprocessing = Preprocessing(SIZE, SIZE, 0.5, 0.5)

    def embed(self, images):
        return images.mean((2, 3)) - 0.5


def squares(count, seed):
    return toy_images(count, seed, noise=0.15)


def write_squares(folder, count, side):
    for number, (image, label) in enumerate(zip(*squares(count, seed=2), strict=True)):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        to_pil_image(image).resize((side, side)).save(folder / CLASSES[label] / f"{number}.jpg")
    return sorted(folder.rglob("*.jpg"))


def require(condition, failure):
    if not condition:
        raise AssertionError(failure)


def checked_accuracy(outputs, labels):
    accuracy = float((outputs.predictions == labels).float().mean())
    require(accuracy >= LEAST_ACCURACY, f"only {accuracy:.0%} of the images are right")
    return f"{accuracy:.0%} right"


class Checks:
    """Each check raises, or returns what it found."""

    def __init__(self, device, folder, tiny):
        self.device, self.folder, self.tiny = device, folder, tiny
        self.images = 48 if tiny else 192
        self.moves_weights = {}  # for each method, in fp32

    def data(self, seed=1):
        return DatasetDataModule(TensorDataset(*squares(self.images, seed)), CLASSES, batch_size=BATCH)

    def trainer(self, precision="32-true", **options):
        # The plugin gives fp16 on the CPU too, where a Trainer would take bf16.
        plugins = [] if precision == "32-true" else [MixedPrecision(precision, self.device)]
        return quiet_trainer(**{"accelerator": self.device, "plugins": plugins, "limit_val_batches": 0} | options)

    def accuracy(self, trainer, method):
        return checked_accuracy(Outputs.join(trainer.predict(method, self.data())), squares(self.images, 1)[1])

    @cached_property
    def untrained(self):
        torch.manual_seed(0)
        return Classifier.from_timm("test_resnet" if self.tiny else "resnet18", CLASSES, SIZE, pretrained=False)

    @cached_property
    def source(self):
        method = SourceModel(self.untrained, backbone_factor=1, seed=0)
        self.trainer(max_steps=48).fit(method, self.data(seed=0))
        return method

    def method(self, name):
        guide = ColourGuide() if METHODS[name] is Consensus else None
        return METHODS[name](self.source.model, guide=guide, optimizer="relative", seed=0)

    def views(self):
        def drawn(device):
            torch.manual_seed(0)
            images, views = squares(64, 0)[0].to(device), Views(flip=True, cutout=4)
            return torch.cat([view(images, 16).cpu() for view in (views.test, views.weak, views.strong)])

        error = 255 * float((drawn(self.device) - drawn("cpu")).abs().mean())
        require(error < 1, f"they are {error:.1f} grey levels off on average")
        return f"{error:.2f} grey levels apart"

    def padded_pool(self):
        """Channels-last has given wrong gradients for this layer on CUDA."""
        layers = [nn.Conv2d(3, 8, 3), nn.AvgPool2d(3, 1, 1), nn.Tanh(), nn.MaxPool2d(SIZE - 2), nn.Flatten()]
        network = nn.Sequential(*layers, nn.Linear(8, len(CLASSES)))
        return self.gradients(Classifier.wrap(network, CLASSES, image_size=SIZE, mean=0.5, std=0.5))

    def gradients(self, model=None):
        model = self.source.model if model is None else model

        def update(device):
            method = SourceModel(model, weight_decay=0, backbone_factor=1, seed=0)
            self.trainer(accelerator=device, max_steps=1).fit(method, self.data())
            return parameters_to_vector(weights(method.model)) - parameters_to_vector(weights(model))

        with exact_arithmetic():
            ours, expected = update(self.device), update("cpu")
        error = float((ours - expected).norm() / expected.norm())
        require(error < 0.02, f"a step is {error:.1%} off")
        return f"{error:.2%} apart"

    def source_model(self):
        return self.accuracy(self.trainer(), self.source)

    def fit(self, name, precision):
        method, trainer, computed = self.method(name), self.trainer(precision, max_epochs=EPOCHS), set()
        convolution = next(layer for layer in method.model.modules() if isinstance(layer, nn.Conv2d))
        convolution.register_forward_hook(lambda layer, inputs, output: computed.add(output.dtype))
        trainer.fit(method, self.data())
        require(PRECISIONS[precision] in computed, f"the network computed in {computed}")
        require(differing(method.model.state_dict(), self.source.model.state_dict()), "the model did not change")
        moved = not all(map(torch.equal, weights(method.model), weights(self.source.model)))
        require(moved == self.moves_weights.setdefault(name, moved), "every step was skipped")
        return self.accuracy(trainer, method)

    def resume(self, name):
        whole, resumed, precision = self.method(name), self.method(name), self.fast_precision
        saver = ModelCheckpoint(self.folder / name, "{epoch}", save_top_k=-1)
        with exact_arithmetic():
            self.trainer(precision, max_epochs=EPOCHS, callbacks=[saver]).fit(whole, self.data())
            trainer = self.trainer(precision, max_epochs=EPOCHS)
            trainer.fit(resumed, self.data(), ckpt_path=self.folder / name / "epoch=0.ckpt")
        different = differing(snapshot(whole), snapshot(resumed))
        require(not different, f"{len(different)} tensors differ, such as {different[:3]}")
        return f"bit for bit in {precision}"

    def adapt(self):
        write_squares(self.folder / "squares", self.images, SIZE)
        options = {"accelerator": self.device, "enable_progress_bar": False}
        images, out = self.folder / "squares", self.folder / "adapted"
        result = adapt(self.source.model, images, out, guide=ColourGuide(), epochs=EPOCHS, trainer_options=options)
        require(not differing(Classifier.load(out / "model.safetensors").state_dict(), result.model.state_dict()), out)
        labels = torch.tensor([CLASSES.index(Path(path).parent.name) for path in result.paths])
        return f"{checked_accuracy(result.after, labels)} in {result.method.trainer.precision}"

    def speed(self, names):
        backbone, size, count, batch = ("test_resnet", SIZE, 8, 8) if self.tiny else ("resnet50", 224, 256, 32)
        model = Classifier.from_timm(backbone, CLASSES, size, pretrained=False)
        files = write_squares(self.folder / "photos", count, 2 * size)
        settings = (EPOCHS, batch, 0, torch.device(self.device), self.fast_precision)
        job = speed.Job("", model, self.folder / "photos", files, *settings)
        speed.print_table(job, names, ["ceiling", "fit", "scored", "plain"])
        print()
        return "above"

    @cached_property
    def fast_precision(self):
        return fast_precision(SIZE, self.device, 1)

    def all(self, names):
        """Each check by its name. None is one that this device cannot run."""
        yield "views equal the CPU's", self.views
        yield "source model", self.source_model
        yield "gradients equal the CPU's", self.gradients
        yield "gradients through a padded pool", self.padded_pool
        for name in names:
            for precision in PRECISIONS:
                lacking = precision == "bf16-mixed" and self.fast_precision == "16-mixed"
                unused = precision != "32-true" and self.device == "mps"
                yield f"{name} in {precision}", None if lacking or unused else partial(self.fit, name, precision)
            yield f"{name} resumes", partial(self.resume, name)
        yield "adapt", self.adapt
        yield "speed table", partial(self.speed, [name for name in speed.METHODS if name in ("source", *names)])


def weights(model):
    return [weight.detach().contiguous() for weight in model.parameters()]


def passes(name, check):
    if check is None:
        print(f"SKIP {name}: not a precision for this device")
        return True
    try:
        print(f"PASS {name}: {check()}", flush=True)
    except Exception as error:
        traceback.print_exc()
        print(f"FAIL {name}: {type(error).__name__}: {error}", flush=True)
        return False
    return True


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "cpu"])
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--tiny", action="store_true", help="the smallest networks and sets, for a CPU")
    args = parser.parse_args(arguments)
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"torch {torch.__version__} finds no {args.device} device.")

    print(f"{speed.hardware(torch.device(args.device))}, torch {torch.__version__}")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        results = [passes(*check) for check in Checks(args.device, Path(folder), args.tiny).all(args.methods)]
    print(f"{results.count(False)} of {len(results)} checks failed, in {time.perf_counter() - start:.0f} s.")
    return int(not all(results))


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    sys.exit(main())
