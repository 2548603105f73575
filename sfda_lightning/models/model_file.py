"""The model file: one safetensors file whose metadata holds a JSON description."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from sfda_lightning.files import atomic
from sfda_lightning.models import foreign_files
from sfda_lightning.models.architecture import Architecture
from sfda_lightning.models.preprocessing import Preprocessing

FORMAT_VERSION = 2
METADATA_KEY = "sfda_lightning"
# Of an architecture's fields.
SINCE_VERSION_2 = {"ending", "scales", "grey", "outputs", "output_key", "kept", "batch_norm", "weight_norm"}


@dataclass(frozen=True)
class Description:
    """Everything about a classifier but its weights."""

    architecture: Architecture
    classes: list[str]
    preprocessing: Preprocessing
    weights_tag: str | None
    absent: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        kept, outputs = self.architecture.kept, range(max(self.architecture.outputs or 0, 2))
        if kept and (len(kept) != len(self.classes) or not all(group and set(group) <= set(outputs) for group in kept)):
            raise ValueError(f"The model's {len(self.classes)} classes do not fit the logits that it kept, {kept}.")

    def to_json(self) -> str:
        """What version 1 lacks is left out unless it is needed, so that most files still have version 1."""
        fields = {name: value for name, value in asdict(self).items() if name != "absent" or value}
        layout, sizes = fields["architecture"], (self.preprocessing.image_size, self.preprocessing.resize)
        for name in SINCE_VERSION_2:
            if layout[name] == getattr(Architecture, name):
                del layout[name]
        is_new = self.absent or layout.keys() & SINCE_VERSION_2 or not all(isinstance(size, int) for size in sizes)
        return json.dumps({"format_version": 2 if is_new else 1, **fields})

    @classmethod
    def from_json(cls, text: str) -> "Description":
        try:
            fields = json.loads(text)
            if fields["format_version"] > FORMAT_VERSION:
                raise ValueError(
                    f"The model has format version {fields['format_version']}, and this sfda_lightning reads up to "
                    f"version {FORMAT_VERSION}. Upgrade sfda_lightning."
                )
            return cls(
                Architecture(**fields["architecture"]),
                class_names(fields["classes"]),
                Preprocessing(**fields["preprocessing"]),
                fields["weights_tag"],
                absent_names(fields.get("absent", []), fields["classes"]),
            )
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"The model's description is damaged ({error!r}). Save the model again.") from error


def listed_names(classes: Iterable[str]) -> list[str]:
    """The names as a plain list, checked: they have an order, and none is empty."""
    if isinstance(classes, str | Mapping | set | frozenset) or not isinstance(classes, Iterable):
        raise TypeError(f"classes must be a list of names in the order of the logits, not {classes!r}.")
    names = list(classes)
    if bad := [name for name in names if not isinstance(name, str) or not name.strip()]:
        raise ValueError(f"Every class needs a name that is a non-empty string, but got {bad[0]!r}.")
    return [str(name) for name in names]


def class_names(classes: Iterable[str], logits: int | None = None) -> list[str]:
    """The names as a plain list, checked: at least two, none empty, none twice, and one for each of the `logits`."""
    names = listed_names(classes)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Class names must differ, since labels are matched by name. Rename the repeated {repeated}.")
    if len(names) < 2:
        raise ValueError(f"A classifier needs at least two classes, but got {names}.")
    if logits not in (None, len(names)):
        raise ValueError(f"The model gives {logits} logits, but classes has {len(names)} names. Give one for each.")
    return names


def absent_names(absent: Iterable[str], classes: Sequence[str]) -> list[str]:
    """The names in the order of `classes`, checked: each is a class, and a class is left."""
    if isinstance(absent, str | Mapping) or not isinstance(absent, Iterable):
        raise TypeError(f"absent must be a list of class names, not {absent!r}.")
    names = set(absent)
    if unknown := names.difference(classes):
        raise ValueError(f"absent names {sorted(unknown, key=str)}, which are not among the model's classes.")
    if len(names) == len(classes):
        raise ValueError("absent names every class. Leave at least one to predict.")
    return [name for name in classes if name in names]


def write(path: str | os.PathLike[str], description: str, weights: Mapping[str, Tensor]) -> None:
    # safetensors takes neither channels-last nor tied tensors, hence the copies.
    tensors = {key: value.to("cpu", copy=True).contiguous() for key, value in weights.items()}
    with atomic(path) as temporary:
        save_file(tensors, temporary, metadata={METADATA_KEY: description})


def read(path: str | os.PathLike[str]) -> tuple[str, dict[str, Tensor]]:
    """The file's description and weights."""
    if isinstance(path, Mapping):
        raise TypeError(f"Expected a model file's path, but got a checkpoint or state dict. {foreign_files.STATE_DICT}")
    if isinstance(path, nn.Module):
        raise TypeError(f"Expected a model file's path, but got a network. Instead, {foreign_files.WRAP}.")
    path = Path(path)
    if not path.is_file():
        found = foreign_files.explain(path) if path.is_dir() else None
        advice = f"It {found}" if found else "Give the path of a file from Classifier.save."
        raise FileNotFoundError(f"There is no model file at {path}. {advice}")
    try:
        with safe_open(path, framework="pt") as file:
            description = (file.metadata() or {}).get(METADATA_KEY)
            if description is None:
                raise ValueError(f"{path} was not written by Classifier.save. It {foreign_files.explain_weights(path)}")
            return description, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        if found := foreign_files.explain(path):
            raise ValueError(f"{path} was not written by Classifier.save. It {found}") from None
        raise ValueError(
            f"{path} is cut short or is not a safetensors file ({error}). Copy or save it again. "
            "For a model from elsewhere, load it with its own library and pass it to Classifier.wrap."
        ) from error


def fill(module: nn.Module, weights: Mapping[str, Tensor], source: str | os.PathLike[str]) -> None:
    """Load every weight, or say which do not fit."""
    state = module.state_dict()  # for the layers' version numbers, which some refuse to load without
    state.clear()
    state.update(weights)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"The weights in {source} do not fit the network. {str(error)[:600]}") from error
