"""The class names that a network brings, and finding classes by the names that people give them."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from sfda_lightning.models.heads import Groups
from sfda_lightning.models.libraries import IMAGENET_CLASSES, stock_weights
from sfda_lightning.models.model_file import class_names, listed_names

Wanted = Iterable[str] | Mapping[str, str | Iterable[str]]


def normalised(name: str) -> str:
    """A name without the differences that we ignore: letter case, `_` against a space, Unicode normal form."""
    return unicodedata.normalize("NFC", name.casefold()).replace("_", " ")


def numbered(names: Iterable[str]) -> list[str]:
    """Each name that occurs twice gets its index. ImageNet has two kinds of crane."""
    uses = Counter(names := listed_names(names))
    return [f"{name} ({index})" if uses[name] > 1 else name for index, name in enumerate(names)]


def classes_of(network: nn.Module, weights: Any, given: Sequence[str] | None, outputs: int) -> list[str]:
    """The caller's names for a network's `outputs`, or else its own. One output stands for two classes."""
    own = label_names(getattr(network, "config", None))
    if given is None:
        own = own or _timm_names(network, outputs) or _torchvision_names(weights or stock_weights(network))
        if len(own) != outputs:
            wanted = f"{outputs} names in the logits' order" if outputs > 1 else "a name for low outputs, then high"
            raise ValueError(f"The model does not name its classes. Pass classes=, {wanted}.")
        return class_names(numbered(own if outputs > 1 else [f"not {own[0]}", own[0]]))
    given = listed_names(given)
    if outputs == 1 and len(given) != 2:
        raise ValueError("The model gives one logit, so classes needs two names: for low outputs, then for high.")
    if len(own) == outputs and (given[:1] == own if outputs == 1 else given != own and sorted(given) == sorted(own)):
        raise ValueError("classes has the names in the model's id2label, in another order. Leave classes out.")
    if outputs > 1 and len(given) != outputs:
        raise ValueError(
            f"The model gives {outputs} logits, but classes has {len(given)} names. Give one for each, and then use "
            "Classifier.keep if you want only some."
        )
    return class_names(numbered(given))


def label_names(config: Any) -> list[str]:
    """The class names in a Hugging Face config, unless they are its placeholders."""
    labels = getattr(config, "id2label", None) or {}
    names = [str(labels[index]) for index in sorted(labels, key=int)]
    return [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def _timm_names(network: nn.Module, outputs: int) -> list[str]:
    """Those in timm's config, or ImageNet's if its tag names ImageNet. The head must be the one that it describes."""
    config = getattr(network, "pretrained_cfg", None) or {}
    if config.get("num_classes") != outputs:
        return []
    if names := config.get("label_names"):
        return list(map(str, names))
    from timm.data import infer_imagenet_subset

    subset = infer_imagenet_subset(config)
    return _imagenet_names(subset) if subset and re.search(r"in\d+k", config.get("tag") or "") else []


def _torchvision_names(weights: Any) -> list[str]:
    is_imagenet = len(getattr(weights, "meta", {}).get("categories", ())) == IMAGENET_CLASSES
    return _imagenet_names("imagenet-1k") if is_imagenet else []  # its own list calls just the machine a "crane"


def _imagenet_names(subset: str) -> list[str]:
    from timm.data import ImageNetInfo

    return [synonyms.partition(",")[0] for synonyms in ImageNetInfo(subset).label_descriptions()]


def chosen(wanted: Wanted, classes: Sequence[str]) -> tuple[list[str], Groups]:
    """The new names, and for each the positions in `classes` that it stands for."""
    names = class_names(list(wanted) if isinstance(wanted, Mapping) else wanted)
    groups, users = [], dict[int, str]()
    for name in names:
        members = wanted[name] if isinstance(wanted, Mapping) else name
        members = listed_names([members] if isinstance(members, str) else members)
        if not members:
            raise ValueError(f"{name!r} stands for none of the model's classes. Name at least one.")
        groups.append(list(dict.fromkeys(_position(member, classes) for member in members)))
        for position in groups[-1]:
            if users.setdefault(position, name) != name:
                raise ValueError(f"{classes[position]!r} is in both {users[position]!r} and {name!r}. Put it in one.")
    return names, groups


def _position(name: str, classes: Sequence[str]) -> int:
    """An exact name wins. Otherwise a repeat's index may be left out, and so may all but one of a list of synonyms."""
    if name in classes:
        return classes.index(name)
    meanings: dict[str, list[int]] = {}
    for position, each in enumerate(classes):
        bare = re.sub(r" \(\d+\)$", "", each)
        for form in {normalised(form.strip()) for form in (each, bare, *bare.split(","))}:
            meanings.setdefault(form, []).append(position)
    found = meanings.get(key := normalised(name.strip()), [])
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(
            f"{name!r} is ambiguous: it could mean any of {[classes[at] for at in found]}. Use one of them."
        )
    containing = [form for form in meanings if f" {key} " in f" {form} "]
    near = containing[:3] + difflib.get_close_matches(key, meanings, cutoff=0)
    nearest = list(dict.fromkeys(classes[meanings[form][0]] for form in near))
    raise ValueError(f"The model has no class {name!r}. The nearest are {nearest}; model.classes lists them all.")
