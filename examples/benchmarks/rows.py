"""What the stress benchmark can run on a folder. Each row gives its predictions before and after."""

from dataclasses import replace
from typing import NamedTuple

import torch
from domains import trainer

from sfda_lightning import EBPR, SHOT, AaD, Classifier, Consensus, CRCo, Outputs, adapt
from sfda_lightning.callbacks import Reader
from sfda_lightning.functional.metrics import decide
from sfda_lightning.identity import identity
from sfda_lightning.target import Target

METHODS = {"shot": SHOT, "aad": AaD, "crco": CRCo, "ebpr": EBPR}
UNTRAINED = ("names", "labels")
ROWS = (
    *UNTRAINED,
    "adapt",
    "adapt-unguided",
    *(name + kind for name in METHODS for kind in ("", "-uniform", "-guided")),
)


class Answer(NamedTuple):
    before: torch.Tensor
    after: torch.Tensor
    model: Classifier | None = None
    uneven: bool = True
    noted: bool = False  # whether the guide set the names aside


def answer(job, model, data, guide, setting, out, scratch):
    if job.row in UNTRAINED:
        return untrained(job, Consensus(model, guide=guide, setting=setting), data, out)
    name, _, kind = job.row.partition("-")
    if name == "adapt":
        options = {"guide": None if kind else guide, "trainer_options": {"enable_progress_bar": False}}
        result = adapt(
            model, data, scratch / "out", epochs=job.epochs or None, seed=job.seed, setting=setting, **options
        )
        method, before, after = result.method, result.before, result.after
    else:
        options = {"uniform": {"prior": "uniform"}, "guided": {"guide": guide}}.get(kind, {})
        method = METHODS[name](model, seed=job.seed, setting=setting, **options)
        fitter = trainer(model, max_epochs=job.epochs or None)
        before = Outputs.join(fitter.predict(method, data))
        fitter.fit(method, data)
        after = Outputs.join(fitter.predict(method, data))
    decided = (decide(outputs.logits, method.open_set) for outputs in (before, after))
    return Answer(*decided, method.model, method.census.uneven, method.guided and bool(guide.note))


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
