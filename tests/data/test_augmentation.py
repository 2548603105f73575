"""A Dataset that augments, that has prepared the model's input, or whose one class is no class."""

import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from sfda_lightning import adapt, predict
from sfda_lightning.data import DatasetDataModule, as_datamodule
from sfda_lightning.reporting import read_predictions
from sfda_lightning.testing.toys import SIZE, toy_images, toy_model
from tests.data.helpers import everything

QUIET = {"trainer_options": {"accelerator": "cpu", "enable_progress_bar": False}}
AUGMENTING = [T.RandomResizedCrop(SIZE), T.RandomHorizontalFlip(), T.ColorJitter(0.4, hue=0.5), T.ToTensor()]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "photos/unlabelled").mkdir(parents=True)
    for number, image in enumerate(toy_images(12)[0]):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"photos/unlabelled/{number:02}.png")
    return tmp_path / "photos"


def pixels(source, **options):
    (data := DatasetDataModule(source, labels=False, **options)).bind(toy_model())
    return everything(data).images


@pytest.mark.parametrize(
    "transform",
    [
        T.Compose(AUGMENTING),
        T.RandomRotation(30),
        v2.Compose([v2.ToImage(), v2.RandomApply([v2.Grayscale(3)], 0.01), v2.RandomCrop(SIZE), v2.RandAugment()]),
        T.Compose([T.ToTensor(), nn.Sequential(T.GaussianBlur(3), T.RandomErasing())]),
        create_transform(SIZE, is_training=True, auto_augment="rand-m9", re_prob=0.25, mean=(0,) * 3, std=(1,) * 3),
    ],
)
def test_visible_augmentation_is_left_out_of_a_copy(transform, root, caplog):
    dataset, written = ImageFolder(root, transform), repr(transform)
    loader = DataLoader(Subset(ConcatDataset([dataset]), range(12)))
    assert torch.equal(pixels(loader), pixels(ImageFolder(root)))
    assert "read without" in caplog.text
    assert (dataset.transform, repr(transform)) == (transform, written)


def test_a_wrapper_of_ones_own_may_hold_the_steps_under_any_name(root):
    class Wrapper(Subset):
        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def __getitem__(self, index):
            return self.steps(self.dataset[index][0])

        __getitems__ = None

    wrapper = Wrapper(ImageFolder(root), range(12))
    wrapper.steps = T.Compose(AUGMENTING)
    assert torch.equal(pixels(wrapper), pixels(ImageFolder(root)))


def test_steps_that_are_meant_stay(root):
    plain = pixels(ImageFolder(root))
    fixed = T.Compose([T.RandomInvert(p=1), T.RandomRotation((180, 180)), T.ColorJitter(0.4)])
    assert torch.equal(pixels(ImageFolder(root, fixed)), 255 - plain.flip(2, 3))
    drawn = pixels(dataset := ImageFolder(root, T.ColorJitter(0.4)), keep_random=True)
    assert torch.equal(drawn, pixels(dataset, keep_random=True))
    assert not torch.equal(drawn, plain)


@pytest.mark.parametrize("count", [1, 12])
def test_hidden_augmentation_is_refused(count, root):
    dataset = Subset(ImageFolder(root, lambda image: T.RandomHorizontalFlip()(image)), range(count))
    with pytest.raises(ValueError, match="Remove the random augmentation"):
        as_datamodule(dataset)
    assert as_datamodule(dataset, keep_random=True).num_images == count


def test_adapt_reads_an_augmenting_image_folder_of_one_dummy_class_as_it_reads_the_path(root, tmp_path):
    for name, images in {"path": root, "dataset": ImageFolder(root, T.Compose(AUGMENTING))}.items():
        adapt(toy_model(), images, tmp_path / name, guide=None, epochs=1, **QUIET)
    first, second = (read_predictions(tmp_path / name / "predictions.csv") for name in ("path", "dataset"))
    assert [(row.name, row.confidence) for row in first] == [(row.name, row.confidence) for row in second]


def test_floats_of_the_models_size_are_its_input_and_8_bit_images_are_as_files(tmp_path):
    model, images = toy_model(), toy_images(6, noise=0.5)[0][..., :SIZE, :SIZE]
    normalised = T.Normalize(model.preprocessing.mean, model.preprocessing.std)(images / 255)
    predict(model, [{"pixel_values": image} for image in normalised], tmp_path / "rows.csv", **QUIET)
    confidences = [row.confidence for row in read_predictions(tmp_path / "rows.csv")]
    assert confidences == pytest.approx(model(images / 255).softmax(1).amax(1).tolist(), abs=1e-3)
    assert torch.equal(pixels(images / 255)[..., 1:-1, 1:-1], images)
    assert not torch.equal(pixels(images)[..., 1:-1, 1:-1], images)
