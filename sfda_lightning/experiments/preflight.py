"""The mistakes that show only once the images are listed and the modules built."""

import warnings

from sfda_lightning.data.names import examples, match_names
from sfda_lightning.methods.module import ClassifierModule
from sfda_lightning.options import check_positive


def check_classes(task: str, source: list[str], target: list[str], setting: str) -> None:
    """A target may lack some of the source's classes. It may have others only in an open set."""
    if len(source) < 2 or not target:
        raise ValueError(
            f"A source needs two or more named classes, and a target one. The source has {examples(source) or 'none'}, "
            f"and the target {examples(target) or 'none'}. Mend or remove that domain, or choose other tasks."
        )
    shared = match_names(target, source)
    if (unknown := [name for name in target if name not in shared]) and not (setting == "open" and shared):
        raise ValueError(
            f"The target has the class(es) {examples(unknown)}, which the source lacks: it has {examples(source, 10)}. "
            "Rename or remove those folders, or choose other tasks. Or, in a recipe, list the classes to keep under "
            '`data.classes`, or write `setting = "open"`.'
        )
    if (absent := [name for at, name in enumerate(source) if at not in shared.values()]) and setting == "closed":
        warnings.warn(f"The target of {task} has no image of the source's {examples(absent)}.", stacklevel=2)


def check_module(module: ClassifierModule) -> None:
    """What a module would refuse only once its fit starts."""
    for name in ("lr", "weight_decay", "backbone_factor", "decay_rate"):
        check_positive(**{name: getattr(module, name) or None})  # 0 is allowed
    roles = {state.role for state in module.configure_callbacks()}
    if "guide" in roles:
        if "target_pass" in roles and "labels" not in roles:
            raise ValueError(f"{type(module).__name__} has no pseudo-labels for a guide to decide. Remove `guide`.")
        module.states["guide"].model.preprocessing  # type: ignore[attr-defined]  # noqa: B018 (finds the guide)
