import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from sfda_lightning.data.decoding import resized
from sfda_lightning.models import Classifier
from sfda_lightning.views import Views

CLASSES = ["cat", "dog", "猫"]


def test_equal_logits_at_any_batch_size(tmp_path):
    model = Classifier.from_timm("test_resnet", CLASSES, 32, pretrained=False)
    model.export_onnx(tmp_path / "model.onnx")
    assert model.training
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert b"classifier.py" not in (tmp_path / "model.onnx").read_bytes()
    runtime = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(runtime.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    for images in (torch.rand(1, 3, 32, 32), torch.rand(5, 3, 32, 32)):
        (logits,) = runtime.run(["logits"], {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), model.eval()(images))


@pytest.mark.parametrize(
    ("keep_aspect", "interpolation", "size", "resize"),
    [(False, "bilinear", (16, 4), (19, 5)), (True, "bicubic", 8, 11), (True, "bilinear", (4, 16), (7, 17))],
)
def test_photos_are_resized_and_cropped_as_for_predict(tmp_path, keep_aspect, interpolation, size, resize):
    # Each logit is one pixel, in 8-bit levels, so a crop that is off by one shows.
    network = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(192), nn.Linear(192, 192, bias=False))
    nn.init.eye_(network[2].weight)
    settings = {"image_size": size, "resize": resize, "mean": (0, 0, 0), "std": (1 / 255,) * 3}
    model = Classifier.wrap(
        network, list(map(str, range(192))), **settings, keep_aspect=keep_aspect, interpolation=interpolation
    )
    model.export_onnx(tmp_path / "model.onnx", photos=True)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    runtime = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count, height, width in [(1, 30, 47), (3, 64, 21), (2, 11, 11), (1, 5, 9), (1, 11, 40), (1, 7, 40)]:
        photos = np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)
        pixels = torch.stack([resized(Image.fromarray(photo), model.preprocessing) for photo in photos])
        expected = model(Views().test(pixels, size))
        (logits,) = runtime.run(["logits"], {"images": photos})
        # Each of the two passes may round the other way.
        torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=2.01)
