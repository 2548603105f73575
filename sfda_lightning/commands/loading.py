"""From MODEL and the options about it to a Classifier."""

import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from sfda_lightning.commands import networks, weights
from sfda_lightning.commands.parsing import UsageError, entries, path
from sfda_lightning.methods import Method, checkpoints
from sfda_lightning.models import Classifier, Preprocessing, model_file
from sfda_lightning.models.architecture import CUSTOM
from sfda_lightning.models.names import numbered
from sfda_lightning.models.preprocessing import checked_size, per_channel
from sfda_lightning.workshop import MODEL

LIBRARIES = ("timm", "torchvision")
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


class Source(NamedTuple):
    """What builds the network, and the file that its weights come from."""

    kind: str  # one of LIBRARIES, "timm-folder", "hugging-face", "shot", "own", or "file" where the file must say
    name: str
    file: Path | None


def load(args: Namespace) -> Classifier:
    """The model, cut to the classes of --keep."""
    source, classes = _source(args), _classes(args.classes)
    settings = {it.name: value for it in fields(Preprocessing) if (value := getattr(args, it.name, None)) is not None}
    model, published = _opened(source, classes, args)
    if isinstance(model, Classifier):
        _refuse_changes(model, source.file or source.name, classes, settings)
    else:
        model = Classifier.wrap(model, classes, weights=published, **settings)
    return model.keep(_kept(args.keep)) if args.keep else model


def refuse_replacing_model(args: Namespace, results: Iterable[Path]) -> None:
    """Not even with --overwrite: a Hugging Face folder has a model.safetensors too."""
    given = [path(word) for word in (args.model, args.weights) if word]
    inputs = [it for it in (*given, *(folder / MODEL for folder in given)) if it.exists()]
    for result in results:
        if result.exists() and any(map(result.samefile, inputs)):
            raise FileExistsError(f"The result would replace {result}, which holds the model. Choose another --out.")


def _source(args: Namespace) -> Source:
    if library := next((it for it in LIBRARIES if getattr(args, it)), None):
        if args.weights:
            raise UsageError(f"with --{library}, MODEL is the file of weights, so leave out --weights.")
        return Source(library, getattr(args, library), _file(args.model))
    kind, name = _kind(args)
    file = None if args.weights in (None, "none") else _file(args.weights)
    if kind == "timm-folder" and not file:
        file = _file(str(next(Path(name).glob(MODEL), Path(name, "pytorch_model.bin"))))
    if kind in ("file", "shot") and args.weights:
        raise UsageError(f"{name} holds weights itself. With --weights, MODEL names a network, like timm/resnet50.")
    if kind == "own" and not args.weights:
        raise UsageError(f"give the weights of {name} with --weights FILE, or --weights none if it loads them itself.")
    if kind != "own" and args.arg and not file:
        raise UsageError("--arg is for a network that is built anew, to take --weights.")
    return Source(kind, name, Path(name) if kind == "file" else file)


def _kind(args: Namespace) -> tuple[str, str]:
    """What is on disk comes first, then a name."""
    word, place = args.model, path(args.model)
    library, _, name = word.partition("/")
    if args.shot or (not args.hugging_face and (place / "source_F.pt").exists()):
        return "shot", str(place)
    if not args.hugging_face and networks.timm_folder_config(place):
        return "timm-folder", str(place)
    if args.hugging_face or any((place / it).exists() for it in ("config.json", "adapter_config.json")):
        return "hugging-face", str(place) if place.exists() else word
    if place.is_dir():
        if not (place / MODEL).is_file():
            raise FileNotFoundError(f"The folder {word} holds no model: no {MODEL}, config.json or source_F.pt.")
        return "file", str(place / MODEL)
    if place.exists() or place.suffix in WEIGHT_SUFFIXES:
        return "file", str(_file(word))
    if networks.OWN_CODE.fullmatch(word):
        return "own", word
    if library in LIBRARIES and name:
        return library, name
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", word) and not place.parent.is_dir():
        return "hugging-face", word
    if found := networks.library_of(word):
        return found, word
    raise FileNotFoundError(f"There is no file, folder or known network {word}. --help lists what MODEL can be.")


def _file(word: str) -> Path:
    if not path(word).is_file():
        raise FileNotFoundError(f"There is no file {word}.")
    return path(word)


def _opened(source: Source, classes: list[str] | None, args: Namespace) -> tuple[nn.Module, Any]:
    """A Classifier or a network with its weights, and torchvision's published weights if they describe its input."""
    if source.kind == "shot":
        if not classes:
            raise UsageError("SHOT's files do not name their classes. Give them with --classes.")
        return Classifier.from_shot(source.name, classes, args.image_size or 224), None
    request = networks.Request(not source.file, len(classes or []), args.image_size, dict(args.arg))
    if not source.file:
        return _network(source, request)
    if weights.is_model_file(source.file):
        return _described(*model_file.read(source.file), source, request), None
    if checkpoints.KEY in (content := weights.read(source.file)):
        return _from_our_checkpoint(content, source, request), None
    network, published = _network(source, request)
    weights.fill(network, content, source.file, args.prefix)
    return network, published


def _network(source: Source, request: networks.Request) -> tuple[nn.Module, Any]:
    if source.kind == "file":
        if Path(source.name).with_name("config.json").exists():
            raise ValueError(f"{source.name} holds only the weights of a Hugging Face model. Give its folder.")
        raise ValueError(
            f"{source.name} holds weights, but does not say of which network. Give it as --weights, and as MODEL "
            "timm/NAME, torchvision/NAME or your own class, like nets.py:MyNet."
        )
    if source.kind == "torchvision":
        return networks.from_torchvision(source.name, request)
    build: dict[str, Any] = {
        "timm": networks.from_timm,
        "hugging-face": networks.from_hugging_face,
        "own": networks.from_own_code,
    }
    build["timm-folder"] = networks.from_timm_folder
    return build[source.kind](source.name, request), None


def _described(text: str, state: Mapping[str, Any], source: Source, request: networks.Request) -> Classifier:
    """A model of ours. MODEL builds its network only if the description cannot."""
    description, network = model_file.Description.from_json(text), None
    if description.architecture.library == CUSTOM and source.kind != "file":
        outputs = description.architecture.outputs or len(description.classes)
        request = replace(request, outputs=outputs, image_size=description.preprocessing.image_size)
        network, _ = _network(source, request)
    model = Classifier.from_description(text, network)
    model_file.fill(model, state, str(source.file))
    return model.eval()


def _from_our_checkpoint(checkpoint: Any, source: Source, request: networks.Request) -> Classifier:
    """The model alone, so that it takes neither the method's class nor its guide."""
    saved, state = checkpoints.entry(checkpoint), weights.Place("", checkpoint["state_dict"], "model.").weights
    model = _described(saved["classifier"], state, source, request)
    if saved["format_version"] == 1:  # only its arguments say which classes are absent
        model.absent = Method(model, prior=checkpoint["hyper_parameters"].get("prior", "estimate")).model.absent
    return model


def _refuse_changes(model: Classifier, origin: object, classes: list[str] | None, settings: dict[str, Any]) -> None:
    if classes and classes != model.classes:
        raise ValueError(f"{origin} has other classes of its own. Leave out --classes; --keep can rename them.")
    for name, value in settings.items():
        read = per_channel if name in ("mean", "std") else checked_size if name in ("image_size", "resize") else None
        if (own := getattr(model.preprocessing, name)) != (read(name, value) if read else value):
            raise ValueError(f"{origin} has a {name.replace('_', ' ')} of its own, {own}. Leave out `{name}`.")


def _classes(words: list[str] | None) -> list[str] | None:
    """JSON may also map names to numbers, as `class_to_idx` does, or numbers to names, as `id2label` does."""
    if not words:
        return None
    found = entries(words)
    if isinstance(found, Mapping):
        by_name = all(isinstance(it, int) for it in found.values())
        names = {str(number): name for name, number in found.items()} if by_name else found
        if len(names) != len(found) or names.keys() != set(map(str, range(len(found)))):
            raise ValueError(f"{words[0]} must list the classes, or number them from 0 with no gap.")
        found = [names[str(number)] for number in range(len(names))]
    elif found == words and len(words) == 1:
        if "," not in words[0]:
            raise FileNotFoundError(f"There is no file {words[0]}. --classes takes a file, or two or more names.")
        found = [name.strip() for name in words[0].split(",")]
    return numbered(found)


def _kept(words: list[str]) -> Any:
    """A list of names; or a mapping, if any is written NEW=OLD."""
    found = entries(words)
    if isinstance(found, Mapping) or not any("=" in str(entry) for entry in found):
        return found
    groups: dict[str, list[str]] = {}
    for entry in found:
        new, _, old = entry.partition("=")
        groups.setdefault(new.strip(), []).append(old.strip() or new.strip())
    return groups
