"""What the stress benchmark can run on a folder. Each row gives its predictions before and after."""

import csv
import random
from dataclasses import replace
from typing import NamedTuple

import torch
from domains import trainer

from sfda_lightning import EBPR, SHOT, AaD, Classifier, Consensus, CRCo, Outputs, adapt, check
from sfda_lightning.callbacks import Reader
from sfda_lightning.data import Label
from sfda_lightning.functional.metrics import decide
from sfda_lightning.identity import identity
from sfda_lightning.target import Target

METHODS = {"shot": SHOT, "aad": AaD, "crco": CRCo, "ebpr": EBPR}
UNTRAINED = ("names", "labels")
LABELLED = ("30-chosen", "30-random", "30-two-wrong")
ROWS = (
    *UNTRAINED,
    "adapt",
    "adapt-unguided",
    "adapt-uniform",
    *LABELLED,
    *(name + kind for name in METHODS for kind in ("", "-uniform", "-guided")),
)


class Answer(NamedTuple):
    before: torch.Tensor
    after: torch.Tensor
    model: Classifier | None = None
    uneven: bool = True
    noted: bool = False  # whether the guide set the names aside
    taught: tuple = ()  # the paths whose labels taught
    verdicts: tuple = ()  # whether adapt asked for labels, and its outcome with those that check


def answer(job, model, data, guide, setting, out, scratch, truth):
    """`truth` has each path's class. It stands in for the user who labels."""
    if job.row in UNTRAINED:
        return untrained(job, Consensus(model, guide=guide, setting=setting), data, out)
    name, _, kind = job.row.partition("-")
    taught, verdicts = {}, ()
    if name in ("adapt", "30"):
        options = {"unguided": {"guide": None}, "uniform": {"guide": None, "prior": "uniform"}}.get(
            kind, {"guide": guide}
        )
        options |= {"seed": job.seed, "setting": setting, "trainer_options": {"enable_progress_bar": False}}
        if name == "30":
            taught = thirty(job, model, data, truth, scratch / "first", options)
        result = adapt(model, data, scratch / "out", labels=taught or None, epochs=job.epochs or None, **options)
        method, before, after = result.method, result.before, result.after
        if name == "adapt" and None not in truth.values():
            rows = asked(scratch / "out", "check") or asked(
                scratch / "out", "teach"
            )  # 30 images or fewer have no sample
            checked = check(scratch / "out", {path: Label(truth[path], "check") for path in rows})
            verdicts = str(int(result.verdict.needs_labels)), checked.outcome
    else:
        options = {"uniform": {"prior": "uniform"}, "guided": {"guide": guide}}.get(kind, {})
        method = METHODS[name](model, seed=job.seed, setting=setting, **options)
        fitter = trainer(model, max_epochs=job.epochs or None)
        before = Outputs.join(fitter.predict(method, data))
        fitter.fit(method, data)
        after = Outputs.join(fitter.predict(method, data))
    decided = (decide(outputs.logits, method.open_set) for outputs in (before, after))
    noted = method.guided and bool(guide.note)
    return Answer(*decided, method.model, method.census.uneven, noted, tuple(taught), verdicts)


def asked(folder, use):
    with (folder / "to_label.csv").open(encoding="utf-8", newline="") as file:
        return [row["path"] for row in csv.DictReader(file) if row["use"] == use]


def thirty(job, model, data, truth, folder, options):
    """Labels for the images that a first call asks about, or for random ones."""
    chance = random.Random(f"{job.tree} {job.seed}")
    if job.row == "30-random":
        return {path: truth[path] for path in chance.sample(data.paths, 30)}
    # A guide's questions are settled before the first step, so one is enough.
    adapt(model, data, folder, **options | {"trainer_options": options["trainer_options"] | {"max_steps": 1}})
    labels = {path: truth[path] for path in asked(folder, "teach")}
    for path in chance.sample(list(labels), 2 * (job.row == "30-two-wrong")):
        labels[path] = chance.choice([name for name in model.classes if name != truth[path]])
    return labels


class Witness(Reader):
    role = "witness"

    def refresh(self, target, method):
        self.seen = target


def untrained(job, method, data, out):
    """The networks' outputs are kept in `out`, so that a change to the labelling is tried in a moment."""
    guide, model = method.guide, method.model
    path = out / "witnesses" / f"{identity(model.state_dict(), guide.arguments, data.fingerprint)}.pt"
    if not path.exists():
        trainer(model, max_steps=1, callbacks=[witness := Witness()]).fit(method, data)
        seen = witness.seen
        path.parent.mkdir(exist_ok=True)
        torch.save((seen.indices, seen.features, seen.logits, seen.renormalised, seen.embeddings), path)
    *outputs, renormalised, guide.features = torch.load(path)
    target = replace(Target.of(Outputs(*outputs), method.assumptions), renormalised=renormalised)
    before = decide(target.logits, method.open_set)
    if job.row == "names":
        return Answer(before, guide.model.vote(guide.features, target.assumptions.names).names.argmax(1))
    guide.refresh(target)
    return Answer(before, guide.consensus.argmax(1).where(guide.known, len(model.classes)), noted=bool(guide.note))
