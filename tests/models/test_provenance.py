"""The pretraining's image size never stands in for the fine-tuning's."""

import json

import peft
import pytest
import timm
import transformers
from timm.models._hub import save_for_hf
from torch import nn
from torchvision.models import ResNet18_Weights
from transformers import AutoModelForImageClassification

from sfda_lightning.models import Classifier

TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def size_of(network, count=3, **arguments):
    classes = [f"class {index}" for index in range(count)]
    return Classifier.wrap(network, classes, **arguments).preprocessing.image_size


def assert_asks(network, hint, count=3):
    with pytest.raises(ValueError, match=f"new head.*pretraining used image_size={hint}"):
        size_of(network, count)
    assert size_of(network, count, image_size=48) == 48


def test_a_timm_network_with_its_own_head_needs_no_size():
    assert size_of(timm.create_model("test_resnet"), 1000) == 160


def test_however_a_timm_network_got_its_new_head():
    made, reset, replaced = (timm.create_model("test_resnet", num_classes=count) for count in (3, 1000, 1000))
    reset.reset_classifier(3)
    replaced.fc = nn.Linear(replaced.num_features, 3)
    lora = peft.get_peft_model(
        timm.create_model("test_resnet", num_classes=3), peft.LoraConfig(target_modules=["conv2"])
    )
    for network in (made, reset, replaced, nn.DataParallel(made), lora):
        assert_asks(network, 160)
    assert size_of(made, weights=ResNet18_Weights.IMAGENET1K_V1) == 224


def test_a_vit_needs_no_size_if_it_takes_only_one_or_was_built_for_one():
    assert size_of(timm.create_model("test_vit", num_classes=3, dynamic_img_size=False)) == 160
    assert size_of(timm.create_model("test_vit", num_classes=3, dynamic_img_size=True, img_size=32)) == 32
    assert_asks(timm.create_model("test_vit", num_classes=3, dynamic_img_size=True), 160)


def save(network, folder):
    save_for_hf(network, folder, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    config.pop("model_args", None)  # transformers would pass its `num_classes` twice
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load_with_timm(folder):
    pytest.importorskip("timm", minversion="1.0.16", reason="This timm cannot load from a folder.")
    return timm.create_model(f"local-dir:{folder}")


@pytest.mark.parametrize("load", [load_with_timm, AutoModelForImageClassification.from_pretrained])
def test_a_config_that_timm_saved_after_fine_tuning(tmp_path, load):
    network = timm.create_model("test_resnet", num_classes=3)
    assert_asks(load(save(network, tmp_path / "inherited")), 160)
    network.pretrained_cfg["input_size"] = (3, 64, 64)
    assert size_of(load(save(network, tmp_path / "stated"))) == 64


def test_transformers_shell_around_a_timm_network(tmp_path):
    save(timm.create_model("test_resnet"), tmp_path)
    assert size_of(fine_tuned(tmp_path), 1000) == 160
    assert_asks(fine_tuned(tmp_path, num_labels=3), 160)


def publish(network, folder):
    network.save_pretrained(folder)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(folder)
    return processor


def fine_tuned(folder, **labels):
    return AutoModelForImageClassification.from_pretrained(folder, ignore_mismatched_sizes=True, **labels)


def test_a_base_models_processor_is_not_taken_for_a_new_head(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "day", 1: "night"})
    processor = publish(transformers.ResNetForImageClassification(config), tmp_path)
    assert size_of(fine_tuned(tmp_path), 2) == 32
    assert_asks(fine_tuned(tmp_path, num_labels=3), 32)
    assert_asks(fine_tuned(tmp_path, id2label={0: "cat", 1: "dog"}), 32, count=2)
    replaced = fine_tuned(tmp_path)
    replaced.classifier[1] = nn.Linear(8, 3)
    assert_asks(replaced, 32)
    assert size_of(replaced, processor=processor) == 32


def test_two_classes_on_a_bare_backbone(tmp_path):
    publish(transformers.Dinov2Model(transformers.Dinov2Config(**TRANSFORMER)), tmp_path)
    assert_asks(fine_tuned(tmp_path), 32, count=2)


def test_a_hugging_face_vit_takes_one_size(tmp_path):
    publish(transformers.ViTModel(transformers.ViTConfig(**TRANSFORMER, intermediate_size=8)), tmp_path)
    assert size_of(fine_tuned(tmp_path, num_labels=3)) == 32
