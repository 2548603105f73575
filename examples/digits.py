"""For the quickstart: printed and handwritten digits, a network for them, and a picture of what adaptation changed."""

from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE
from torch import nn
from torch.nn.functional import normalize
from torch.utils.data import TensorDataset

# The fonts in matplotlib that draw ordinary digits. The rest hold mathematical symbols.
FONTS = [
    *(f"DejaVuSans{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSansMono{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSerif{style}" for style in ("", "-Bold", "-Italic", "-BoldItalic")),
    *(f"STIXGeneral{style}" for style in ("", "Bol", "Italic", "BolIta")),
    *("cmr10", "cmb10", "cmss10", "cmti10", "cmtt10"),
]
CANVAS = 64
MAPPED, SHOWN = 500, 16  # images in each map, and in the strip
RIGHT, WRONG = "#1a7f37", "#cf222e"


def printed_digits(n=2000, seed=0):
    """n digits in matplotlib's fonts, light on dark, as (uint8 1 x 8 x 8 image, label). Classes are balanced."""
    random = np.random.default_rng(seed)
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    files = [folder / f"{name}.ttf" for name in FONTS]
    fonts = [ImageFont.truetype(file, 56) for file in files if file.exists()]  # an older matplotlib lacks cmti10
    labels = random.permutation(n) % 10
    images = np.stack([_print(digit, fonts[random.integers(len(fonts))], random) for digit in labels])
    return TensorDataset(torch.from_numpy(images)[:, None], torch.from_numpy(labels))


def _print(digit, font, random):
    glyph = Image.new("L", (CANVAS, CANVAS))
    ImageDraw.Draw(glyph).text((CANVAS / 2, CANVAS / 2), str(digit), 255, font, "mm", stroke_width=random.uniform(0, 2))
    left, top, right, bottom = glyph.getbbox()

    # Centre the ink and fill most of the height, as the handwritten digits do; then slant and shift it a little.
    step = (bottom - top) / (CANVAS * random.uniform(0.85, 1.0))
    matrix = step * np.array([[random.uniform(0.9, 1.15), random.uniform(-0.2, 0.15)], [0, 1]])
    centre = CANVAS / 2 + random.uniform(-1, 1, 2) * (4, 2)
    offset = np.array([left + right, top + bottom]) / 2 - matrix @ centre
    affine = np.column_stack([matrix, offset]).ravel().tolist()
    return np.asarray(glyph.transform(glyph.size, Image.Transform.AFFINE, affine).reduce(CANVAS // 8))


def handwritten_digits():
    """The 1,797 digits that ship with scikit-learn, as (uint8 1 x 8 x 8 image, label).

    They come from UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
    """
    digits = load_digits()
    images = torch.from_numpy(digits.images * 255 / 16).round().to(torch.uint8)  # they count ink from 0 to 16
    return TensorDataset(images[:, None], torch.from_numpy(digits.target))


def small_network():
    """An ordinary PyTorch classifier of 16 x 16 images."""
    layers = []
    for inputs, outputs, stride in [(3, 16, 1), (16, 32, 2), (32, 64, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.BatchNorm1d(128), nn.Linear(128, 10))


def plot_change(images, labels, before, after, path):
    """Save maps of the features before and after adaptation, over a random sample of the predictions that changed.

    `before` and `after` have `.features` (N x D) and `.logits` (N x K), in the order of `images` and `labels`.
    """
    old, new = before.logits.argmax(1).cpu(), after.logits.argmax(1).cpu()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    mapped = order[:MAPPED]

    figure = Figure(figsize=(10, 6.6), layout="constrained")
    maps, strip = figure.subfigures(2, 1, height_ratios=(4.2, 1))
    panels = zip(maps.subplots(1, 2), ("Before", "After"), (before, after), (old, new), strict=True)
    for axes, when, outputs, predicted in panels:
        right = predicted == labels
        _draw_map(axes, outputs.features[mapped], labels[mapped], right[mapped])
        axes.set_title(f"{when} adaptation: {right.float().mean():.1%} right", fontsize=14, fontweight="bold")
    caption = f"t-SNE of the features of {len(mapped)} random images. Colour is the true digit; × marks a mistake."
    maps.supxlabel(caption, fontsize=10, color="dimgrey")
    _draw_changes(strip, images[order], labels[order], old[order], new[order])
    figure.savefig(path, dpi=130)


def _draw_map(axes, features, labels, right):
    tsne = TSNE(perplexity=min(30, len(labels) / 4), max_iter=500, random_state=0)
    points = tsne.fit_transform(normalize(features.detach().cpu().float()).numpy())
    labels, right = labels.numpy(), right.numpy()
    colours = matplotlib.colormaps["tab10"](labels)
    axes.scatter(*points[right].T, c=colours[right], s=20, alpha=0.7, linewidths=0)
    axes.scatter(*points[~right].T, c=colours[~right], s=26, marker="x", linewidths=1.4)
    halo = [withStroke(linewidth=3, foreground="white")]
    for digit in np.unique(labels):
        middle = np.median(points[labels == digit], axis=0)
        axes.text(*middle, digit, fontsize=15, fontweight="bold", ha="center", va="center", path_effects=halo)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_color("lightgrey")


def _draw_changes(strip, images, labels, old, new):
    changed = (old != new).nonzero().flatten()
    fixed, broken = (int((predicted == labels)[changed].sum()) for predicted in (new, old))
    counts = f"{fixed} became right, {broken} became wrong, {len(changed) - fixed - broken} stayed wrong"
    strip.suptitle(f"{len(changed)} predictions changed: {counts}", fontsize=12, fontweight="bold")
    strip.supxlabel(
        "A random sample of them, old → new. Green is now right; red is wrong.", fontsize=10, color="dimgrey"
    )
    for place, index in enumerate(changed[:SHOWN], start=1):
        axes = strip.add_subplot(1, SHOWN, place, xticks=[], yticks=[])
        axes.imshow(images[index, 0], cmap="gray", vmin=0, vmax=255)
        axes.set_xlabel(f"{old[index]} → {new[index]}", color=RIGHT if new[index] == labels[index] else WRONG)
