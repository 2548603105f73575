import copy
import sys

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from sfda_lightning.models import Classifier, adapters

CLASSES = ["cat", "dog", "owl"]
SETTINGS = {"image_size": 32, "mean": (0, 0, 0), "std": (1, 1, 1)}
IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(1))


def vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, num_labels=3)
    return transformers.ViTForImageClassification(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    return transformers.ResNetForImageClassification(config)


def own():
    return nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))


def lora(targets=r".*(query|q_proj|convolution)", **options):
    return peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)


def shell(base=vit, **options):
    return peft.get_peft_model(base(), lora(**options))


def for_inference(folder):
    shell(modules_to_save=["classifier"]).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(vit(), folder)


def added(_):
    network = vit()
    network.add_adapter(lora(modules_to_save=["classifier"]))
    return network


def loaded(folder):
    shell(modules_to_save=["classifier"]).save_pretrained(folder)
    network = vit()
    network.load_adapter(str(folder))
    return network


NETWORKS = {
    "lora": lambda _: shell(modules_to_save=["classifier"]),
    "dora": lambda _: shell(use_dora=True),
    "lora on the head": lambda _: shell(targets=["classifier"]),
    "batchnorm": lambda _: shell(resnet),
    "for inference": for_inference,
    "add_adapter": added,
    "load_adapter": loaded,
}


def adapted(network):
    model = Classifier.wrap(network, CLASSES, **SETTINGS)
    assert all(weight.requires_grad for weight in model.parameters())
    F.cross_entropy(model.train()(IMAGES), torch.tensor([0, 1, 2, 0])).backward()
    torch.optim.SGD(model.encoder.parameters(), lr=0.5).step()
    return model.eval()


@pytest.mark.parametrize("kind", NETWORKS)
def test_what_is_saved_the_usual_way_has_the_adapted_logits(kind, tmp_path):
    torch.manual_seed(0)
    network = NETWORKS[kind](tmp_path / "adapter").eval()
    before = network(IMAGES).logits
    torch.testing.assert_close(Classifier.wrap(network, CLASSES, **SETTINGS)(IMAGES), before)
    model = adapted(network)
    assert not torch.allclose(model(IMAGES), before, atol=1e-3)
    assert torch.equal(network(IMAGES).logits, before)

    model.unwrap().save_pretrained(tmp_path / "adapted")
    again = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "adapted")
    torch.testing.assert_close(again(IMAGES).logits, model(IMAGES))
    model.save(tmp_path / "model")
    for module in (None, network):
        assert torch.equal(Classifier.load(tmp_path / "model", module)(IMAGES), model(IMAGES))


@pytest.mark.parametrize(
    "make",
    [
        lambda: shell(own, targets=["0"]),
        lambda: peft.inject_adapter_in_model(lora(["0"]), own()),
        lambda: nn.Sequential(shell(own, targets=["0"])),
    ],
)
def test_in_an_own_class(make, tmp_path):
    model = adapted(make())
    assert not adapters.has_adapters(model.unwrap())
    model.save(tmp_path / "model")
    for module in (make(), model.unwrap()):
        assert torch.equal(Classifier.load(tmp_path / "model", module)(IMAGES), model(IMAGES))


def test_a_file_with_unmerged_adapters_opens_and_unwraps_merged(tmp_path, monkeypatch):
    network = shell(modules_to_save=["classifier"])
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "has_adapters", lambda _: False)
        model = adapted(network)
    model.save(tmp_path / "model")
    unwrapped = Classifier.load(tmp_path / "model", network).unwrap()
    assert type(unwrapped) is transformers.ViTForImageClassification
    torch.testing.assert_close(unwrapped(IMAGES).logits, model(IMAGES))


def test_adapters_that_cannot_be_merged_are_refused(monkeypatch):
    network = shell(own, targets=["0"])
    switched_off = copy.deepcopy(network)
    switched_off.base_model.disable_adapter_layers()
    with pytest.raises(ValueError, match="peft adapters changes its logits"):
        Classifier.wrap(switched_off, CLASSES, **SETTINGS)
    monkeypatch.delattr(peft.tuners.lora.Conv2d.__base__, "merge")
    with pytest.raises(ValueError, match="peft adapters cannot be merged"):
        Classifier.wrap(network, CLASSES, **SETTINGS)


def test_peft_is_not_needed(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "peft"]:
        monkeypatch.setitem(sys.modules, name, None)
    Classifier.wrap(own(), CLASSES, **SETTINGS).unwrap()
