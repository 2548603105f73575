"""The parts of the report that show the run: its curves, and the state of its method."""

import torch

from sfda_lightning.callbacks import EnergyThreshold, LabelFreeScores
from sfda_lightning.methods import CRCo, Method
from sfda_lightning.reporting import figures
from sfda_lightning.reporting.blocks import Chart, Charts, Column, Matrix, Section, Table
from sfda_lightning.reporting.comparison import highest
from sfda_lightning.reporting.sections import NAMED, PAIRS

RELATED = 1000  # the most classes in the matrix of their relationships
CURVES = {  # these come first
    "val/accuracy": "Validation accuracy",
    "val/mean_class_accuracy": "Mean class accuracy",
    "scores/v_measure": "V-measure",
    "scores/effective_classes": "Effective classes",
    "scores/source_agreement": "Agreement with source",
    "scores/confidence": "Confidence",
    "epoch/loss": "Loss",
    "epoch/caco": "CR-CACo",
    "epoch/idco": "CR-IDCo",
    "epoch/ect": "ECT",
}


def curves(method: Method) -> Section | None:
    if not (epochs := method.history.epochs):
        return None
    rows, scores = epochs, method.states.get("scores")
    if isinstance(scores, LabelFreeScores) and scores.refreshed_at is not None:
        rows = sorted([{"step": scores.refreshed_at, **scores.initial}, *epochs], key=lambda row: row["step"])
    logged = dict.fromkeys(key for row in rows for key in row if key != "step")
    charts = []
    for key in sorted(logged, key=lambda key: [*CURVES, key].index(key)):
        steps, values = zip(*((row["step"], float(row[key])) for row in rows if key in row), strict=True)
        title = CURVES.get(key, key.removeprefix("epoch/").replace("_", " "))
        charts.append(Chart(f"curve_{key.replace('/', '_')}", title, figures.curve(steps, values)))
    text = "One point for each epoch, against the optimiser's step."
    if "scores/v_measure" in logged:
        text += " V-measure, from 0 to 1, is how well the predictions match clusters of the features."
    return Section("Curves", text, [Charts(charts)])


def assumed_shares(method: Method, names: list[str]) -> Section | None:
    prior = getattr(method.census, "prior", None)
    if prior is None or torch.allclose(prior, prior.mean()):
        return None
    rows = [(at, names[at], float(prior[at])) for at in highest(prior).tolist()]
    columns = [Column("#", "count"), Column("Class"), Column("Share", "share", "after")]
    text = "The method took the images to hold the classes in these shares. They pull its predictions the same way."
    if absent := int((prior == 0).sum()):
        text += f" It took {absent:,} of the {len(prior):,} to be absent."
    return Section("Class shares", text, [Table("assumed_shares", "Assumed shares, largest first", columns, rows)])


def energies(method: Method, names: list[str]) -> Section | None:
    state = method.states.get("threshold")
    if not isinstance(state, EnergyThreshold) or state.refreshed_at is None:
        return None
    energy, reliable, by_class = state.energies.cpu(), state.reliable.cpu(), state.thresholds.cpu()
    overall = float(state.global_energy)
    charts = [
        Chart("energies", "Images by energy", figures.energies(energy[reliable], energy[~reliable], overall)),
        Chart("class_thresholds", "Thresholds by class number", figures.thresholds(by_class, overall)),
    ]
    legend = [(figures.BLUE, "reliable"), (figures.ORANGE, "hard"), (figures.INK, f"global threshold, {overall:.2f}")]
    rows = [(at, names[at], float(by_class[at])) for at in highest(-by_class).tolist()]
    columns = [Column("#", "count"), Column("Class"), Column("Threshold", "number")]
    text = (
        "An image's pseudo-label is trained on when its energy, the log-sum-exp of its centred logits, is above that "
        f"class's threshold. At the last relabelling, at step {state.refreshed_at:,}, {int(reliable.sum()):,} of the "
        f"{len(reliable):,} training images were that reliable."
    )
    table = Table("thresholds", "Thresholds, lowest first", columns, rows)
    return Section("Energies", text, [Charts(charts, legend), table])


def relationships(method: Method, names: list[str], counts: torch.Tensor) -> Section | None:
    if not isinstance(method, CRCo):
        return None
    shown = highest(counts[: len(names)], RELATED).sort().values
    among = f" These are the {RELATED:,} most predicted classes, numbered afresh." if len(names) > RELATED else ""
    names = [names[at] for at in shown.tolist()]
    matrix = method.relationships_among(shown).cpu().fill_diagonal_(torch.nan)
    numbers = range(len(names)) if len(names) <= NAMED else None
    title = "Similarity of each pair of classes, by class number"
    chart = Chart("class_relationships", title, figures.matrix(matrix, numbers, signed=True))
    pairs = torch.triu_indices(len(names), len(names), offset=1)
    closest = pairs[:, highest(matrix[*pairs], PAIRS)].T.tolist()
    rows = [(names[one], names[other], float(matrix[one, other])) for one, other in closest]
    columns = [Column("Class"), Column("Other class"), Column("Similarity", "number")]
    text = (
        "How alike the classes are in the source model's head. CRCo penalises a mix-up of alike classes less. "
        f"The diagonal is 1, and is left blank.{among}"
    )
    blocks = (
        Matrix(chart, [(at, names[at]) for at in numbers or ()]),
        Table("closest_classes", "The closest pairs", columns, rows),
    )
    return Section("Class relationships", text, blocks)
