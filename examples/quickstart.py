"""Train on printed digits, then adapt to handwritten ones without their labels. Nothing is downloaded."""

import argparse
from pathlib import Path

import lightning as L
from digits import handwritten_digits, plot_change, printed_digits, small_network

from sfda_lightning import Classifier, CRCo, Outputs, SourceModel, Views
from sfda_lightning.callbacks import LabelFreeScores
from sfda_lightning.data import DatasetDataModule
from sfda_lightning.hardware import fast_precision
from sfda_lightning.reporting import WriteReport

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/quickstart"), help="folder for the picture and the report")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
arguments.out.mkdir(parents=True, exist_ok=True)
L.seed_everything(arguments.seed)

digits = [str(digit) for digit in range(10)]
views = Views(flip=False, min_area=0.6)  # a mirrored digit, or a small part of one, is no longer that digit
recipe = {"views": views, "optimizer": "adam", "backbone_factor": 1.0}  # no pretrained backbone to go easy on
quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
settings = {"devices": 1, "precision": fast_precision(image_size=16), **quiet}

# The source model learns from printed digits.
network = Classifier.wrap(small_network(), digits, image_size=16, resize=18, mean=[0.5] * 3, std=[0.5] * 3)
source = SourceModel(network, lr=2e-3, **recipe)
printed = DatasetDataModule(printed_digits(seed=arguments.seed), digits)
L.Trainer(max_epochs=4, limit_val_batches=0, **settings).fit(source, printed)

# Adaptation sees that model and the handwritten digits. Their labels only measure the accuracy.
dataset = handwritten_digits()
handwritten = DatasetDataModule(dataset, digits)
method = CRCo(source.model, lr=3e-3, decay_power=0, **recipe)
callbacks = [LabelFreeScores(), WriteReport(arguments.out / "report.html")]
trainer = L.Trainer(max_epochs=16, callbacks=callbacks, **settings)
before = Outputs.join(trainer.predict(method, handwritten))
trainer.fit(method, handwritten)
after = Outputs.join(trainer.predict(method, handwritten))

images, labels = dataset.tensors
plot_change(images, labels, before, after, arguments.out / "change.png")
for name, outputs in {"before": before, "after": after}.items():
    print(f"Accuracy {name} adaptation: {(outputs.predictions == labels).float().mean():.1%}")
print(f"See {arguments.out / 'change.png'} and {arguments.out / 'report.html'}")
