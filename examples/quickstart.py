"""Train on printed digits, then adapt to handwritten ones without their labels. Nothing is downloaded."""

import argparse
from pathlib import Path

import lightning as L
from digits import handwritten_digits, plot_change, printed_digits, small_network

from sfda_lightning import Classifier, CRCo, SourceModel, Views, adapt
from sfda_lightning.data import DatasetDataModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/quickstart"), help="folder for the results")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
L.seed_everything(arguments.seed)

views = Views(min_area=0.6)  # a small part of a digit is no longer that digit
recipe = {"views": views, "optimizer": "adam", "backbone_factor": 1.0}  # no pretrained backbone to go easy on

# This stands in for the model that you already have. It learns from printed digits.
digits = [str(digit) for digit in range(10)]
network = Classifier.wrap(small_network(), digits, image_size=16, resize=18, mean=[0.5] * 3, std=[0.5] * 3)
source = SourceModel(network, lr=2e-3, **recipe)
quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
trainer = L.Trainer(max_epochs=4, limit_val_batches=0, devices=1, **quiet)
trainer.fit(source, DatasetDataModule(printed_digits(seed=arguments.seed), digits))

# Adaptation sees that model and the handwritten digits. Their labels only measure the accuracy.
handwritten = handwritten_digits()
recipe |= {"guide": None, "method": CRCo, "epochs": 16, "lr": 3e-3, "decay_power": 0}  # a guide would be a download
result = adapt(source.model, handwritten, arguments.out, seed=arguments.seed, overwrite=True, **recipe)

images, labels = handwritten.tensors
plot_change(images, labels, result.before, result.after, arguments.out / "change.png")
for name, outputs in {"before": result.before, "after": result.after}.items():
    print(f"Accuracy {name} adaptation: {(outputs.predictions == labels).float().mean():.1%}")
print(f"See {arguments.out / 'change.png'} and {arguments.out / 'report.html'}")
