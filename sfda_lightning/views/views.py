"""The three views that methods ask for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import center_crop

from sfda_lightning.models.preprocessing import Size, shape_of
from sfda_lightning.views.crops import random_boxes, random_crop, random_cutout, random_flip, resized_crop
from sfda_lightning.views.randaugment import MAX_MAGNITUDE, rand_augment


@dataclass(frozen=True)
class Views:
    """How a batch becomes its test, weak and strong views. Subclass it to bring your own.

    Each view takes uint8 B x 3 x H x W images on any device and leaves them as they are. It returns float32 in 0..1,
    channels-last, at `size`: a side, or (height, width). Every image gets its own draw from torch's global CPU
    generator.

    Args:
        flip: Mirror half of the weak and strong views. Only for classes that a mirror leaves as they are.
        min_area: The smallest share of an image's area that the strong crop keeps.
        operations: How many RandAugment operations each strong view gets.
        magnitude: Their strength, from 0 to 30.
        cutout: The side, in pixels, of a black square put on half of the strong views. 0 for none.
    """

    flip: bool = False
    min_area: float = 0.2
    operations: int = 2
    magnitude: int = 9
    cutout: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.flip, bool):
            raise ValueError(f"flip must be True or False, not {self.flip!r}.")
        if not (isinstance(self.min_area, int | float) and 0 < self.min_area <= 1):
            raise ValueError(f"min_area is a share of the image, above 0 and at most 1, not {self.min_area!r}.")
        for name in ("operations", "magnitude", "cutout"):
            value = getattr(self, name)
            if type(value) is not int or value < 0:
                raise ValueError(f"{name} must be an int, 0 or more, not {value!r}.")
        if self.magnitude > MAX_MAGNITUDE:
            raise ValueError(f"magnitude must be at most {MAX_MAGNITUDE}, not {self.magnitude}.")

    def test(self, images: Tensor, size: Size) -> Tensor:
        """The centre crop."""
        _check_batch(images, size)
        return _to_float(center_crop(images, list(shape_of(size))))

    def weak(self, images: Tensor, size: Size) -> Tensor:
        """A random crop, and the flip."""
        _check_batch(images, size)
        crops = random_crop(_off_mps(images), size)
        return _to_float((random_flip(crops) if self.flip else crops).to(images.device))

    def strong(self, images: Tensor, size: Size) -> Tensor:
        """A random resized crop and the flip, then RandAugment and the cutout."""
        _check_batch(images, size)
        if self.cutout >= min(shape_of(size)):
            raise ValueError(f"A cutout of {self.cutout} pixels would span a view of size {size}. Lower cutout.")
        boxes = random_boxes(len(images), (images.shape[2], images.shape[3]), self.min_area)
        crops = resized_crop(_off_mps(images), *boxes, size)
        if self.flip:
            crops = random_flip(crops)
        crops = rand_augment(crops, self.operations, self.magnitude)
        if self.cutout:
            crops = random_cutout(crops, self.cutout)
        return _to_float(crops.to(images.device))


def per_image(transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply a torchvision-style transform to each image with its own draw, and return the batch as a view.

    Given a whole batch, torchvision draws once for all of it. The transform gets a copy of each uint8 image, and
    returns uint8, or floats in 0..1.
    """
    return _to_float(torch.stack([transform(image.clone()) for image in images]))


def _off_mps(images: Tensor) -> Tensor:
    """A Mac's GPU shares the CPU's memory, and in older versions of torch it lacks operations that the crops use."""
    return images.cpu() if images.is_mps else images


def _to_float(images: Tensor) -> Tensor:
    values = images.to(torch.float32, memory_format=torch.channels_last)
    return values.div_(255) if images.dtype == torch.uint8 else values


def _check_batch(images: Tensor, size: Size) -> None:
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
        raise ValueError(f"Views need uint8 images of B x 3 x H x W, not {images.dtype} of {tuple(images.shape)}.")
    if not all(0 < side <= full for side, full in zip(shape_of(size), images.shape[2:], strict=True)):
        raise ValueError(f"Cannot crop {size} pixels from images of {tuple(images.shape[2:])}. Load them larger.")
