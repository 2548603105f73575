"""A tiny model and target, and a fit that keeps what each step saw."""

import string
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from lightning import Callback, Trainer
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from sfda_lightning import Classifier, Outputs
from sfda_lightning.callbacks import Census
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.target import Target
from sfda_lightning.target.shares import assumptions, stated_weights
from sfda_lightning.testing.toys import ACCELERATOR

IMAGES, CLASSES, BATCH, SIZE = 48, 4, 8, 16
EPOCH = IMAGES // BATCH


@cache
def images():
    """Smooth colours, at the size that the model's images are decoded to."""
    coarse = torch.rand(IMAGES, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    return (255 * F.interpolate(coarse, size=18, mode="bilinear")).byte()


def labels():
    return torch.arange(IMAGES) % CLASSES


def centre_crops():
    return images()[..., 1:-1, 1:-1] / 255


@cache
def model():
    """Untrained, but with the statistics of these images, and sure of about half of them."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        classifier = Classifier.from_timm("test_resnet", list("abcd"), SIZE, pretrained=False, bottleneck=16)
        for module in classifier.modules():
            if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                module.momentum = 1.0
        classifier.train()(centre_crops())
        for module in classifier.modules():
            if hasattr(module, "momentum"):
                module.momentum = 0.1
        classifier.head.weight_g.fill_(4)
        classifier.head.bias.copy_(torch.tensor([1, -2.5, 1, 0.5]))  # a partial set drops the second class
    return classifier.eval()


def build(kind, **arguments):
    return kind(model(), **{"prior": "uniform", "rejection": "two-means", "seed": 0, "lr": 1e-3} | arguments)


def trainer(**arguments):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(
        accelerator=ACCELERATOR, devices=1, limit_val_batches=0, num_sanity_val_steps=0, **quiet, **arguments
    )


def data(targets=None, batch_size=BATCH):
    return DatasetDataModule(TensorDataset(images(), labels() if targets is None else targets), batch_size=batch_size)


def fit(method, steps=1, callbacks=(), datamodule=None, **arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(does not have many workers|treespec|LeafSpec)")
        trainer(max_steps=steps, callbacks=list(callbacks), **arguments).fit(method, datamodule or data())
    return method


def outputs(features, logits):
    """Made-up outputs for a whole target."""
    return Outputs(torch.arange(len(features)), features.float(), logits.float())


def target(features, logits, prior="uniform", setting="closed", **beliefs):
    """A made-up description. Its classes are a, b, c and so on."""
    classes = list(string.ascii_lowercase[: logits.shape[1]])
    stated = stated_weights(prior, classes)
    allowed = torch.ones(len(classes), dtype=torch.bool) if stated is None else stated > 0
    return replace(
        Target.of(
            outputs(features, logits),
            assumptions(SimpleNamespace(classes=classes, allowed=allowed), prior, setting, "per-image", {}),
        ),
        **beliefs,
    )


def census_of(target, **options):
    census = Census(**options)
    census.start(target.assumptions, len(target.indices))
    census.refresh(target)
    return census


@dataclass
class Record:
    """One step, in float64 on the CPU. `target` is every image's eval-mode outputs under the step's first weights."""

    target: Outputs
    encoded: torch.Tensor  # the backbone's features of that pass
    indices: list = field(default_factory=list)
    student: dict = field(default_factory=dict)
    teacher: dict = field(default_factory=dict)
    terms: dict = field(default_factory=dict)
    gradients: list = field(default_factory=list)
    logged: dict = field(default_factory=dict)

    def assert_loss(self, expected):
        """The terms, their logged values and sum, and the gradient that reaches each of the student's outputs."""
        assert_close(self.terms, {name: term.detach() for name, term in expected.items()}, atol=1e-4, rtol=1e-4)
        total = sum(expected.values())
        for name, term in (expected | {"loss": total}).items():
            assert_close(self.logged[f"train/{name}"], term.detach(), atol=1e-4, rtol=1e-4, check_dtype=False)
        assert_close(self.gradients, _gradients(total, self.student), atol=1e-4, rtol=1e-3)


def _gradients(total, student):
    inputs = [column for view in student.values() for column in (view.features, view.logits)]
    total = total + 0 * sum(column.sum() for column in inputs)
    return [gradient.cpu().double() for gradient in torch.autograd.grad(total, inputs, retain_graph=True)]


def _copied(views, gradients):
    return {
        name: Outputs(
            view.indices.cpu(), *(column.detach().cpu().double().requires_grad_(gradients) for column in view[1:])
        )
        for name, view in views.items()
    }


class Recorder(Callback):
    def __init__(self):
        self.records = []

    def on_train_start(self, trainer, method):
        loss = method.loss

        def recorded(step):
            record, terms = self.records[-1], loss(step)
            record.indices, record.student = step.indices.tolist(), _copied(step.student, True)
            record.teacher = _copied(step.teacher, False)
            record.terms = {name: term.detach().cpu().double() for name, term in terms.items()}
            record.gradients = _gradients(sum(terms.values()), step.student)
            return terms

        method.loss = recorded

    @torch.no_grad()
    def on_train_batch_start(self, trainer, method, *_):
        network = method.model.eval()
        encoded = []
        with network.bottleneck.register_forward_pre_hook(lambda _, inputs: encoded.extend(inputs)):
            features = network.features(centre_crops().to(method.device))
        columns = (column.cpu().double() for column in (features, network.classify(features)))
        self.records.append(Record(Outputs(torch.arange(IMAGES), *columns), encoded[0].cpu()))
        network.train()

    def on_train_batch_end(self, trainer, method, *_):
        self.records[-1].logged = {name: it.to("cpu", copy=True) for name, it in trainer.callback_metrics.items()}


def record(method, steps):
    recorder = Recorder()
    fit(method, steps, [recorder])
    assert len(recorder.records) == steps
    return recorder.records
