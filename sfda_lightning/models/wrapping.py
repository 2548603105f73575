"""Finding out, by running it, how a network trained elsewhere comes apart and whether a library can rebuild it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.models import adapters, configs, headless, layers, libraries
from sfda_lightning.models.architecture import CUSTOM, MERGED, Architecture
from sfda_lightning.models.model_file import Description
from sfda_lightning.models.preprocessing import Preprocessing

TOLERANCE = 1e-4  # of the largest logit


def take_apart(
    module: nn.Module, classes: Sequence[str] | None, processor: Any, weights: Any, settings: configs.Settings
) -> tuple[nn.Module, nn.Module, Description]:
    """The encoder and head of a copy of `module`, which together give its logits, and their description."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        network = adapters.merged(headless.private_copy(module))
        preprocessing = configs.preprocessing_of(network, processor, weights, settings)
        probe = _probe(preprocessing)
        logits, head_name = _trace(network, probe)
        classes = configs.classes_of(network, classes, logits.shape[1])
        size_is_from_config = processor is None and weights is None and settings["image_size"] is None
        if size_is_from_config and configs.size_is_inherited(network, len(classes), preprocessing.image_size):
            _refuse_guessed_size(network, preprocessing.image_size)
        if had_adapters := adapters.has_adapters(module):
            _refuse_changed_by_merging(module, probe, logits)
        candidates = list(libraries.candidates(network, network.get_submodule(head_name), preprocessing.image_size))
        encoder, head = headless.split(network, head_name)
        plain = Architecture(CUSTOM, type(network).__name__, {MERGED: True} if had_adapters else {}, head=head_name)
        custom = _verified(plain, encoder, head, probe, logits)
        named = (replace(custom, library=library, name=name, options=options) for library, name, options in candidates)
        architecture = next((each for each in named if _rebuilds(each, encoder, head, probe, len(classes))), custom)
    return encoder, head, Description(architecture, classes, preprocessing, weights_tag=None)


def _probe(preprocessing: Preprocessing) -> Tensor:
    size = preprocessing.image_size
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    return (images - torch.tensor(preprocessing.mean).view(3, 1, 1)) / torch.tensor(preprocessing.std).view(3, 1, 1)


@torch.no_grad()
def _trace(network: nn.Module, probe: Tensor) -> tuple[Tensor, str]:
    """The logits, and the name of the linear layer that made them."""
    calls: list[tuple[str, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda _layer, _inputs, output, name=name: calls.append((name, output.clone())))
        for name, layer in network.named_modules()
        if name and isinstance(layer, nn.Linear | layers.WeightNormLinear)
    ]
    try:
        output = network(probe.clone())
    except Exception as error:
        raise ValueError(
            f"{type(network).__name__} failed on a batch of RGB images of shape {tuple(probe.shape)}: {error} "
            "If it takes another size, pass image_size=."
        ) from error
    for hook in hooks:
        hook.remove()
    logits = headless.main_output(output)
    if logits.ndim != 2 or len(logits) != len(probe):
        raise ValueError(f"Expected one row of logits for each of {len(probe)} images, but got {tuple(logits.shape)}.")
    if not logits.isfinite().all():
        raise ValueError(f"{type(network).__name__} gives logits that are not finite. Check its weights, mean and std.")
    for name, result in reversed(calls):
        if _close(result, logits):
            return logits, name
    raise ValueError(
        f"The output of {type(network).__name__} is not that of an nn.Linear. If it ends in a softmax, a sigmoid or a "
        "scaling, wrap it without that. A convolution as the head, or the mean of two heads, cannot be wrapped."
    )


@torch.no_grad()
def _refuse_guessed_size(network: nn.Module, size: int) -> None:
    """Raise if the network takes another size too. Its config does not tell: DINOv2's names a size and takes any."""
    for other in (size // 2, size * 2):  # half may be too small, or no multiple of a patch
        trial = headless.private_copy(network)  # Swin keeps the windows that it shrinks for a small image
        try:
            trial(torch.zeros(1, 3, other, other))
        except Exception:
            continue
        raise ValueError(
            f"{type(network).__name__} has a new head, and nothing records the image size that it was fine-tuned at. "
            f"Pass that as image_size=. Its pretraining used image_size={size}."
        )


@torch.no_grad()
def _refuse_changed_by_merging(module: nn.Module, probe: Tensor, logits: Tensor) -> None:
    if not _close(logits, headless.main_output(headless.private_copy(module)(probe.clone()))):
        raise ValueError(
            f"Merging this network's peft adapters changes its logits, as when one is off. {adapters.ADVICE}"
        )


def _verified(plain: Architecture, encoder: nn.Module, head: nn.Module, probe: Tensor, logits: Tensor) -> Architecture:
    """The fastest layout in which encoder and head give the logits."""
    failure = None
    for channels_last in (True, False) if layers.is_convolutional(encoder) else (False,):
        architecture = replace(plain, channels_last=channels_last)
        architecture.arrange(encoder)
        try:
            with torch.enable_grad():
                ours = head(encoder(probe.clone(memory_format=architecture.memory_format)))
                ours.sum().backward()
        except Exception as error:  # such as `.view` on a channels-last tensor
            failure = error
            continue
        if _close(ours.detach(), logits):
            if all(weight.grad is None for weight in encoder.parameters()):
                raise ValueError(
                    f"No layer of {plain.name} before its last gets a gradient, so nothing could adapt. "
                    "Remove any torch.no_grad() or detach() from its forward."
                )
            encoder.zero_grad()
            head.zero_grad()
            return architecture
    raise ValueError(
        f"{plain.name} gives other logits when split at its last linear layer, {plain.head!r}. Its forward must call "
        "that layer once, return the result as it is, and draw no random numbers in eval mode."
    ) from failure


@torch.no_grad()
def _rebuilds(architecture: Architecture, encoder: nn.Module, head: nn.Module, probe: Tensor, classes: int) -> bool:
    probe = probe.contiguous(memory_format=architecture.memory_format)
    try:
        new_encoder, _, new_head = architecture.build(classes)
        architecture.arrange(new_encoder.eval())
        new_encoder.load_state_dict(encoder.state_dict())
        new_head.load_state_dict(head.state_dict())
        features = new_encoder(probe)
    except Exception:  # whatever the library makes of a wrong guess
        return False
    return (
        new_encoder.state_dict().keys() == encoder.state_dict().keys()
        and torch.equal(features, encoder(probe))
        and torch.equal(new_head(features), head(features))
    )


def _close(ours: Tensor, logits: Tensor) -> bool:
    return ours.shape == logits.shape and bool((ours - logits).abs().max() <= TOLERANCE * logits.abs().max())
