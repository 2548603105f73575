"""A method of your own: self-training on a teacher's confident predictions.

python examples/own_method.py source.safetensors photos/ adapted.safetensors
"""

import argparse

import lightning as L

from sfda_lightning import Method
from sfda_lightning.callbacks import EMATeacher
from sfda_lightning.data import ImageFolderDataModule
from sfda_lightning.functional.losses import diversity, masked_cross_entropy
from sfda_lightning.hardware import fast_precision


class SelfTraining(Method):
    """The student learns, on a strong view, the labels that its teacher is sure of on a weak one."""

    student_views = ("strong",)
    teacher_views = ("weak",)

    def __init__(self, model, confidence=0.8, momentum=0.9, **options):
        super().__init__(model, **options)
        self.confidence = confidence
        self.teacher = EMATeacher(momentum)

    def loss(self, step):
        logits = step.student["strong"].logits
        confidences, labels = step.teacher["weak"].probabilities.max(1)
        sure = (confidences >= self.confidence) & self.census.known[step.indices]
        terms = {"pseudo_label": masked_cross_entropy(logits, labels, sure)}
        if self.spreads:
            terms["diversity"] = diversity(logits, self.census.expected)
        return terms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Adapt a saved Classifier to a folder of images by self-training.")
    for argument in ("model", "images", "adapted"):
        parser.add_argument(argument)
    arguments = parser.parse_args()
    method = SelfTraining(arguments.model)
    precision = fast_precision(method.model)
    L.Trainer(precision=precision).fit(method, ImageFolderDataModule(arguments.images))
    method.model.save(arguments.adapted)
