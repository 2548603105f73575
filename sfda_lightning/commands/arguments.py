"""Every subcommand and its options."""

import argparse
import sys
import tomllib
from pathlib import Path
from typing import Any

from sfda_lightning.commands.parsing import Parser, assignment, at_least, device, devices, path, rate, size

# The library has these lists too, behind an import of torch. Tests keep them equal.
METHODS = ("Consensus", "SHOT", "AaD", "CRCo", "EBPR", "AdaBN", "Tent", "NRC", "AdaContrast")
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
RECIPES = Path(__file__).parents[1] / "recipes" / "files"
FORMATS = ("onnx", "huggingface", "model", "state-dict", "shot")

MODELS = """\
MODEL is one of:
  adapted/model.safetensors                 our model file, or a checkpoint of one of our methods
  my-model/ or owner/name                   a Hugging Face classifier
  timm/resnet50.a1_in1k                     a stock model, with its pretrained weights
  torchvision/resnet50.IMAGENET1K_V2
  timm/resnet50 --weights FILE              that network, with a state dict or a Lightning checkpoint
  torchvision/resnet50 --weights FILE
  nets.py:MyNet --weights FILE              a class or function of your own, also as package.module:MyNet
  ckps/office/A/                            a folder with SHOT's source_F.pt, source_B.pt and source_C.pt"""
ADAPT = """\
Adapt a classifier to unlabelled images.

  sfda adapt my-model/ photos/ --out first
  sfda adapt my-model/ photos/ --out second --labels first/to_label.csv
  sfda adapt timm/resnet18 photos/ --out first --weights best.ckpt --classes classes.txt --image-size 224

It writes model.safetensors, predictions.csv, report.html and to_label.csv, and ends with a verdict.
If it is interrupted, the same command goes on."""
PREDICT = """\
Write each image's class and confidence to a CSV file. Nothing is trained.

  sfda predict adapted/model.safetensors new-photos/ --out new.csv"""
CHECK = """\
Judge a finished run by labels that did not teach it. Nothing is trained.

  sfda check first first/to_label.csv"""
EXPORT = """\
Write a model in another format.

  sfda export adapted/model.safetensors --out model.onnx
  sfda export adapted/model.safetensors --out weights.pt       a state dict for the original class
  sfda export adapted/model.safetensors --out folder/          for Hugging Face
  sfda export my-model/ --out model.safetensors                our model file"""
REPRODUCE = """\
Run a benchmark's tasks x methods x seeds, and write its table beside the published figures.

  sfda reproduce office31-small --root data/office31 --tasks amazon:webcam webcam:dslr
  sfda reproduce office-home --root data/office-home --download --seeds 0 1 2 --device cuda:0
  sfda reproduce office-home --root data/office-home --study crco-table5
  sfda reproduce folders --root my-data --seeds 0 1 2         any tree of <domain>/<class>/
  sfda reproduce folders --root trees/* --tasks source:target

Kill it at any time: the same command goes on from the last epoch and skips what is done. A run takes one device.
For several, start the command once for each, with the same --out, and they share the work.
The exit code is 1 if a run failed or a record could not be used."""


class ShowVersion(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("sfda", version("sfda-lightning"))
        sys.exit()


def make_parser() -> Parser:
    """The parsed arguments hold `run`, the name of the subcommand's function, and `parser`, its own parser."""
    parser = Parser(prog="sfda", description="Source-free domain adaptation for image classifiers.")
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module, usage, description, epilog, add_options in (
        ("adapt", "adapting", "MODEL IMAGES --out FOLDER", ADAPT, MODELS, _adapt),
        ("predict", "adapting", "MODEL IMAGES --out FILE", PREDICT, MODELS, _predict),
        ("check", "adapting", "FOLDER LABELS", CHECK, None, _check),
        ("export", "exporting", "MODEL --out PATH", EXPORT, MODELS, _export),
        ("reproduce", "reproducing", "RECIPE --root FOLDER", REPRODUCE, _recipes_and_studies(), _reproduce),
    ):
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            usage=f"%(prog)s {usage} [options]",
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=f"sfda_lightning.commands.{module}:{name}", parser=command)
        add_options(command)
        command.add_argument("--traceback", action="store_true", help="with an error, show where it was raised")
    return parser


def _adapt(parser: Parser) -> None:
    _model(parser)
    _images(parser)
    _out(parser, "FOLDER", "the folder for the results")
    parser.add_argument("--predict-only", action="store_true", help="do what sfda predict does")

    add = parser.add_argument_group("what you know of the images").add_argument
    add("--labels", nargs="+", action="extend", metavar="FILE", help="a filled to_label.csv, or any list")
    add("--present", nargs="+", metavar="CLASS", help="the classes that occur; or a file, whose JSON may give shares")
    add("--descriptions", nargs="+", metavar="CLASS=TEXT", help="what the guide reads for a class's name; or a file")
    add("--open-set", action="store_true", help="some images are of none of the classes")
    add("--flip", action=argparse.BooleanOptionalAction, default=False, help="mirror images, if that changes no class")

    add = parser.add_argument_group("adaptation").add_argument
    names = ", ".join(METHODS).lower()
    add("--method", type=_method, help=f"{names} or module:Class (default: consensus, or shot with no guide or labels)")
    add("--guide", metavar="NAME", help="a CLIP-like model of transformers, a timm encoder or none (default: SigLIP 2)")
    add("--guide-weights", type=path, metavar="FILE", help="a timm guide's weights, in place of a download")
    add(
        "--guide-cache", type=path, metavar="FOLDER", help="for the guide's embeddings, or none (default: a shared one)"
    )
    add("--epochs", type=at_least(1), metavar="N", help="(default: 5, and more for consensus on a small set)")
    add("--lr", type=rate, metavar="RATE", help="(default: 0.03)")
    add("--seed", type=at_least(0), metavar="N", help="(default: 0)")
    add("--set", type=assignment, action="append", default=[], metavar="NAME=VALUE", help="any option of the method")
    add("--wandb", metavar="PROJECT", help="log the curves, the figures and the model to W&B")
    add("--upload-images", action="store_true", help="send W&B the report's thumbnails and file names too")

    _several_devices(parser)


def _predict(parser: Parser) -> None:
    _model(parser)
    _images(parser)
    _out(parser, "FILE", "the CSV file to write")
    parser.add_argument("--open-set", action="store_true", help="call an image (unknown) if the model is unsure of it")
    _several_devices(parser)


def _check(parser: Parser) -> None:
    parser.add_argument("folder", type=path, metavar="FOLDER", help="the --out of sfda adapt")
    parser.add_argument("labels", type=path, nargs="+", metavar="LABELS", help="a filled to_label.csv, or any list")


def _export(parser: Parser) -> None:
    _model(parser)
    _out(parser, "PATH", "a file that ends in .onnx, .safetensors, .pt, .pth or .bin, or a folder")
    parser.add_argument("--format", choices=FORMATS, help="(default: by the end of --out)")
    parser.add_argument("--photos", action="store_true", help="ONNX that takes 8-bit images of any size")


def _reproduce(parser: Parser) -> None:
    add = parser.add_argument
    add("recipe", nargs="?", metavar="RECIPE", help="one of those below, or your own .toml file")
    add("--root", nargs="+", metavar="FOLDER", help="the domains' folder, or their archives'; several for folders")
    add("--out", type=path, default="runs", metavar="FOLDER", help="for records, models and tables (default: runs)")
    add("--download", action="store_true", help="fetch the benchmark into --root if it is not there")
    add("--table-only", action="store_true", help="train nothing, and make the table from the records in --out")
    add("--pack", action="store_true", help="move the table's records into one file, records/RECIPE.jsonl")
    add("--wandb", nargs="?", const="sfda-lightning", metavar="PROJECT", help="log each run and the table to W&B")

    add = parser.add_argument_group("what to run").add_argument
    add("--tasks", nargs="+", metavar="TASK", help="like amazon:webcam or A:W, or a target alone (default: all)")
    rows = ", ".join(_read_recipe(RECIPES / "_methods.toml")["rows"])
    add("--methods", nargs="+", metavar="ROW", help=f"{rows} (the default), or a study's rows")
    add("--seeds", nargs="+", type=int, default=[0], metavar="SEED", help="(default: 0)")
    add("--study", help="an ablation or a sweep from those below, in place of the main table")
    _hardware(parser)

    add = parser.add_argument_group("changes to the recipe, which the table and the records show").add_argument
    add("--backbone", help="a timm name, with its weights' tag")
    add("--image-size", type=int, metavar="N")
    add("--no-pretrained", dest="pretrained", action="store_false", default=None, help="start from random weights")
    add("--batch-size", type=int, metavar="N")
    add("--source-epochs", type=int, metavar="N")
    add("--epochs", type=int, metavar="N", help="of adaptation, for every method")
    add("--steps", type=int, metavar="N", help="in place of --epochs")
    add("--flip", action=argparse.BooleanOptionalAction, help="mirror images (default: only on the papers' benchmarks)")


def _out(parser: Parser, kind: str, meaning: str) -> None:
    parser.add_argument("--out", type=path, required=True, metavar=kind, help=meaning)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result")


def _model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file, a folder or a name: see below")
    group = parser.add_argument_group("the model")
    kind = group.add_mutually_exclusive_group().add_argument
    kind("--timm", metavar="NAME", help="MODEL is the weights of this timm network")
    kind("--torchvision", metavar="NAME", help="MODEL is the weights of this torchvision network")
    kind("--hugging-face", action="store_true", help="MODEL is a Hugging Face folder or name, whatever it looks like")
    kind("--shot", action="store_true", help="MODEL is a folder with SHOT's files, whatever else it holds")
    add = group.add_argument
    add("--weights", metavar="FILE", help="a state dict, a checkpoint or our model file; none if your code loads them")
    add("--prefix", metavar="KEY", help="where the network is in a file that holds several, like state_dict.ema")
    add("--arg", type=assignment, action="append", default=[], metavar="NAME=VALUE", help="to build the network with")
    add("--classes", nargs="+", metavar="NAME", help="in the order of the logits; or a file with one on each line")
    add("--keep", nargs="+", metavar="CLASS", help="only these classes, where NEW=OLD renames and merges; or a file")

    add = parser.add_argument_group("how images were prepared in training (default: the model's config)").add_argument
    add("--image-size", type=size, metavar="SIZE", help="what the network sees: 224, or HEIGHTxWIDTH")
    add("--resize", type=size, metavar="SIZE", help="the size before the centre is cropped")
    add("--keep-aspect", action=argparse.BooleanOptionalAction, help="scale and crop, or else squeeze")
    add("--interpolation", metavar="NAME", help="one of Pillow's filters, like bilinear or bicubic")
    add("--mean", type=float, nargs="+", metavar="X", help="one number or three, for pixels in 0..1")
    add("--std", type=float, nargs="+", metavar="X", help="one number or three")


def _images(parser: Parser) -> None:
    parser.add_argument("images", type=path, metavar="IMAGES", help="a folder of images, or a file that lists them")
    add = parser.add_argument_group("the images").add_argument
    add("--root", type=path, metavar="FOLDER", help="where a list's paths start (default: the list's folder)")
    add("--path-column", metavar="NAME", help="a list's column of paths")
    add("--label-column", metavar="NAME", help="a list's column of classes, which score the run and never train")
    add("--labels-from", choices=("auto", "folders", "column"), default="auto", help="where a list's classes are")
    add("--unlabelled", action="store_true", help="take no classes from sub-folders or from the list")
    add("--bits", type=int, metavar="N", help="how many bits of a 16-bit image are in use: 12 for a 12-bit camera")


def _hardware(parser: Parser) -> Any:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", type=device, default={}, help="like cpu, cuda:1 or mps (default: the first GPU, if there is one)")
    add("--precision", choices=PRECISIONS, help="(default: a mixed one where that is fast)")
    add("--workers", type=at_least(0), default=0, metavar="N", help="loader processes (default: 0)")
    return add


def _several_devices(parser: Parser) -> None:
    add = _hardware(parser)
    add("--batch-size", type=at_least(1), metavar="N", help="over all devices (default: 32 for consensus, else 64)")
    add("--devices", type=devices, metavar="N", help="how many on each node; or all; or GPUs by number, like 0,2")
    add("--nodes", type=at_least(1), metavar="N", help="how many machines run this command (default: 1)")


def _method(word: str) -> str:
    if name := word if ":" in word else {name.lower(): name for name in METHODS}.get(word.lower()):
        return name
    raise argparse.ArgumentTypeError(f"give {', '.join(METHODS).lower()} or module:Class, not {word!r}")


def _read_recipe(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text("utf-8"))


def _recipes_and_studies() -> str:
    files = sorted(RECIPES.glob("*.toml"), key=lambda file: file.stem)
    studies = [it for file in files for it in _read_recipe(file).get("studies", {}).items() if "title" in it[1]]
    titles = {name: study["title"] for name, study in reversed(studies)}
    recipes = [f"  {file.stem}" for file in files if not file.stem.startswith("_")]
    return "\n".join(["recipes:", *recipes, "", "studies:", *(f"  {it:16}{titles[it]}" for it in sorted(titles))])
