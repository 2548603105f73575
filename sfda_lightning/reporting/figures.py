"""The report's pictures, as PNG files. They hold numbers only: titles, legends and names are the page's text."""

import io
from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE
from torch import Tensor

BLUE, ORANGE, INK, GREY, FAINT = "#2f6fb3", "#e8912d", "#5b6672", "#c9cfd6", "#e9ecef"
PALETTE = {
    "blue": BLUE,
    "orange": ORANGE,
    "green": "#3b9c5a",
    "red": "#d1453b",
    "purple": "#8a63c2",
    "brown": "#8c5a3c",
    "pink": "#ee8fc4",
    "black": "#26303a",
    "olive": "#b5b82e",
    "cyan": "#35bfd0",
}
COLOUR_NAMES = {colour: name for name, colour in PALETTE.items()} | {GREY: "grey", INK: "dashed"}
DPI = 180


def curve(steps: Sequence[float], values: Sequence[float]) -> bytes:
    figure, axes = _plot(2.6, 1.7)
    axes.plot(steps, values, color=BLUE, linewidth=1.6, marker="o", markersize=3 if len(steps) <= 40 else 0)
    axes.set_xlim(-0.03 * max(steps[-1], 1), 1.03 * max(steps[-1], 1))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    return _png(figure)


def feature_map(features: Tensor, colours: Sequence[str]) -> bytes:
    """t-SNE of the features' directions. Later points are drawn on top."""
    unit = F.normalize(features.float(), dim=1).numpy()
    # A collapsed model gives every image the same feature, which t-SNE's start would divide by.
    unit = unit + np.random.default_rng(0).normal(0, 1e-6, unit.shape)
    start = "pca" if unit.shape[1] > 1 else "random"
    x, y = TSNE(perplexity=min(30, len(unit) / 3), max_iter=500, init=start, random_state=0).fit_transform(unit).T
    figure = Figure(figsize=(4.4, 4), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.scatter(x, y, c=colours, s=np.clip(12_000 / len(x), 9, 60), alpha=0.85, linewidths=0)
    axes.set_axis_off()
    return _png(figure)


def energies(reliable: Tensor, hard: Tensor, threshold: float) -> bytes:
    """Stacked histograms of the two groups' energies, and a line at the global threshold."""
    figure, axes = _plot(4.4, 2.6)
    groups = [hard.double().numpy(), reliable.double().numpy()]
    axes.hist(groups, 40, stacked=True, color=[ORANGE, BLUE], rwidth=0.9)
    axes.axvline(threshold, color=INK, linestyle="--", linewidth=1.2)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    return _png(figure)


def thresholds(by_class: Tensor, threshold: float) -> bytes:
    figure, axes = _plot(4.4, 2.6)
    axes.scatter(range(len(by_class)), by_class.numpy(), color=INK, s=22 if len(by_class) <= 70 else 7, linewidths=0)
    axes.axhline(threshold, color=INK, linestyle="--", linewidth=1.2)
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    return _png(figure)


def matrix(values: Tensor, numbers: Sequence[int] | None, signed: bool) -> bytes:
    """A heat map from 0 up, or around 0 if `signed`. NaN is blank. `numbers` label every row and column."""
    figure = Figure(figsize=(6, 5), facecolor="white")
    axes = figure.add_axes((0.06, 0.01, 0.775, 0.93))  # the page lines the names up with these rows
    limit = float(values.nan_to_num().abs().max()) or 1
    scale = {"cmap": "RdBu", "vmin": -limit} if signed else {"cmap": "Blues", "vmin": 0}
    image = axes.imshow(values.numpy(), aspect="auto", origin="upper", interpolation="nearest", vmax=limit, **scale)
    if numbers is not None:
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(range(len(numbers)), map(str, numbers))
    bar = figure.colorbar(image, figure.add_axes((0.86, 0.01, 0.025, 0.93)))
    for part in (axes, bar.ax):
        part.spines[:].set_visible(False)
        part.grid(False)
        part.tick_params(length=0, labelsize=9, labelcolor=INK)
    axes.xaxis.tick_top()
    if numbers is not None and len(numbers) > 12:
        axes.tick_params(labelsize=7)
        axes.tick_params("x", labelrotation=90)
    return _png(figure)


def _plot(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained", facecolor="white")
    axes = figure.add_subplot(facecolor="white", axisbelow=True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.grid(axis="y", color=FAINT)
    axes.tick_params(length=0, labelsize=9, labelcolor=INK)
    axes.ticklabel_format(useOffset=False)
    return figure, axes


def _png(figure: Figure) -> bytes:
    # The whole figure, whatever the user's `savefig.bbox` is.
    figure.savefig(png := io.BytesIO(), format="png", dpi=DPI, facecolor="white", bbox_inches=figure.bbox_inches)
    return png.getvalue()
