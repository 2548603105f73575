"""A method of your own: NRC (Yang et al., "Exploiting the Intrinsic Neighborhood Structure", NeurIPS 2021).

python examples/own_method.py source.safetensors photos/ adapted.safetensors
"""

import argparse

import lightning as L
import torch

from sfda_lightning import Method
from sfda_lightning.callbacks import MemoryBank
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.functional.losses import attraction, diversity, masked_mean
from sfda_lightning.hardware import fast_precision


class NRC(Method):
    """Each prediction agrees with its neighbours', above all with the neighbours that have it as one of theirs."""

    student_views = ("weak",)

    def __init__(self, model, neighbours=3, weak_affinity=0.1, **options):
        super().__init__(model, **options)
        self.neighbours, self.weak_affinity = neighbours, weak_affinity
        self.bank = MemoryBank()

    def loss(self, step):
        weak, stored = step.student["weak"], self.bank.probabilities
        near = self.bank.neighbours(step.indices, self.neighbours)  # B x n
        further = self.bank.neighbours(near, self.neighbours)  # B x n x n
        mutual = (further == step.indices[:, None, None]).any(2, keepdim=True)
        affinities = torch.where(mutual, 1, self.weak_affinity)
        targets = affinities * stored[near] + self.weak_affinity * stored[further].sum(2)
        terms = {"neighbours": masked_mean(attraction(weak.probabilities, targets), self.census.known[step.indices])}
        if self.spreads:
            terms["diversity"] = diversity(weak.logits, self.census.expected)
        return terms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Adapt a saved Classifier to a folder of images with NRC.")
    for argument in ("model", "images", "adapted"):
        parser.add_argument(argument)
    arguments = parser.parse_args()
    method = NRC(arguments.model)
    precision = fast_precision(method.model)
    L.Trainer(precision=precision).fit(method, ImageFolderDataModule(arguments.images))
    method.model.save(arguments.adapted)
