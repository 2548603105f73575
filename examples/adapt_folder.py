"""Adapt an image classifier to a folder of unlabelled photos.

  python examples/adapt_folder.py model.safetensors photos/ --out adapted/
  python examples/adapt_folder.py weights.pt photos/ --out adapted/ --timm resnet18.tv_in1k --classes classes.txt \\
      --image-size 224
  python examples/adapt_folder.py my-hugging-face-model/ photos/ --out adapted/ --hugging-face
  python examples/adapt_folder.py adapted/model.safetensors new-photos/ --out new.csv --predict-only

It writes model.safetensors, predictions.csv and report.html. If it is interrupted, run it again to go on.
"""

import argparse
import sys
from pathlib import Path

import torch

from sfda_lightning import EBPR, SHOT, AaD, Classifier, Consensus, CRCo, Views, adapt, predict
from sfda_lightning.target.guides import SIGLIP2, GuideUnavailableError

METHODS = {"consensus": Consensus, "shot": SHOT, "aad": AaD, "crco": CRCo, "ebpr": EBPR}


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="a Classifier's .safetensors file, unless an option below says otherwise")
    add("images", type=Path, help="a folder of images")
    add("--out", type=Path, required=True, help="the folder for the results")
    add("--overwrite", action="store_true", help="replace an earlier result")
    add("--predict-only", action="store_true", help="train nothing, and write the predictions to the file --out")

    group = parser.add_argument_group("a model that was trained elsewhere")
    kind = group.add_mutually_exclusive_group().add_argument
    kind("--timm", metavar="NAME", help="the model is a state dict of this timm network")
    kind("--torchvision", metavar="NAME", help="the model is a state dict of this torchvision network")
    kind("--hugging-face", action="store_true", help="the model is the folder or name of an image classifier")
    kind("--shot", action="store_true", help="the model is a folder with SHOT's source_F.pt, source_B.pt, source_C.pt")
    add = group.add_argument
    add("--classes", type=Path, metavar="FILE", help="its class names in the order of its logits, one on each line")
    add("--image-size", type=int, metavar="N", help="the size it was trained at, unless it takes only one")
    add("--mean", type=float, nargs=3, metavar="X", help="its normalisation, for pixels in 0..1")
    add("--std", type=float, nargs=3, metavar="X")

    add = parser.add_argument_group("adaptation").add_argument
    add("--method", choices=METHODS, help="(default: consensus, or shot with no guide)")
    add(
        "--guide",
        default=SIGLIP2,
        help="a CLIP-like model of transformers, a timm encoder, or 'none' (default: %(default)s)",
    )
    add("--epochs", type=int, metavar="N")
    add("--present", nargs="+", metavar="CLASS", help="the classes in the folder, if you know them")
    add("--flip", action=argparse.BooleanOptionalAction, default=False, help="mirror images, if that changes no class")
    add("--wandb", metavar="PROJECT", help="log the curves, the figures and the model to W&B")
    add("--upload-images", action="store_true", help="send W&B the report's thumbnails and file names too")
    return parser


def load(args):
    classes = args.classes and [
        line.strip() for line in args.classes.read_text("utf-8-sig").splitlines() if line.strip()
    ]
    if not classes and (args.timm or args.torchvision or args.shot):
        raise ValueError("This kind of model does not name its classes. Give them with --classes.")
    if args.shot:
        return Classifier.from_shot(args.model, classes, args.image_size or 224)
    if args.hugging_face:
        from transformers import AutoModelForImageClassification

        network = AutoModelForImageClassification.from_pretrained(args.model)
    elif args.timm or args.torchvision:
        import timm
        import torchvision

        build = timm.create_model if args.timm else torchvision.models.get_model
        network = build(args.timm or args.torchvision, num_classes=len(classes))
        network.load_state_dict(torch.load(args.model, "cpu", weights_only=True))
    else:
        return args.model
    return Classifier.wrap(network, classes, image_size=args.image_size, mean=args.mean, std=args.std)


def main(arguments=None):
    args = make_parser().parse_args(arguments)
    model = load(args)
    if args.predict_only:
        predict(model, args.images, args.out, overwrite=args.overwrite)
    else:
        given = {"epochs": args.epochs, "prior": args.present}
        options = {name: value for name, value in given.items() if value is not None}
        if args.wandb:
            from lightning.pytorch.loggers import WandbLogger

            options |= {"logger": WandbLogger(project=args.wandb), "upload_images": args.upload_images}
        guide = None if args.guide.lower() == "none" else args.guide
        options |= {"method": METHODS.get(args.method), "guide": guide, "views": Views(flip=args.flip)}
        adapt(model, args.images, args.out, overwrite=args.overwrite, **options)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, GuideUnavailableError) as error:
        sys.exit(f"error: {error}")
