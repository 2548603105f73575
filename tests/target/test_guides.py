"""Guides, on tiny random networks. The only server is a loopback one that these tests start."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from sfda_lightning.data import read_image
from sfda_lightning.target import guides
from sfda_lightning.target.guides import GuideModel, GuideUnavailableError, ImageTextGuide, TimmGuide
from sfda_lightning.views import Views

WORDS = ["<pad>", "<unk>", "this", "is", "a", "photo", "of", ".", "red", "mug", "pen", "an", "object", "<end>"]
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_TIMM = "test_vit.r160_in1k"


def save_tiny(kind, folder):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    end = len(WORDS) - 1
    words.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", end)])
    inputs = ["input_ids"] + ["attention_mask"] * (kind == "CLIP")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_input_names=inputs
    )
    text = {"vocab_size": len(WORDS), "max_position_embeddings": 12, "bos_token_id": None, "eos_token_id": end}
    config = getattr(transformers, f"{kind}Config")(
        text_config=TOWER | text, vision_config=TOWER | {"image_size": 16, "patch_size": 8}
    )
    square = {"height": 16, "width": 16}
    sizes = {"size": {"shortest_edge": 16}, "crop_size": square} if kind == "CLIP" else {"size": square}
    images = getattr(transformers, f"{kind}ImageProcessor")(**sizes)
    torch.manual_seed(0)
    getattr(transformers, f"{kind}Model")(config).save_pretrained(folder)
    processor = transformers.VisionTextDualEncoderProcessor if kind == "CLIP" else transformers.SiglipProcessor
    processor(images, tokenizer).save_pretrained(folder)  # CLIP's own takes only its own tokenizer before version 5
    return folder


@pytest.fixture(scope="module", params=["Siglip", "CLIP"])
def folder(request, tmp_path_factory):
    return save_tiny(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def timm_weights(tmp_path_factory):
    file = tmp_path_factory.mktemp("timm") / "model.safetensors"
    save_file(timm.create_model(TINY_TIMM).state_dict(), file)
    return file


def test_a_guide_of_your_own_needs_only_to_embed():
    guide = GuideModel()
    guide.release()
    assert guide.vote(torch.ones(2, 3), ["a", "b"]) is None
    assert guide.describe() == {}


def test_votes_are_the_models_own_logits(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(guides, "PROMPTS", ("a photo of {}.",))
    monkeypatch.setattr(guides, "GENERIC", ("an object", "this"))
    image = Image.fromarray(torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy())
    image.save(tmp_path / "image.png")
    guide = ImageTextGuide(folder)
    pixels = Views().test(read_image(tmp_path / "image.png", guide.preprocessing)[None], 16)
    votes = guide.vote(guide.embed(pixels), ["Red_Mug", "pen"])

    captions = [f"a photo of {name}." for name in ("red mug", "pen", "an object", "this")]
    processor, model = (kind.from_pretrained(folder) for kind in (transformers.AutoProcessor, transformers.AutoModel))
    inputs = processor(text=captions, images=image, padding="max_length", max_length=12, return_tensors="pt")
    expected = model(**inputs).logits_per_image - getattr(model, "logit_bias", 0)
    torch.testing.assert_close(votes.names, expected[:, :2], atol=1e-4, rtol=0)
    torch.testing.assert_close(votes.generic, expected[:, 2:].amax(1), atol=1e-4, rtol=0)


def test_votes_depend_on_neither_batches_nor_autocast(folder, monkeypatch):
    guide, embeddings, names = ImageTextGuide(folder), torch.randn(3, 16), ["mug", "pen", "red " * 50]
    embeddings = F.pad(embeddings, (0, guide.embed(torch.rand(1, 3, 16, 16)).shape[1] - 16))
    expected = guide.vote(embeddings, names)
    monkeypatch.setattr(guides, "TEXT_BATCH", 2)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(guide.vote(embeddings, names), expected, atol=1e-4, rtol=0)


def test_a_guide_is_rebuilt_from_its_description_and_leaves_the_random_state(folder, timm_weights):
    for guide in ImageTextGuide(folder), TimmGuide(TINY_TIMM, 16, timm_weights):
        images, state = torch.rand(2, 3, 16, 16), torch.get_rng_state()
        expected = guide.embed(images)
        twin = type(guide)(**json.loads(json.dumps(guide.describe())))
        guide.release()
        assert not any(isinstance(value, torch.nn.Module) for value in vars(guide).values())
        assert torch.equal(guide.embed(images), expected) and torch.equal(twin.embed(images), expected)
        assert torch.equal(torch.get_rng_state(), state)


def test_a_timm_guide_normalises_as_its_model_was_trained(timm_weights):
    guide, images = TimmGuide(TINY_TIMM, 160, timm_weights), torch.rand(2, 3, 160, 160)
    network = timm.create_model(TINY_TIMM, checkpoint_path=timm_weights).eval()
    network.reset_classifier(0)
    assert (guide.preprocessing.resize, guide.preprocessing.mean) == (183, (0.5, 0.5, 0.5))
    torch.testing.assert_close(guide.embed(images), network(2 * images - 1))
    assert guide.vote(guide.embed(images), ["a", "b"]) is None


def test_missing_files_say_how_to_go_on(tmp_path):
    for guide in ImageTextGuide(tmp_path), TimmGuide(TINY_TIMM, 16, tmp_path / "none.safetensors"):
        with pytest.raises(GuideUnavailableError, match="guide=None"):
            guide.embed(torch.rand(1, 3, 16, 16))


OFFLINE = f"""
import select, socket, sys, time, torch
from sfda_lightning.target import guides
guides.HUB_TIMEOUT, images = 0.2, torch.rand(1, 3, 16, 16)
guides.TimmGuide("{TINY_TIMM}", 16).embed(images)
cached = guides.ImageTextGuide("tiny/cached")
cached.vote(cached.embed(images), ["mug", "pen"])
assert not select.select([int(sys.argv[1])], [], [], 0)[0], "a cached guide called the hub"
for guide in guides.ImageTextGuide("tiny/absent"), guides.TimmGuide("test_vit2.r160_in1k", 16):
    start = time.monotonic()
    try:
        guide.embed(images)
    except guides.GuideUnavailableError as error:
        assert time.monotonic() - start < 5 and "guide=None" in str(error)
    else:
        sys.exit("no error")
"""


def test_with_a_silent_hub_cached_guides_load_and_others_fail_quickly(tmp_path, timm_weights):
    for repository, files in {
        "tiny--cached": save_tiny("Siglip", tmp_path / "files"),
        f"timm--{TINY_TIMM}": timm_weights.parent,
    }.items():
        root = tmp_path / "hub" / f"models--{repository}"
        shutil.copytree(files, root / "snapshots" / ("0" * 40))
        (root / "refs").mkdir()
        (root / "refs" / "main").write_text("0" * 40)
    with socket.create_server(("127.0.0.1", 0)) as hub:  # it never answers
        environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        command = [sys.executable, "-c", OFFLINE, str(hub.fileno())]
        subprocess.run(command, env=environment, pass_fds=[hub.fileno()], check=True, timeout=60)
