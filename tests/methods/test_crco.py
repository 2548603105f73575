from types import SimpleNamespace

import pytest
import torch

from sfda_lightning import CRCo
from tests.functional import naive
from tests.methods import tiny

DEFAULTS = {
    "baseline": "im",
    "baseline_weight": 1,
    "caco_weight": 1,
    "idco_weight": 0.5,
    "caco_temperature": 0.07,
    "caco_views": ["strong", "strong2"],
    "confidence": 0.95,
    "labels_from": "student",
    "refresh_every": tiny.EPOCH,
    "idco_temperature": 0.14,
    "idco_pairs": [("strong", "weak"), ("strong", "strong2"), ("weak", "strong")],
    "queue_size": 512,
    "similarity": "relationship",
    "inter_weight": 1,
    "inter_coefficient": None,
    "neighbours": 3,
    "beta": 2,
    "setting": "closed",
}
PAPER = {
    "baseline_weight": 1,
    "idco_weight": 1,
    "idco_temperature": 0.07,
    "idco_pairs": [("strong", "strong2")],
    "queue_size": None,
    "labels_from": "teacher",
    "caco_views": ["strong"],
}
# A student that leaves its teacher behind, so that their features pick different prototypes.
APART = {"idco_weight": 0, "confidence": 0.6, "lr": 0.1, "teacher_momentum": 1.0}


class NaiveCRCo:
    def __init__(self, steps, arguments):
        self.steps, self.given = steps, SimpleNamespace(**DEFAULTS | arguments)
        head = tiny.model().head.weight.detach().double()
        self.a = naive.relationships(head, self.given.inter_weight, self.given.inter_coefficient)
        self.features, self.bank = steps[0].target.features.clone(), naive.softmax(steps[0].target.logits)
        self.selected = []

    def terms(self, t):
        given, step = self.given, self.steps[t]
        if t % given.refresh_every == 0:
            self.known, classes = naive.census(step.target.logits, given.setting)
            p = naive.softmax(step.target.logits)
            self.prototypes = naive.centroids(step.target.features[self.known], p[self.known], classes)
        terms = {name: given.baseline_weight * term for name, term in self.baseline(t).items()}
        if given.setting == "partial":
            terms = {name: term for name, term in terms.items() if name not in ("diversity", "dispersion")}
        if given.caco_weight:
            terms["caco"] = given.caco_weight * self.caco(step)
        if given.idco_weight:
            terms["idco"] = given.idco_weight * naive.mean([self.idco(t, *pair) for pair in given.idco_pairs])
        return terms

    def baseline(self, t):
        given, step = self.given, self.steps[t]
        logits, known = step.student["weak"].logits, [self.known[row] for row in step.indices]
        if given.baseline != "aad":
            return naive.information_maximisation(logits, known) if given.baseline else {}
        taught, self.bank = step.teacher["weak"], self.bank.clone()
        self.features[step.indices], self.bank[step.indices] = taught.features, naive.softmax(taught.logits)
        weight = (1 + 10 * t / len(self.steps)) ** -given.beta
        return naive.attract_and_disperse(
            naive.softmax(logits), step.indices, self.features, self.bank, known, given.neighbours, weight
        )

    def caco(self, step):
        given, losses = self.given, []
        for i, row in enumerate(step.indices):
            taught = naive.softmax(step.teacher["weak"].logits[i])
            label = int(taught.argmax())
            if given.labels_from != "prediction":
                label = naive.nearest(getattr(step, given.labels_from)["weak"].features[i], self.prototypes)
            self.selected.append(bool(taught.max() >= given.confidence) and self.known[row])
            for view in given.caco_views:
                logits = step.student[view].logits[i]
                if given.similarity == "features":
                    loss = naive.cross_entropy(logits, label)
                else:  # the paper's form: the positive and the negatives are one-hot vectors
                    scores = [naive.softmax(logits) @ self.a @ one for one in torch.eye(tiny.CLASSES).double()]
                    loss = naive.contrast(scores.pop(label), scores, given.caco_temperature)
                losses.append(self.selected[-1] * loss)
        return naive.mean(losses)

    def vectors(self, outputs):
        if self.given.similarity == "features":
            return [naive.unit(feature) for feature in outputs.features]
        return list(naive.softmax(outputs.logits))

    def idco(self, t, student_view, teacher_view):
        given, step, losses = self.given, self.steps[t], []
        positives = self.vectors(step.teacher[teacher_view])
        if given.queue_size:
            queued = "weak" if teacher_view == "weak" else "strong"
            queue = [key for earlier in self.steps[:t] for key in self.vectors(earlier.teacher[queued])]
        for i, p in enumerate(self.vectors(step.student[student_view])):
            query = p if given.similarity == "features" else p @ self.a
            negatives = queue[-given.queue_size :] if given.queue_size else positives[:i] + positives[i + 1 :]
            losses.append(naive.contrast(query @ positives[i], [query @ q for q in negatives], given.idco_temperature))
        return naive.mean(losses)


def assert_follows_the_formulas(method, arguments, count=3):
    steps = tiny.record(method, count)
    oracle = NaiveCRCo(steps, arguments)
    for t, step in enumerate(steps):
        step.assert_loss(oracle.terms(t))
    assert set(oracle.selected) == ({False, True} if oracle.given.caco_weight else set())


def test_the_defaults():
    assert_follows_the_formulas(tiny.build(CRCo), {}, tiny.EPOCH + 1)


def test_the_papers_reading():
    assert_follows_the_formulas(tiny.build(CRCo, **CRCo.PAPER), PAPER)


@pytest.mark.parametrize(
    "arguments",
    [
        {"baseline": "aad"},
        {"baseline_weight": 0.5},
        {"baseline": "aad", "neighbours": 5, "beta": 0.5, "caco_weight": 0, "idco_weight": 0},
        {"baseline": None, "caco_weight": 0, "queue_size": tiny.BATCH},
        {"idco_weight": 0, "labels_from": "prediction", "confidence": 0.7},
        {"idco_weight": 0, "refresh_every": 1, "caco_weight": 2, "caco_temperature": 0.2, "inter_weight": 0},
        {"similarity": "features"},
        APART,
        APART | {"labels_from": "teacher"},
        {"inter_coefficient": -0.1, "idco_pairs": [("strong2", "strong2")]},
        {"setting": "partial"},
        {"setting": "open"},
    ],
    ids=str,
)
def test_ablations_and_settings(arguments):
    assert_follows_the_formulas(tiny.build(CRCo, **arguments), arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"baseline": "shot"}, "baseline must be one of 'im', 'aad', None"),
        ({"labels_from": "centroids"}, "labels_from must be one of"),
        ({"similarity": "cosine"}, "similarity must be one of"),
        ({"caco_views": ["test"]}, "view must be one of"),
        ({"idco_pairs": [("weak", "strong3")]}, "view must be one of"),
        ({"baseline": None, "caco_weight": 0, "idco_weight": 0}, "nothing to train on"),
        ({"queue_size": 0}, "size of 1 or more"),
        ({"teacher_momentum": 1.5}, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny.build(CRCo, **arguments)
