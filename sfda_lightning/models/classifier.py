"""The model that every method trains."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from sfda_lightning.internals import Movable
from sfda_lightning.models import (
    headless,
    heads,
    huggingface,
    layers,
    layouts,
    libraries,
    model_file,
    names,
    onnx_export,
    shot_files,
    unwrapping,
    wrapping,
)
from sfda_lightning.models.architecture import Architecture
from sfda_lightning.models.model_file import Description, absent_names, class_names
from sfda_lightning.models.preprocessing import Preprocessing, Size, checked_size, per_channel, resize_for


class Classifier(Movable):
    """An encoder, a bottleneck and a linear head, with their class names and preprocessing.

    Make one with `from_timm`, `wrap`, `from_shot` or `load`. It maps RGB images in 0..1, at its input size, to logits.
    """

    mean: Tensor
    std: Tensor
    _offsets: Tensor
    _compile_options: dict[str, Any] | None = None
    _padded_pools: bool | None = None

    def __init__(self, encoder: nn.Module, bottleneck: nn.Module, head: nn.Module, description: Description) -> None:
        super().__init__()
        self.encoder = encoder
        self.bottleneck = bottleneck
        self.head: Any = head  # has `weight`, classes x features, and `bias`
        self.architecture = description.architecture
        self.classes = description.classes
        self.preprocessing = description.preprocessing
        self.weights_tag = description.weights_tag
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(self.preprocessing, name)).view(3, 1, 1), persistent=False)
        self.absent = description.absent
        self.channels_last = self.architecture.channels_last  # on this device
        layouts.arrange(encoder, self.channels_last)

    def on_moved(self) -> None:
        wanted = self.architecture.channels_last and layouts.allows_channels_last(self.mean.device, self._pads_pools)
        if wanted != self.channels_last:
            self.channels_last = wanted
            layouts.arrange(self.encoder, wanted)

    def _pads_pools(self) -> bool:
        if self._padded_pools is None:
            images = self.mean.new_zeros(2, 3, *self.preprocessing.crop_shape)
            self._padded_pools = layouts.pads_average_pools(self.encoder, images)
        return self._padded_pools

    @property
    def memory_format(self) -> torch.memory_format:
        """That of the convolutions and their input: channels-last where that is faster and safe."""
        return layouts.memory_format(self.channels_last)

    @property
    def absent(self) -> list[str]:
        """The classes that are never predicted. Assign a list of names; `[]` gives them all back."""
        return [self.classes[index] for index in self._absent_indices]

    @absent.setter
    def absent(self, classes: Iterable[str]) -> None:
        absent = set(absent_names(classes, self.classes))
        self._absent_indices = [index for index, name in enumerate(self.classes) if name in absent]
        with torch.inference_mode(False):  # or DDP could not write to the buffer
            offsets = self.mean.new_tensor([heads.NEVER if name in absent else 0 for name in self.classes])
        self.register_buffer("_offsets", offsets, persistent=False)

    @property
    def allowed(self) -> Tensor:
        """For each class, whether it can be predicted."""
        return self._offsets == 0

    def features(self, images: Tensor) -> Tensor:
        """What the head sees. Only the encoder runs in mixed precision."""
        self._check(images)
        normalised = (images.to(self.mean.dtype) - self.mean) / self.std
        encoded = self.encoder(normalised.contiguous(memory_format=self.memory_format))
        with torch.autocast(images.device.type, enabled=False):
            return self.bottleneck(encoded.to(self.mean.dtype))

    def classify(self, features: Tensor) -> Tensor:
        """Logits for features, never in mixed precision. Those of absent classes are lowered by 10,000."""
        with torch.autocast(features.device.type, enabled=False):
            logits = self.head(features.to(self.mean.dtype))
            return logits + self._offsets if self._absent_indices else logits

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.features(images))

    def compile(self, **options: Any) -> None:
        """`torch.compile` the encoder in place. Copies, such as a method's and its teacher's, are compiled too."""
        self._compile_options = options
        self.encoder.compile(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update(headless.computed_tensors(self))
        memo[id(self)] = new = type(self).__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._compile_options is not None:  # torch drops the compiled call from a copy
            self.encoder.compile(**self._compile_options)

    def _check(self, images: Tensor) -> None:
        height, width = self.preprocessing.crop_shape
        if not images.is_floating_point():
            raise TypeError(f"The model takes float images in 0..1, not {images.dtype}. Divide 8-bit images by 255.")
        if images.shape[1:] != (3, height, width):
            raise ValueError(
                f"The model takes a batch of RGB images of shape (B, 3, {height}, {width}), not "
                f"{tuple(images.shape)}. Resize and crop them as model.preprocessing says."
            )

    @classmethod
    def from_timm(
        cls,
        name: str,
        classes: Sequence[str],
        image_size: Size | None = None,
        pretrained: bool = True,
        *,
        bottleneck: int = 256,
        wide_neck: bool = False,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        **options: Any,
    ) -> Self:
        """A timm backbone with a new bottleneck and a weight-normalised head.

        Size, mean and deviation default to the backbone's own. `wide_neck` adds the two 1024-wide layers of CRCo's ViT.
        `options` go to timm: `global_pool`, `drop_rate`, `drop_path_rate`.
        """
        classes = class_names(classes)
        config = libraries.timm_config(name)
        size = checked_size("image_size", config.input_size[1:] if image_size is None else image_size)
        mean = per_channel("mean", config.mean if mean is None else mean)
        std = per_channel("std", config.std if std is None else std)
        preprocessing = Preprocessing(size, resize_for(size), mean, std)
        if "in_chans" in options:
            raise ValueError("A new model takes RGB. For a network with one channel, use Classifier.wrap.")
        if config.tag:  # timm's default tag may change
            name = f"{config.architecture}.{config.tag}"
        options |= {"num_classes": 0} | ({"img_size": size} if config.fixed_input_size else {})
        backbone = libraries.timm_network(name, options, pretrained)
        architecture = Architecture("timm", name, options, layers.is_convolutional(backbone), bottleneck, wide_neck)
        description = Description(architecture, classes, preprocessing, name if pretrained else None)
        return cls(backbone, *architecture.top(backbone, len(classes)), description)

    @classmethod
    def wrap(
        cls,
        module: nn.Module,
        classes: Sequence[str] | None = None,
        *,
        processor: Any = None,
        weights: Any = None,
        image_size: Size | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        resize: Size | None = None,
        keep_aspect: bool | None = None,
        interpolation: str | None = None,
    ) -> Self:
        """A copy of a trained network, with the same logits, on the CPU and in eval mode.

        Preprocessing comes from timm's config, a Hugging Face `processor` or torchvision's `weights`, by default a
        stock model's own; the later arguments override it. `classes` default to the model's own names, or ImageNet's.
        A network with a new head needs `image_size`, unless it takes only one. peft's adapters are merged.
        """
        if isinstance(module, Classifier):
            raise TypeError("This is a Classifier already. Use it as it is.")
        settings = {"image_size": image_size, "resize": resize, "keep_aspect": keep_aspect}
        pixels = {"mean": mean, "std": std, "interpolation": interpolation}
        encoder, head, description = wrapping.take_apart(module, classes, processor, weights, settings | pixels)
        return cls(encoder, nn.Identity(), head, description).eval()

    @classmethod
    def from_shot(cls, folder: str | os.PathLike[str], classes: Sequence[str], image_size: Size = 224) -> Self:
        """The model in a folder with SHOT's `source_F.pt`, `source_B.pt` and `source_C.pt`, in eval mode."""
        architecture, count, weights = shot_files.read(folder)
        preprocessing = Preprocessing(image_size, resize_for(image_size), *shot_files.NORMALISATION)
        description = Description(architecture, class_names(names.numbered(classes), count), preprocessing, None)
        model = cls.from_description(description.to_json())
        shot_files.refuse_unused(folder, {key: weights[key] for key in weights.keys() - model.state_dict().keys()})
        model_file.fill(model, weights, folder)
        return model.eval()

    def keep(self, classes: names.Wanted) -> Self:
        """A copy with only these classes, in this order: a list of names, or a mapping from new names to old ones.

        A new name may stand for a list of old ones. Its probability is then the sum of theirs.
        """
        kept, chosen = names.chosen(classes, self.classes)
        layout, allowed = self.architecture, self.allowed.tolist()
        absent = [name for name, group in zip(kept, chosen, strict=True) if not any(allowed[at] for at in group)]
        chosen = [[at for at in group if allowed[at]] or group for group in chosen]
        before = layout.groups(len(self.classes))
        groups = [[row for at in group for row in before[at]] for group in chosen]
        model = copy.deepcopy(self)
        if chosen != [[at] for at in range(len(self.classes))]:  # or else they are only renamed
            model.architecture = replace(layout, outputs=layout.outputs or len(self.classes), kept=groups)
            model.head = heads.Kept(heads.whole(model.head), groups).train(self.head.training)
        model.classes, model.absent = kept, absent
        return model

    def describe(self) -> str:
        """Everything but the weights, as JSON."""
        classes = class_names(self.classes)
        return Description(self.architecture, classes, self.preprocessing, self.weights_tag, self.absent).to_json()

    @classmethod
    def from_description(cls, text: str, module: nn.Module | None = None) -> Self:
        """An untrained model of the shape that `describe` gave. It downloads nothing, and keeps the random state."""
        description = Description.from_json(text)
        with torch.random.fork_rng(devices=[]):
            return cls(*description.architecture.build(len(description.classes), module), description)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the description to one safetensors file, atomically."""
        model_file.write(path, self.describe(), self.state_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], module: nn.Module | None = None) -> Self:
        """Read a saved model, on the CPU and in eval mode. For a class of your own, a copy of `module` is filled."""
        description, weights = model_file.read(path)
        model = cls.from_description(description, module)
        model_file.fill(model, weights, path)
        return model.eval()

    def unwrap(self) -> nn.Module:
        """A copy of a wrapped network in its original class, with the present weights. It takes normalised images."""
        if not isinstance(self.encoder, headless.Headless):
            raise ValueError("Only a model from Classifier.wrap has an original class. Use save or export_onnx.")
        return unwrapping.unwrap(self.encoder, self.head, self.architecture, self.classes, self._offsets)

    def export_huggingface(self, folder: str | os.PathLike[str]) -> None:
        """Write a model wrapped from transformers, with its preprocessing, to a new folder for its `pipeline`."""
        huggingface.export(self, folder)

    def export_shot(self, folder: str | os.PathLike[str]) -> None:
        """Write a ResNet or VGG from `from_shot` or `from_timm` as SHOT's three files. It overwrites none."""
        layout = self.architecture
        if layout.head or layout.wide_neck or layout.name.partition(".")[0] not in shot_files.BACKBONES:
            raise ValueError("SHOT's files hold only a plain ResNet or VGG with a bottleneck. Use save or export_onnx.")
        normalisation = self.preprocessing.mean, self.preprocessing.std
        if normalisation != shot_files.NORMALISATION or layout.options.get("global_pool", "avg") != "avg":
            raise ValueError(
                "SHOT's files are read with ImageNet's mean and std and with average pooling, and this model has "
                "others. Use save or export_onnx."
            )
        rows, _, offsets = unwrapping.rows_of(self.head, layout.groups(len(self.classes)), self._offsets)
        if len(rows) > len(self.classes):
            raise ValueError("SHOT's linear head cannot hold these merged classes. Use save or export_onnx.")
        head = unwrapping.cut(heads.whole(self.head), rows, offsets)
        body = {key: value for key, value in self.state_dict().items() if not key.startswith("head.")}
        shot_files.write(folder, layout, body | head.state_dict(prefix="head."))

    def export_onnx(self, path: str | os.PathLike[str], photos: bool = False) -> None:
        """Write an ONNX model from `images` to `logits`, for any batch size and with the normalisation inside.

        It takes what this model takes or, with `photos`, 8-bit B x H x W x 3 images of any size, to resize and crop.
        """
        onnx_export.export(self, path, photos)
