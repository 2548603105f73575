"""The base class of adaptation methods."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sfda_lightning.callbacks import Census, EMATeacher, GivenLabels, Guide, TargetPass
from sfda_lightning.data import Batch
from sfda_lightning.distributed import gather
from sfda_lightning.fit import trainers
from sfda_lightning.fit.state import Clock
from sfda_lightning.methods import checkpoints
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.models import Classifier, Preprocessing
from sfda_lightning.outputs import Outputs, Step
from sfda_lightning.target import Assumptions, GuideModel, uneven
from sfda_lightning.target.shares import Prior, assumptions, stated_weights


class Method(ClassifierModule):
    """Adapts a classifier without labels. A subclass names its views, sets callbacks as attributes and writes `loss`.

    Args:
        model: The source model.
        prior: The classes' shares of the target: "estimate", "uniform" as the papers assume, a list of the classes
            that are present, or a mapping from their names to their shares. The adapted model predicts no other.
        guide: A frozen model that helps decide the pseudo-labels: its name, a `GuideModel`, or a `Guide`.
        descriptions: What the guide reads in place of some classes' names, as in `{"ng": "a cracked tile"}`.
        train_head: Whether the head is trained too.
        options: See `ClassifierModule`.
    """

    default_batch_size = 64  # in `adapt`
    student_views: tuple[str, ...] = ("weak",)
    teacher_views: tuple[str, ...] = ()  # these need an `EMATeacher`

    def __init__(
        self,
        model: Classifier | str | Path,
        *,
        prior: Prior = "estimate",
        guide: Guide | GuideModel | str | None = None,
        descriptions: Mapping[str, str] | None = None,
        train_head: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.model.head.requires_grad_(train_head)
        if (stated := stated_weights(prior, self.model.classes)) is not None:
            self.model.absent = [self.model.classes[at] for at in (stated == 0).nonzero().flatten().tolist()]
        self.prior, self.target_pass, self.census = prior, TargetPass(), Census()
        self.descriptions = dict(descriptions or {})
        self.assumptions = self._assumptions()  # refuses a wrong description now
        if guide is not None:
            self.guide = guide if isinstance(guide, Guide) else Guide(guide)

    @property
    def guided(self) -> bool:
        return "guide" in self.states

    @property
    def guide_preprocessing(self) -> Preprocessing | None:
        """That of a guide that has yet to see the images, so that the data decodes each once for both networks."""
        guide = self.states.get("guide")
        return guide.model.preprocessing if isinstance(guide, Guide) and guide.must_embed(self) else None

    @property
    def spreads(self) -> bool:
        """Whether a loss should spread predictions over the classes."""
        return uneven.spreads(self.census.uneven, self.guided, self.setting)

    @property
    def clock(self) -> Clock:
        return Clock(self.global_step, self.steps_per_epoch, self.total_steps, self.assumptions)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            if self.guided and "labels" not in self.states:
                raise ValueError(f"{type(self).__name__} has no pseudo-labels for a guide to decide. Pass guide=None.")
            trainers.refuse_swa(self.trainer)
            self.assumptions = self._assumptions()
        super().setup(stage)

    def _assumptions(self) -> Assumptions:
        return assumptions(self.model, self.prior, self.setting, self.rejection, self.descriptions)

    def _reset_states(self) -> None:
        self.census.start(self.assumptions, self.data.num_images)
        super()._reset_states()

    def on_train_start(self) -> None:
        self.target_pass.refresh(self)  # type: ignore[arg-type]  # before a logger takes the first rates

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        with uneven.usual_rates(scheduler.optimizer):
            super().lr_scheduler_step(scheduler, metric)

    def _run_description(self) -> dict[str, Any]:
        guide = self.states.get("guide")
        read = [guide.arguments | {"weights": None}, self.assumptions.names] if isinstance(guide, Guide) else None
        given = self.states.get("given")
        taught = given.fingerprint if isinstance(given, GivenLabels) else None
        return super()._run_description() | checkpoints.plain({"guide": read, "labels": taught})

    def loss(self, step: Step) -> dict[str, Tensor]:
        """The named terms whose sum is the loss of the global batch. This runs in fp32, and each term is logged."""
        raise NotImplementedError

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        views = {name: self.view(name, batch.images) for name in dict.fromkeys(self.student_views + self.teacher_views)}
        indices = gather(batch.indices, self.trainer)
        teacher = self._teach(views, indices) if self.teacher_views else {}
        student = self.gathered(self.model, {name: views[name] for name in self.student_views}, indices)
        step = Step(indices, student, teacher)
        with self.in_fp32():
            with torch.no_grad():
                for state in self.states.values():
                    state.before_loss(step)
            terms = self.loss(step)
            terms |= {name: term for state in self.states.values() for name, term in state.terms(step).items()}
            with torch.no_grad():
                for state in self.states.values():
                    state.after_loss(step)
        return terms

    @torch.no_grad()
    def _teach(self, views: dict[str, Tensor], indices: Tensor) -> dict[str, Outputs]:
        teacher = self.states.get("teacher")
        if not isinstance(teacher, EMATeacher):
            raise TypeError(f"{type(self).__name__} names teacher_views, so it needs `self.teacher = EMATeacher()`.")
        return self.gathered(teacher.model, {name: views[name] for name in self.teacher_views}, indices)
