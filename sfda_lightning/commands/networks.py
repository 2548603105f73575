"""Building the network that MODEL names: one of timm, torchvision or Hugging Face, or of the user's own code."""

import difflib
import json
import logging
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torchvision
from torch import nn

from sfda_lightning.commands.output import quiet_transformers
from sfda_lightning.data.names import examples
from sfda_lightning.models.libraries import timm_config
from sfda_lightning.models.preprocessing import Size
from sfda_lightning.target.guides import HUB_TIMEOUT

OWN_CODE = re.compile(r"(.+\.py|[\w.]{2,}):([\w.]+)")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """How to build a network. Unless it is `pretrained`, its weights are filled in afterwards."""

    pretrained: bool
    outputs: int | None = None
    image_size: Size | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def head(self) -> dict[str, int]:
        """A pretrained network keeps its head: given another count, the libraries would draw a random one."""
        return {"num_classes": self.outputs} if self.outputs and not self.pretrained else {}


def library_of(name: str) -> str | None:
    """The library that has a network of this name, with this tag if it has one."""
    import timm

    network, _, tag = name.partition(".")
    in_timm = timm.is_model(network) and (not tag or name in timm.list_pretrained(f"{network}.*"))
    in_torchvision = network in _torchvision_names() and (not tag or tag in _torchvision_tags(network))
    if in_timm and in_torchvision:
        raise ValueError(f"Two libraries have a {name}, and they differ. Write timm/{name} or torchvision/{name}.")
    return "timm" if in_timm else "torchvision" if in_torchvision else None


def from_timm(name: str, request: Request) -> nn.Module:
    import timm

    options: dict[str, Any] = request.head
    if not name.startswith("hf-hub:"):
        network, _, tag = name.partition(".")
        if not timm.is_model(network):
            _refuse_unknown("timm", network, timm.list_models())
        if tag:
            _refuse_unknown("timm", name, list(timm.models.get_arch_pretrained_cfgs(network)))
        if request.image_size and timm_config(name).fixed_input_size:
            options["img_size"] = request.image_size
    with _building(f"timm/{name}"):
        return timm.create_model(name, pretrained=request.pretrained, **options | request.arguments)


def timm_folder_config(folder: Path) -> dict[str, Any] | None:
    """The config of a folder that timm saved for the hub. One that transformers saved has a `model_type`."""
    with suppress(OSError, ValueError):
        config = json.loads((folder / "config.json").read_bytes())
        if "architecture" in config and "pretrained_cfg" in config and "model_type" not in config:
            return config
    return None


def from_timm_folder(folder: str, request: Request) -> nn.Module:
    """Built by timm and not in transformers' shell, so that our model file can build it again."""
    config: Any = timm_folder_config(Path(folder))
    own = config["pretrained_cfg"] | {key: config[key] for key in ("num_classes", "label_names") if key in config}
    options = config.get("model_args", {}) | {"pretrained_cfg": own, "num_classes": own.get("num_classes")}
    return from_timm(config["architecture"], replace(request, arguments=options | request.arguments))


def from_torchvision(name: str, request: Request) -> tuple[nn.Module, Any]:
    """The network, and the published weights whose preprocessing applies, if any do."""
    name, _, tag = name.lower().partition(".")
    _refuse_unknown("torchvision", name, _torchvision_names())
    tags, published = _torchvision_tags(name), None
    if tag or request.pretrained:
        _refuse_unknown(f"torchvision/{name}", tag.upper() or "DEFAULT", list(tags))
        published = tags[tag.upper() or "DEFAULT"]
    options: dict[str, Any] = request.head | {"weights": published if request.pretrained else None}
    if name in ("googlenet", "inception_v3") and not request.pretrained:
        options |= {"init_weights": False, "transform_input": bool(published)}  # as their published weights set it
    with _building(f"torchvision/{name}"):
        return torchvision.models.get_model(name, **options | request.arguments), published


def from_hugging_face(name: str, request: Request) -> nn.Module:
    import transformers

    quiet_transformers()
    where = name if Path(name).is_dir() else _on_hub_or_cached(name)
    options = {"ignore_mismatched_sizes": True, "output_loading_info": True, "trust_remote_code": False}
    head = {"num_labels": request.head["num_classes"]} if request.head else {}
    with _building(name):
        auto: Any = transformers.AutoModelForImageClassification
        network, loaded = auto.from_pretrained(where, **options | head | request.arguments)
    mismatched = [it if isinstance(it, str) else it[0] for it in loaded["mismatched_keys"]]
    if request.pretrained and (random := sorted([*loaded["missing_keys"], *mismatched])):
        raise ValueError(f"{name} is not a whole classifier: it has no weights that fit {examples(random, 3)}.")
    if request.pretrained and (unused := sorted(loaded["unexpected_keys"])):
        log.warning("%s has weights that its classifier does not use: %s.", name, examples(unused, 3))
    return network


def _on_hub_or_cached(name: str) -> str:
    """Asks the hub once, since transformers would retry for minutes."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    config = None
    try:
        config = try_to_load_from_cache(name, "config.json")
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=HUB_TIMEOUT)
    except Exception as error:  # the hub's HTTP client has errors of its own, which differ between versions
        if isinstance(config, str):
            return str(Path(config).parent)
        raise FileNotFoundError(
            f"There is no file or folder {name}, and no model of that name could be fetched from Hugging Face "
            f"({type(error).__name__})."
        ) from error
    return name


def from_own_code(name: str, request: Request) -> nn.Module:
    """Call `file.py:Name` or `package.module:Name`. Imports are found beside the file, or in the working folder."""
    module, _, attribute = name.rpartition(":")
    file = Path(module).expanduser().resolve() if module.endswith(".py") else None
    if file and not file.is_file():
        raise FileNotFoundError(f"There is no file {module}.")
    import_from(file.parent if file else Path.cwd())
    with _building(name):
        network = pkgutil.resolve_name(f"{_imported(file) if file else module}:{attribute}")(**request.arguments)
    if not isinstance(network, nn.Module):
        raise ValueError(f"{name} gave a {type(network).__name__}, not a torch.nn.Module.")
    return network


def import_from(folder: Path) -> None:
    """Let modules be found there, after the installed ones."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _imported(file: Path) -> str:
    """Import a file, and return its module's name. That is the file's own, unless another module has it."""
    found = find_spec(file.stem) if file.stem.isidentifier() else None
    name = file.stem if found and found.origin == str(file) else "sfda_model_" + re.sub(r"\W", "_", file.stem)
    spec: Any = spec_from_file_location(name, file)
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return name


@contextmanager
def _building(name: str) -> Iterator[None]:
    """Other people's code can raise anything."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        advice = " Give its arguments as --arg NAME=VALUE." if "required" in cause and "argument" in cause else ""
        raise ValueError(f"Could not build {name}: {type(error).__name__}: {cause.rstrip('.')}.{advice}") from error


def _refuse_unknown(owner: str, name: str, names: list[str]) -> None:
    if name not in names:
        nearest = difflib.get_close_matches(name, names, 1)
        raise ValueError(f"{owner} has no {name!r}." + (f" Did you mean {nearest[0]}?" if nearest else ""))


def _torchvision_names() -> list[str]:
    return torchvision.models.list_models(torchvision.models)


def _torchvision_tags(name: str) -> dict[str, Any]:
    return dict(torchvision.models.get_model_weights(name).__members__)
