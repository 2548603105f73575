import argparse
import csv
import json
import runpy
import shlex
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import sfda_lightning
from sfda_lightning import SHOT, Classifier, Method, adaptation
from sfda_lightning.cli import main
from sfda_lightning.commands import arguments, loading
from sfda_lightning.commands.output import in_shell_words
from sfda_lightning.fit.trainers import PRECISIONS
from sfda_lightning.models import Preprocessing
from sfda_lightning.recipes import Recipe
from sfda_lightning.testing.toys import CLASSES, differing, toy_model
from tests.stored import scenes

STORED = Path(__file__).parent / "stored" / "v1"
NAMES = "--classes red green blue"
OWN = f"{NAMES} --image-size 16 --mean 0.5 --std 0.25"
QUICK = "--guide none --epochs 1 --batch-size 8 --device cpu"
NETS = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width, outputs=3):
        super().__init__(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.append(nn.Linear(width, outputs))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, write_photos):
    """A working folder with photos, our model file and a class of the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_photos(Path("photos"))
    toy_model().save("ours.safetensors")
    Path("nets.py").write_text(NETS)
    yield
    sys.modules.pop("nets", None)


@pytest.fixture
def net():
    return runpy.run_path("nets.py")["Net"](4).eval()


@pytest.fixture
def mistake(capfd):
    """Runs a command that must fail, and gives the one line that it printed."""

    def run(line):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            sfda(line)
        out, err = capfd.readouterr()
        assert stop.value.code in (1, 2) and not out and err.count("\n") == 1, err
        return err

    return run


def sfda(line):
    main(shlex.split(line))


def load(line):
    return loading.load(arguments.make_parser().parse_args(["export", *shlex.split(line), "--out", "unused"]))


def rows(file):
    return list(csv.DictReader(Path(file).read_text("utf-8-sig").splitlines()))


def has_weights_of(model, network):
    return not differing(model.unwrap().state_dict(), network.state_dict())


def prefixed(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


def write_hugging_face(folder, kind=transformers.ResNetForImageClassification):
    network = kind(transformers.ResNetConfig(hidden_sizes=[8], depths=[1], id2label=dict(enumerate(CLASSES))))
    network.save_pretrained(folder)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(folder)
    return network


# The package and the parser


def test_help_and_usage_errors_import_no_torch_and_the_package_imports_its_parts_on_demand():
    code = """
import contextlib, pickle, runpy, sys
lines = ["", "--version", "adapt a b --otu c", *(f"{it} -h" for it in "adapt predict check export reproduce".split())]
for line in lines:
    sys.argv[1:] = line.split()
    with contextlib.suppress(SystemExit):
        runpy.run_module("sfda_lightning", run_name="__main__")
import sfda_lightning as package
assert set(package.__all__) <= set(dir(package)) and not hasattr(package, "adopt")
assert not {"torch", "numpy", "lightning", "PIL"} & sys.modules.keys()
package.functional.losses, package.data.ImageFolderDataModule
from sfda_lightning import *
assert pickle.loads(pickle.dumps(Views(flip=True))).flip and SHOT is package.methods.SHOT
assert not {"wandb", "ot"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: sfda") == 6 and "\nsfda 0." in done.stdout


def test_the_parsers_lists_are_the_librarys(capfd):
    public = {name: getattr(sfda_lightning, name) for name in sfda_lightning.__all__}
    methods = {name for name, it in public.items() if isinstance(it, type) and issubclass(it, Method)} - {"Method"}
    assert (set(arguments.METHODS), arguments.PRECISIONS) == (methods, PRECISIONS)
    with pytest.raises(SystemExit):
        sfda("reproduce --help")
    assert {*Recipe.names(), *Recipe.load("office31-small").studies} <= set(capfd.readouterr().out.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("adapt ours.safetensors photos --otu out", "no option --otu. Did you mean --out?"),
        ("adapt ours.safetensors photos --out out --batch_size=8", "Did you mean --batch-size?"),
        ("adapt ours.safetensors photos --out out --method shoot", "consensus, shot"),
        ("adapt ours.safetensors photos --out out --epochs 0", "1 or more"),
        ("adapt ours.safetensors photos --out out --device cuda:99", "torch finds"),
        ("adapt ours.safetensors photos --out out --device cuda:1 --devices 2", "give only --devices"),
        ("adapt ours.safetensors photos --out out --guide none --present rde", "--present names ['rde']"),
        ("adapt ours.safetensors photos --out out --descriptions red", "CLASS=TEXT"),
        ("adapt ours.safetensors photos --out out --guide none --set train_haed=1", "error: There is no option"),
        ("adapt ours.safetensors photos --out out --guide test_resnet --guide-weights no.pt", "no file no.pt"),
        ("adapt ours.safetensors fotos --out out", "no folder or list of images fotos"),
        ("adapt ours.safetensors photos --out out --root photos", "are for a list"),
        ("predict ours.safetensors photos --out nets.py", "Choose another --out, or pass --overwrite."),
        ("predict ours.safetensors photos --out ours.safetensors --overwrite", "holds the model"),
        ("predict lost/ours.safetensors photos --out out", "no file lost/ours.safetensors"),
        ("predict ours.safetensors photos/000.png --out out", "is one image"),
        ("adapt ours.safetensors photos --out nets.py", "is a file"),
        ("predict photos photos --out out", "holds no model"),
        ("predict nets.py photos --out out", "no state dict"),
        ("predict someone/model photos --out out", "no file or folder someone/model"),
        ("predict resnet18 photos --out out", "timm/resnet18 or torchvision/resnet18"),
        ("predict timm/resnte18 photos --out out", "Did you mean resnet18?"),
        ("predict nets.py:Net photos --out out", "--weights FILE"),
        ("predict nets.py:Net photos --out out --weights none", "--arg NAME=VALUE"),
        ("predict nets.py:Nte photos --out out --weights none", "has no attribute 'Nte'"),
        (f"predict nets.py:Net photos --out out --weights none --arg width=4 {NAMES}", "--image-size, --mean and"),
        ("predict ours.safetensors photos --out out --image-size 64", "Leave out --image-size."),
        ("predict ours.safetensors photos --out out --classes a b c", "--keep can rename"),
        ("predict ours.safetensors photos --out out --classes names.txt", "names.txt"),
        ("export ours.safetensors --out out.zip", "--format"),
        ("export ours.safetensors --out out.pt", "Export it as .safetensors or .onnx"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(mistake, line, message):
    before = set(Path().iterdir())
    assert message in mistake(line)
    assert set(Path().iterdir()) - {Path("__pycache__")} == before


@pytest.mark.parametrize(
    ("python", "shell"),
    [
        ("pass guide=None, or a lower `lr`.", "pass --guide none, or a lower --lr."),
        ("Pass image_size=. It was image_size=224.", "Pass --image-size. It was --image-size 224."),
        ("`descriptions=` or labels_from='column'", "--descriptions or --labels-from column"),
        ("as in ImageFolderDataModule(root, labels=False).", "as in --unlabelled."),
        ("in runs/seed=1, seed=2/a.png, lr=3.jpg and tint=4", "in runs/seed=1, seed=2/a.png, lr=3.jpg and tint=4"),
    ],
)
def test_arguments_are_named_as_options(python, shell):
    options = arguments.make_parser().parse_args(["adapt", "a", "b", "--out", "c"]).parser.options
    assert in_shell_words(python, options) == shell


def test_a_warning_is_one_line_and_is_not_repeated(monkeypatch, capfd):
    def predict(*_, **__):
        warnings.simplefilter("always", UserWarning)
        for _ in range(2):
            warnings.warn("100% are dark. Pass bits=12.", stacklevel=1)

    monkeypatch.setattr(adaptation, "predict", predict)
    sfda("predict ours.safetensors photos --out out.csv")
    assert capfd.readouterr().err == "note: 100% are dark. Pass --bits 12.\n"


def test_a_wrong_label_and_a_cause_of_several_lines_get_one_line(monkeypatch, mistake):
    Path("labels.csv").write_text("path,class\n000.png,rde")
    error = mistake(f"adapt ours.safetensors photos --out out --labels labels.csv {QUICK}")
    assert error.endswith("labels.csv, row 2: there is no class 'rde'. The nearest is 'red'.\n")

    def predict(*_, **__):
        raise OSError("Refused.\n\nTry later.")

    monkeypatch.setattr(adaptation, "predict", predict)
    assert "Refused. Try later." in mistake("predict ours.safetensors photos --out out.csv")


def test_a_bug_says_how_to_find_it(monkeypatch, mistake, capfd):
    monkeypatch.setattr(adaptation, "predict", lambda *_, **__: {}["lost"])
    assert "KeyError: 'lost' (--traceback" in mistake("predict ours.safetensors photos --out out.csv")
    with pytest.raises(SystemExit, match="1"):
        sfda("predict ours.safetensors photos --out out.csv --traceback")
    assert "in <lambda>" in capfd.readouterr().err


# MODEL


class Settings:
    built = 0

    def __init__(self):
        self.rate = 0.1

    def __setstate__(self, state):
        Settings.built += 1


@pytest.mark.parametrize(
    "content",
    [
        lambda net: net.state_dict(),
        lambda net: {key: it for key, it in net.state_dict().items() if "num_batches" not in key},
        lambda net: {"epoch": 3, "model": prefixed("module._orig_mod.", net), "best": torch.tensor(0.9)},
        lambda net: {"state_dict": net.state_dict(), "args": argparse.Namespace(root=Path(), best=np.float64(1))},
        lambda net: {
            "state_dict": prefixed("model.", net) | {"loss.weight": torch.ones(3)},
            "optimizer_states": [torch.optim.Adam(net.parameters()).state_dict()],
            "hyper_parameters": {"settings": Settings()},
        },
    ],
)
def test_weights_are_found_wherever_they_were_saved_and_no_object_is_built(net, content):
    torch.save(content(net), "saved.ckpt")
    assert has_weights_of(load(f"nets.py:Net --arg width=4 --weights saved.ckpt {OWN}"), net)
    assert Settings.built == 0


def test_weights_that_do_not_fit_or_are_left_out_are_named(net, mistake, capfd):
    command = f"export nets:Net --weights w.pt {OWN} --out out.pt --arg width=4"
    torch.save(net.state_dict(), "w.pt")
    assert "'4.weight' is [3, 4] in the file and [5, 4] in the network" in mistake(f"{command} --arg outputs=5")
    assert "does not say of which network" in mistake("export w.pt --out out.pt")
    assert "of another network" in mistake(f"export timm/test_resnet --weights w.pt {OWN} --out out.pt")
    torch.save({key.replace("4.", "head."): it for key, it in net.state_dict().items()}, "w.pt")
    assert "lacks '4.weight', '4.bias'; the network has no 'head.weight', 'head.bias'" in mistake(command)
    torch.save(torch.nn.Linear(2, 2), "w.pt")
    assert "whole pickled network" in mistake(command)

    averaged = type(net)(4)
    torch.save({"state_dict": prefixed("model.", net) | prefixed("ema.", averaged)}, "w.pt")
    assert "--prefix state_dict.model or state_dict.ema." in mistake(command)
    sfda(f"{command} --prefix state_dict.ema")
    assert not differing(torch.load("out.pt"), averaged.state_dict())
    assert "only state_dict.ema is used, and not 'model.0.weight'" in capfd.readouterr().err


def test_a_timm_network_at_its_own_size_and_a_torchvision_one_with_its_preprocessing():
    vit = timm.create_model("test_vit", num_classes=3, img_size=32)
    save_file(vit.state_dict(), "vit.safetensors")
    for model in ("test_vit --weights vit.safetensors", "vit.safetensors --timm test_vit"):
        assert has_weights_of(load(f"{model} {NAMES} --image-size 32"), vit)
    shuffle = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    torch.save(shuffle.state_dict(), "w.pth")
    model = load(f"torchvision/shufflenet_v2_x0_5.IMAGENET1K_V1 --weights w.pth {NAMES} --image-size 56")
    assert has_weights_of(model, shuffle)
    assert model.preprocessing == Preprocessing(56, 64, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "bilinear", True)


def test_a_stock_model_names_its_classes_and_keeps_some(monkeypatch, mistake):
    stock = timm.create_model("test_resnet")
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: stock.state_dict())
    Path("keep.json").write_text(json.dumps({"mug": ["coffee mug", "cup"], "tabby": "tabby"}))
    models = [
        load(f"test_resnet.r160_in1k --image-size 32 --keep {keep}")
        for keep in ("'mug=coffee mug' mug=cup tabby", "keep.json")
    ]
    assert [model.classes for model in models] == [["mug", "tabby"]] * 2
    images = torch.rand(2, 3, 32, 32)
    expected = stock.eval()((images - models[0].mean) / models[0].std)[:, 281]
    assert all(torch.allclose(model(images)[:, 1], expected, atol=1e-5) for model in models)
    assert "1000 logits" in mistake(f"export timm/test_resnet {NAMES} --image-size 32 --out out.pt")


def test_hugging_face_from_a_folder_from_the_cache_and_with_other_weights(monkeypatch, mistake):
    network = write_hugging_face("cache/models--someone--model/snapshots/abc")
    Path("cache/models--someone--model/refs").mkdir()
    Path("cache/models--someone--model/refs/main").write_text("abc")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "cache")
    assert has_weights_of(load("someone/model"), network)

    tuned = write_hugging_face("tuned")
    assert has_weights_of(model := load("tuned"), tuned) and model.classes == CLASSES
    assert "holds the model" in mistake("adapt tuned photos --out tuned --overwrite")
    write_hugging_face("backbone", transformers.ResNetModel)
    assert "no weights that fit 'classifier.1.bias'" in mistake("export backbone --out out.pt")
    torch.save({"state_dict": prefixed("net.", tuned)}, "tuned.ckpt")
    assert has_weights_of(load(f"backbone --weights tuned.ckpt {NAMES} --image-size 32"), tuned)


def test_a_folder_that_timm_saved_becomes_a_file_that_needs_nothing_else():
    network = timm.create_model("test_resnet", num_classes=3)
    Path("saved").mkdir()
    save_file(network.state_dict(), "saved/model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 3, "label_names": CLASSES}
    config["pretrained_cfg"] = {"input_size": [3, 32, 32], "mean": [0.1] * 3, "std": [0.2] * 3, "num_classes": 1000}
    Path("saved/config.json").write_text(json.dumps(config))
    sfda("export saved --out model.safetensors")
    model = Classifier.load("model.safetensors")
    assert has_weights_of(model, network) and (model.classes, model.preprocessing.mean) == (CLASSES, (0.1,) * 3)


def test_shots_folder():
    source = Classifier.from_timm("resnet18.tv_in1k", CLASSES, 32, pretrained=False)
    source.train()(torch.rand(2, 3, 32, 32))  # a BatchNorm that never ran is read as absent
    source.export_shot("shot")
    assert not differing(load(f"shot {NAMES} --image-size 32").state_dict(), source.state_dict())


@pytest.mark.parametrize("name", ["shot-listed", "crco"])
def test_a_checkpoint_of_ours_gives_its_model(name):
    method = SHOT if name.startswith("shot") else sfda_lightning.CRCo
    model = load(f"tests.stored.scenes:network --weights {shlex.quote(str(STORED / name))}.ckpt")
    expected = method.load_from_checkpoint(STORED / f"{name}.ckpt", module=scenes.network()).model
    assert model.describe() == expected.describe() and not differing(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeffred\r\n green\r\nblue\r\n\r\n"),
        ("names.json", '["red", "green", "blue"]'),
        ("names.json", '{"blue": 2, "green": 1, "red": 0}'),
        ("names.json", '{"2": "blue", "0": "red", "1": "green"}'),
    ],
)
def test_a_file_of_classes_and_every_setting_of_the_preprocessing(name, text):
    Path(name).write_bytes(text.encode())
    settings = "--image-size 16x24 --resize 20x30 --keep-aspect --interpolation bicubic --mean 0.5 --std 0.1 0.2 0.3"
    model = load(f"{settings} --classes {name} nets.py:Net --arg width=4 --weights none")
    assert model.classes == CLASSES
    assert model.preprocessing == Preprocessing((16, 24), (20, 30), (0.5,) * 3, (0.1, 0.2, 0.3), "bicubic", True)


# The subcommands


def test_adapt_label_check_and_adapt_again(capfd, write_photos):
    write_photos(Path("photos"), 72)
    sfda(f"adapt ours.safetensors photos --out first {QUICK}")
    out, err = capfd.readouterr()
    assert out.startswith("Wrote first\n") and all(line.startswith("note: ") for line in err.splitlines())

    asked = rows("first/to_label.csv")
    filled = [f"{row['path']},{CLASSES[int(Path(row['path']).stem) % 3]},{row['use']}" for row in asked]
    Path("filled.csv").write_text("\n".join(["path,class,use", *filled]))
    sfda("check first filled.csv")
    assert capfd.readouterr().out == f"{sfda_lightning.check('first', 'filled.csv')}\n"

    sfda(f"adapt ours.safetensors photos --out second --labels filled.csv {QUICK}")
    options = {"guide": None, "epochs": 1, "batch_size": 8, "trainer_options": {"accelerator": "cpu"}}
    out = capfd.readouterr().out
    same = sfda_lightning.adapt("ours.safetensors", "photos", "third", labels="filled.csv", **options)
    assert out.endswith(f"\n{same.verdict}\n")
    assert not differing(load("second").state_dict(), same.model.state_dict())


def test_with_no_options_it_has_adapt_s_defaults(monkeypatch):
    calls = []
    monkeypatch.setattr(adaptation.AdaptJob, "launch", lambda job: calls.append(job) or sys.exit())
    monkeypatch.setattr("sfda_lightning.target.ImageTextGuide.preprocessing", None)
    for call in (
        lambda: sfda("adapt ours.safetensors photos --out a"),
        lambda: adaptation.adapt("ours.safetensors", "photos", "b"),
    ):
        with pytest.raises(SystemExit):
            call()
    shell, python = (
        (type(it.module), it.module.guide.arguments, it.data.batch_size, it.trainer.max_epochs) for it in calls
    )
    assert shell == python and calls[0].module.settings | {"guide": 0} == calls[1].module.settings | {"guide": 0}


def test_each_option_reaches_adapt(monkeypatch):
    calls = []
    result = argparse.Namespace(verdict="")
    monkeypatch.setattr(adaptation, "adapt", lambda *given, **options: calls.append((given, options)) or result)
    sfda(
        "adapt ours.safetensors photos --out out --method CRCo --guide test_resnet --guide-cache cache --lr 0.1 "
        "--seed 3 --present red blue --descriptions 'red=a red tile' --open-set --flip --set train_head=true "
        "--device cpu --devices 2 --nodes 3 --precision 32-true --workers 2 --batch-size 6 --bits 12 --labels a b"
    )
    [((_, data, _), options)] = calls
    assert (options["batch_size"], options["num_workers"], data.bits) == (6, 2, 12)
    assert (options["guide"].model.name, options["views"].flip) == ("test_resnet", True)
    trainer = {"accelerator": "cpu", "devices": 2, "num_nodes": 3, "precision": "32-true", "enable_progress_bar": False}
    expected = {"method": sfda_lightning.CRCo, "lr": 0.1, "seed": 3, "prior": ["red", "blue"], "setting": "open"}
    expected |= {"descriptions": {"red": "a red tile"}, "train_head": True, "labels": ["a", "b"]}
    assert (expected | {"trainer_options": trainer}).items() <= options.items()


def test_ctrl_c_exits_130_and_the_same_command_goes_on(monkeypatch, capfd):
    steps, loss, handler = [], SHOT.loss, signal.getsignal(signal.SIGINT)

    def interrupted_once(method, step):
        steps.append(method.global_step)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return loss(method, step)

    monkeypatch.setattr(SHOT, "loss", interrupted_once)
    command = f"adapt ours.safetensors photos --out out {QUICK} --epochs 2"
    with pytest.raises(SystemExit, match="130"):
        sfda(command)
    signal.signal(signal.SIGINT, handler)  # Lightning leaves it ignored
    assert "The same command goes on" in capfd.readouterr().err
    sfda(command)
    assert steps == [0, 1, 2, 3, 4, 3, 4, 5]


def test_a_list_with_named_columns_is_predicted_like_the_folder():
    Path("list.csv").write_text("kind,shot,copy\nlilac,002.png,x\nred,000.png,y\n")
    sfda("predict ours.safetensors photos --out all.csv --batch-size 5")
    sfda("predict ours.safetensors list.csv --root photos --path-column shot --label-column kind --out some.csv")
    expected = [(row["path"], row["class"]) for row in rows("all.csv") if row["path"] in ("000.png", "002.png")]
    assert [(row["path"], row["class"]) for row in rows("some.csv")] == expected and len(expected) == 2


def test_a_class_of_ones_own_goes_in_and_comes_back_out(net, mistake):
    torch.save(net.state_dict(), "w.pt")
    sfda(f"adapt nets.py:Net photos --arg width=4 --weights w.pt {OWN} --out out {QUICK}")
    assert "give this file as --weights" in mistake("predict out photos --out new.csv")
    adapted = "nets.py:Net --arg width=4 --weights out/model.safetensors"
    sfda(f"predict {adapted} photos --out new.csv")
    assert [row["class"] for row in rows("new.csv")] == [row["class"] for row in rows("out/predictions.csv")]
    sfda(f"export {adapted} --format state-dict --out back.safetensors")
    back = load_file("back.safetensors")
    assert differing(back, net.state_dict())
    net.load_state_dict(back)
    assert has_weights_of(load(adapted), net)


def test_export_to_our_file_hugging_face_and_onnx(mistake, capfd):
    import onnxruntime

    network = write_hugging_face("tuned")
    sfda("export tuned --out model.safetensors")
    sfda("export model.safetensors --out back")
    assert has_weights_of(load("back"), network)
    assert "--overwrite" in mistake("export back --out model.safetensors")
    sfda("export back --out model.safetensors --overwrite")
    assert "cannot hold" in mistake("export back --keep red cold=green cold=blue --out merged.pt")

    capfd.readouterr()
    sfda("export model.safetensors --out model.onnx --photos")
    assert capfd.readouterr() == ("Wrote model.onnx\n", "")
    photo = np.asarray(Image.new("RGB", (50, 40), "red"))[None]
    [logits] = onnxruntime.InferenceSession("model.onnx").run(None, {"images": photo})
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1).expand(1, 3, 32, 32)
    assert np.allclose(logits, load("model.safetensors")(red).detach(), atol=1e-4)
