"""The parts of the report that compare the two models' answers."""

from collections import Counter

import torch
from torch import Tensor

from sfda_lightning.functional.metrics import accuracies, class_accuracies
from sfda_lightning.functional.scores import effective_number
from sfda_lightning.reporting import figures
from sfda_lightning.reporting.blocks import Block, Chart, Charts, Column, Gallery, Kind, Matrix, Measure, Section, Table
from sfda_lightning.reporting.class_galleries import class_galleries
from sfda_lightning.reporting.comparison import Comparison, highest, sample

CARDS = 18  # in a gallery
MAPPED = 1200  # images in a t-SNE map
PAIRS = 50  # rows in a table of pairs of classes
NAMED = 32  # the most rows of a matrix that have room for a name
ACCURACIES = {"accuracy": "Accuracy", "mean_class_accuracy": "Mean class accuracy", "hos": "Open-set HOS"}


def summary(both: Comparison) -> list[Measure]:
    measures = []
    if both.labelled.any():
        before, after = (
            accuracies(answers.predictions[both.labelled], both.labels[both.labelled], len(both.classes), both.open_set)
            for answers in (both.before, both.after)
        )
        measures += [
            Measure(key, title, "share", float(before[key]), float(after[key]))
            for key, title in ACCURACIES.items()
            if key in after and after[key].isfinite()
        ]
    confidences = [float(side.confidences.mean()) for side in (both.before, both.after)]
    spreads = [float(effective_number(side.outputs.probabilities.mean(0))) for side in (both.before, both.after)]
    return [
        *measures,
        Measure("changed", "Predictions changed", "share", None, float(both.changed.double().mean())),
        Measure("confidence", "Mean confidence", "share", *confidences),
        Measure("effective_classes", "Effective classes", "number", *spreads),
    ]


def accuracy(both: Comparison) -> Section | None:
    if not both.labelled.any():
        return None
    labels, count = both.labels[both.labelled], len(both.names)
    before, after = both.before.predictions[both.labelled], both.after.predictions[both.labelled]
    sizes = torch.bincount(labels, minlength=count)
    old, new = (class_accuracies(predictions, labels, count) for predictions in (before, after))
    present = [at for at in highest(-new).tolist() if sizes[at]]
    rows = [(at, both.names[at], int(sizes[at]), float(old[at]), float(new[at])) for at in present]
    columns = [Column("#", "count"), Column("Class"), Column("Images", "count"), *_before_and_after("share")]
    blocks: list[Block] = [Table("class_accuracy", "Accuracy of each class, lowest first", columns, rows)]
    if (wrong := after != labels).any():
        earlier, commonest = _pairs(labels, before), _pairs(labels, after).most_common(PAIRS)
        pairs = [(both.names[one], both.names[other], earlier[one, other], now) for (one, other), now in commonest]
        columns = [Column("Label"), Column("Predicted"), *_before_and_after("count")]
        blocks.append(Table("confusions", "The commonest confusions", columns, pairs))
        blocks.append(_confusion_matrix(labels, after, wrong, both.names))
    fixed, broken = int(((before != labels) & ~wrong).sum()), int(((before == labels) & wrong).sum())
    text = (
        f"{len(labels):,} of the {len(both):,} images have a label that did not teach. Of those, "
        f"{fixed:,} predictions became right and {broken:,} became wrong."
    )
    if taught := int(both.taught.sum()):
        text += f" The {taught:,} whose labels taught are left out, as they would flatter the adapted model."
    return Section("Accuracy", text, blocks)


def _confusion_matrix(labels: Tensor, predictions: Tensor, wrong: Tensor, names: list[str]) -> Matrix:
    involved = torch.bincount(torch.cat([labels[wrong], predictions[wrong]]), minlength=len(names))
    shown = highest(involved, NAMED).sort().values.tolist()
    counts = [torch.bincount(predictions[labels == at], minlength=len(names)) for at in shown]
    shares = torch.stack([row[shown] / row.sum().clamp(min=1) for row in counts]).fill_diagonal_(torch.nan)
    title = "Mistakes after adaptation: the share of each label (row) given to another class (column)"
    if len(shown) < len(names):
        title += f", for the {len(shown)} classes most often confused"
    chart = Chart("confusion_matrix", title, figures.matrix(shares, shown, signed=False))
    return Matrix(chart, [(at, names[at]) for at in shown])


def predicted_classes(both: Comparison) -> Section:
    before, after = both.before.counts, both.after.counts
    rows = [(at, both.names[at], int(before[at]), int(after[at])) for at in highest((after - before).abs()).tolist()]
    columns = [Column("#", "count"), Column("Class"), *_before_and_after("count")]
    blocks: list[Block] = [
        class_galleries(both),
        Table("predicted_classes", "Images given to each class, largest change first", columns, rows),
    ]
    if commonest := _pairs(both.before.predictions, both.after.predictions).most_common(PAIRS):
        moves = [(both.names[old], both.names[new], count) for (old, new), count in commonest]
        columns = [Column("Before"), Column("After"), Column("Images", "count", "after")]
        blocks.append(Table("moves", "The commonest changes", columns, moves))
    used = [int(counts[: len(both.classes)].count_nonzero()) for counts in (before, after)]
    text = (
        f"Of the model's {len(both.classes):,} classes, {used[0]:,} were predicted before adaptation and {used[1]:,} "
        "after. Compare the pictures and counts with what you know of your images."
    )
    return Section("Predicted classes", text, blocks)


def _before_and_after(kind: Kind) -> list[Column]:
    return [Column("Before", kind, "before"), Column("After", kind, "after")]


def _pairs(first: Tensor, second: Tensor) -> Counter[tuple[int, int]]:
    """How often each pair of different classes occurs. Ties are in the order of the classes."""
    return Counter(sorted((one, other) for one, other in torch.stack([first, second], 1).tolist() if one != other))


def galleries(both: Comparison) -> Section:
    """Only of the images that are `shown`: our guess would sway whoever labels the others."""
    changed, total = sample(both.changed & both.shown, CARDS).tolist(), int(both.changed.sum())
    shown = both.shown.nonzero().flatten()
    uncertain = shown[highest(-both.after.confidences[shown], CARDS)].tolist()
    drawn = f": {len(changed)} of {total:,}, drawn at random" if total > len(changed) else ""
    blocks = [
        Gallery("changed", f"Changed predictions{drawn}", [both.card(at) for at in changed]),
        Gallery("least_certain", "Least certain after adaptation", [both.card(at) for at in uncertain]),
    ]
    text = "Each image has its class and confidence before adaptation, then after."
    return Section("Images", text if total else "No prediction changed.", [block for block in blocks if block.cards])


def feature_maps(both: Comparison) -> Section | None:
    if len(both) < 3:
        return None
    by_label = bool(both.labelled.all())
    groups = both.labels if by_label else both.after.predictions
    sizes = torch.bincount(groups)
    largest = sorted(at for at in highest(sizes, len(figures.PALETTE)).tolist() if sizes[at])
    colours = dict(zip(largest, figures.PALETTE.values(), strict=False))
    # Among hundreds of classes, an even sample would leave each coloured one a few points.
    coloured = torch.isin(groups, torch.tensor(largest))
    front = sample(coloured, MAPPED - min(int((~coloured).sum()), MAPPED // 2))
    rows = torch.cat([sample(~coloured, MAPPED - len(front)), front])
    painted = [colours.get(group, figures.GREY) for group in groups[rows].tolist()]

    old, new = both.before.outputs.features[rows], both.after.outputs.features[rows]
    first = figures.feature_map(old, painted)
    second = first if torch.equal(old, new) else figures.feature_map(new, painted)
    legend = [(colour, both.names[at]) for at, colour in colours.items()]
    text = f"t-SNE of the same {len(rows):,} images, coloured by "
    text += "their label." if by_label else "their class after adaptation, which flatters the second map."
    if not coloured.all():
        legend.append((figures.GREY, "all other classes"))
        text += f" The {len(largest)} largest classes have a colour"
        text += ", and are sampled apart from the rest so that they show." if len(rows) < len(both) else "."
    text += " Neighbours are alike to the model. The distances between groups mean little."
    charts = [Chart("tsne_before", "Before adaptation", first), Chart("tsne_after", "After adaptation", second)]
    return Section("Features", text, [Charts(charts, legend)])
