"""Finding out, by running it, how a network trained elsewhere comes apart and whether a library can rebuild it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from sfda_lightning.models import adapters, configs, headless, layers, layouts, libraries, names, tracing
from sfda_lightning.models.architecture import CUSTOM, MERGED, Architecture
from sfda_lightning.models.endings import ENDINGS, main_output
from sfda_lightning.models.model_file import Description, listed_names
from sfda_lightning.models.preprocessing import Preprocessing


def take_apart(
    module: nn.Module, classes: Sequence[str] | None, processor: Any, weights: Any, settings: configs.Settings
) -> tuple[nn.Module, nn.Module, Description]:
    """The encoder and head of a copy of `module`, which together give its logits, and their description."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        network = adapters.merged(headless.private_copy(module))
        preprocessing = configs.preprocessing_of(network, processor, weights, settings)
        classes = None if classes is None else listed_names(classes)
        preprocessing, inputs, found = _trace(network, preprocessing, len(classes or ()))
        outputs, grey = found.outputs.shape[1], inputs.shape[1] == 1
        classes = names.classes_of(network, weights, classes, outputs)
        size_is_from_config = processor is None and weights is None and settings["image_size"] is None
        if size_is_from_config and configs.size_is_inherited(network, outputs, preprocessing.crop_shape):
            _refuse_guessed_size(network, inputs, preprocessing)
        if had_adapters := adapters.has_adapters(module):
            _refuse_changed_by_merging(module, inputs, found)
        options = {MERGED: True} if had_adapters else {}
        plain = Architecture(CUSTOM, type(network).__name__, options, grey=grey, outputs=1 if outputs == 1 else None)
        plain, probe = replace(plain, output_key=found.key), _probe(preprocessing)
        custom, encoder, head = _verified(_readings(plain, network, inputs, found), network, probe, found.outputs)
        candidates = libraries.candidates(network, found.layers[-1], preprocessing.image_size, grey)
        named = (replace(custom, library=library, name=name, options=options) for library, name, options in candidates)
        architecture = next((each for each in named if _rebuilds(each, encoder, head, probe, len(classes))), custom)
    encoder.train()  # empties the caches that the probe has filled
    return encoder, head, Description(architecture, classes, preprocessing, weights_tag=None)


def _probe(preprocessing: Preprocessing) -> Tensor:
    images = torch.rand(2, 3, *preprocessing.crop_shape, generator=torch.Generator().manual_seed(0))
    return (images - torch.tensor(preprocessing.mean).view(3, 1, 1)) / torch.tensor(preprocessing.std).view(3, 1, 1)


def _trace(
    network: nn.Module, preprocessing: Preprocessing, classes: int
) -> tuple[Preprocessing, Tensor, tracing.Trace]:
    """A trace in RGB or else in grey, with the preprocessing and the input that it took."""
    try:
        return preprocessing, _probe(preprocessing), tracing.trace(network, _probe(preprocessing), classes)
    except ValueError:
        # Three means for one channel are averaged, as timm's loader does.
        grey = replace(preprocessing, mean=_averaged(preprocessing.mean), std=_averaged(preprocessing.std))
        inputs = headless.grey(_probe(grey))
        try:
            return grey, inputs, tracing.trace(network, inputs, classes)
        except ValueError:
            if [first.in_channels for first in layers.convolutions(network)[:1]] == [1]:
                raise  # the failure in grey is the one that matters
        raise


def _averaged(values: tuple[float, ...]) -> tuple[float, ...]:
    return values if len(set(values)) == 1 else (fmean(values),) * 3


def _readings(plain: Architecture, network: nn.Module, inputs: Tensor, found: tracing.Trace) -> Iterator[Architecture]:
    """Ways to split the network, the simplest first."""
    ending, scales = tracing.ending_and_scales(network, inputs, found)
    is_one_layer = scales == [1] and not isinstance(network.get_submodule(found.layers[0]), nn.Conv2d)
    if is_one_layer and ending == "logits" and plain.outputs is None:
        yield replace(plain, head=found.layers[0])
    if scales is not None:
        yield replace(plain, head=found.layers, ending=ending, scales=scales)
    if ending in ("softmax", "sigmoid"):  # the encoder will have to undo it, in training too
        in_training, _ = tracing.ending_and_scales(headless.private_copy(network).train(), inputs, found)
        if in_training != ending:
            raise ValueError(f"{plain.name} ends in a {ending} only in eval mode. Wrap it without that.")
    yield replace(plain, head=found.layers, ending=ending)


def _verified(
    readings: Iterator[Architecture], network: nn.Module, probe: Tensor, outputs: Tensor
) -> tuple[Architecture, nn.Module, nn.Module]:
    """The first split whose encoder and head give the outputs, in the fastest layout in which they do."""
    failure = None
    for reading in readings:
        encoder, head = reading.split(headless.private_copy(network))
        for channels_last in (True, False) if layers.is_convolutional(encoder) else (False,):
            layouts.arrange(encoder, channels_last)
            head.requires_grad_(False)
            try:
                with torch.enable_grad():
                    logits = head(encoder(probe.clone(memory_format=layouts.memory_format(channels_last))))
            except Exception as error:  # such as `.view` on a channels-last tensor
                failure = error
                continue
            ours = logits.detach().diff() if reading.outputs == 1 else logits.detach()
            if tracing.close(ENDINGS[reading.ending or "logits"].apply(ours), outputs):
                if not logits.requires_grad:
                    raise ValueError(tracing.NO_GRADIENT.format(reading.name))
                return replace(reading, channels_last=channels_last), encoder, head.requires_grad_()
    raise ValueError(
        f"{reading.name} gives other logits when split at its last layer, {reading.last_layers[-1]!r}. Its forward "
        "must draw no random numbers in eval mode, and only call that layer."
    ) from failure


@torch.no_grad()
def _refuse_guessed_size(network: nn.Module, inputs: Tensor, preprocessing: Preprocessing) -> None:
    """Raise if the network takes another size too. Its config does not tell: DINOv2's names a size and takes any."""
    channels, height, width = inputs.shape[1:]
    for other in [(height // 2, width // 2), (height * 2, width * 2)]:  # half may be too small, or not fit a patch
        trial = headless.private_copy(network)  # Swin keeps the windows that it shrinks for a small image
        try:
            trial(torch.zeros(1, channels, *other))
        except Exception:
            continue
        raise ValueError(
            f"{type(network).__name__} has a new head, and nothing records the image size that it was fine-tuned at. "
            f"Pass that as image_size=. Its pretraining used image_size={preprocessing.image_size}."
        )


@torch.no_grad()
def _refuse_changed_by_merging(module: nn.Module, inputs: Tensor, found: tracing.Trace) -> None:
    unmerged = main_output(headless.private_copy(module)(inputs.clone()), found.key)
    if not tracing.close(found.outputs, unmerged.reshape(len(inputs), -1)):
        raise ValueError(
            f"Merging this network's peft adapters changes its logits, as when one is off. {adapters.ADVICE}"
        )


@torch.no_grad()
def _rebuilds(architecture: Architecture, encoder: nn.Module, head: nn.Module, probe: Tensor, classes: int) -> bool:
    probe = probe.contiguous(memory_format=layouts.memory_format(architecture.channels_last))
    try:
        new_encoder, _, new_head = architecture.build(classes)
        layouts.arrange(new_encoder.eval(), architecture.channels_last)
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
