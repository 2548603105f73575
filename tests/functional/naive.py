"""The formulas as they are written on paper: loops, in float64. Nothing here imports the package."""

import math
from collections import Counter

import torch

ZERO = torch.zeros((), dtype=torch.float64)


def randn(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def blobs(images, classes, seed=0):
    """Features around one centre a class, in unequal numbers, and logits that are often wrong."""
    centres, truth = randn(classes, 8, seed=seed), torch.arange(images) % (classes + 1) % classes
    features = centres[truth] + 0.8 * randn(images, 8, seed=seed + 100)
    return features, 0.4 * features @ centres.T + randn(images, classes, seed=seed + 200)


def mean(values):
    return sum(values) / len(values) if len(values) else ZERO


def unit(vector):
    return vector / (vector @ vector).sqrt()


def cosine(a, b):
    return unit(a) @ unit(b)


def softmax(logits):
    return logits.exp() / logits.exp().sum(-1, keepdim=True)


def lse(values):
    return values.exp().sum().log()


def entropy(p):
    return -sum(share * share.log() for share in p)


def cross_entropy(logits, label):
    return -softmax(logits)[label].log()


def predictions(logits):
    return [int(row.argmax()) for row in logits]


def information_maximisation(logits, known):
    p = softmax(logits)
    return {"entropy": mean([entropy(p[i]) for i in range(len(p)) if known[i]]), "diversity": -entropy(mean(p))}


# What the target holds


def two_means(values):
    """Whether each value is in the lower group of the split with the least sum of squares."""

    def spread(cut):
        groups = [v for v in values if v <= cut], [v for v in values if v > cut]
        return sum(sum(v * v for v in group) - len(group) * mean(group) ** 2 for group in groups)

    cut = min(sorted(values)[:-1], key=spread)
    return [value <= cut for value in values]


def census(logits, setting):
    """Whether each image is known, and the classes that are kept."""
    known, classes = [True] * len(logits), list(range(logits.shape[1]))
    if setting == "open":
        known = two_means([float(entropy(p)) for p in softmax(logits)])
    if setting == "partial":
        classes = [k for k, count in sorted(Counter(predictions(logits)).items()) if count > 10]
    return known, classes


def spread_over(labels, known):
    """The known images' labels in their places, and None for the others."""
    remaining = iter(labels)
    return [next(remaining) if is_known else None for is_known in known]


# SHOT


def nearest(feature, centroids):
    return max(centroids, key=lambda k: cosine(feature, centroids[k]))


def centroids(features, p, classes=None):
    f = [unit(feature) for feature in features]
    kept = [k for k in sorted(set(predictions(p))) if classes is None or k in classes]
    soft = {k: sum(p[i, k] * f[i] for i in range(len(f))) / p[:, k].sum() for k in kept}
    labels = [nearest(feature, soft) for feature in f]
    return {k: mean([f[i] for i in range(len(f)) if labels[i] == k]) for k in sorted(set(labels))}


def centroid_labels(features, p, classes=None):
    appended = [torch.cat([feature, ZERO[None] + 1]) for feature in features]
    means = centroids(appended, p, classes)
    return [nearest(feature, means) for feature in appended]


# AaD


def neighbours(features, i, count):
    cosines = (features @ features[i] / features.norm(dim=1)).tolist()
    return sorted((j for j in range(len(features)) if j != i), key=lambda j: -cosines[j])[:count]


def dispersion(p):
    return mean([sum(p[i] @ p[m] for m in range(len(p)) if m != i) for i in range(len(p))])


def attract_and_disperse(p, indices, bank_features, bank_p, known, count, weight):
    pulls = [-sum(p[i] @ bank_p[j] for j in neighbours(bank_features, row, count)) for i, row in enumerate(indices)]
    return {
        "attraction": mean([pull for pull, is_known in zip(pulls, known, strict=True) if is_known]),
        "dispersion": weight * dispersion(p),
    }


# CRCo


def relationships(weight, inter=1.0, coefficient=None):
    def entry(j, k):
        return 1 if j == k else inter * (float(cosine(weight[j], weight[k])) if coefficient is None else coefficient)

    return torch.tensor([[entry(j, k) for k in range(len(weight))] for j in range(len(weight))], dtype=torch.float64)


def contrast(positive, negatives, temperature):
    """One image's InfoNCE, from its similarity to its positive and to each negative."""
    matching = (positive / temperature).exp()
    return -(matching / (matching + sum((negative / temperature).exp() for negative in negatives))).log()


# EBPR


def nt_xent(first, second, temperature, scale=unit):
    z, count = [scale(feature) for feature in (*first, *second)], len(first)
    losses = []
    for i in range(2 * count):
        twin = (i + count) % (2 * count)
        others = [z[i] @ z[k] for k in range(2 * count) if k not in (i, twin)]
        losses.append(contrast(z[i] @ z[twin], others, temperature))
    return mean(losses)


def whitened(features):
    centred = features - mean(features)
    _, spreads, axes = torch.linalg.svd(centred, full_matrices=False)
    kept = [(axis, spread) for axis, spread in zip(axes[:128], spreads[:128], strict=True) if spread > 1e-3]
    return torch.stack([unit(torch.stack([row @ axis / spread**0.25 for axis, spread in kept])) for row in centred])


def starting_rows(f, p, classes, per_class=4):
    rows, first = [], max(per_class, len(f) // (2 * len(classes)))
    for k in classes:
        centre = unit(sum(p[i, k] * f[i] for i in range(len(f))))
        ranked = sorted(f, key=lambda feature: -(feature @ centre))
        rows += [unit(ranked[round(n * (first - 1) / (per_class - 1))] + centre) for n in range(per_class)]
    return torch.stack(rows)


def energies(f, rows, epsilon):
    return torch.stack([lse(rows @ feature / epsilon) for feature in f])


def cost(f, rows, epsilon, mean_energy=None):
    e = energies(f, rows, epsilon)
    e = e / (e.mean() if mean_energy is None else mean_energy)
    return torch.stack([-e[i] * (rows @ f[i]) for i in range(len(f))])


def sinkhorn(costs, masses, epsilon, balance):
    """The plan, and its clusters' scalings. Images' masses are exact, and the clusters' kept by a KL penalty."""
    kernel, v = (-costs / epsilon).exp() * masses, torch.ones_like(masses)
    power = 1 if balance == math.inf else balance / (balance + epsilon)
    for _ in range(10_000):
        u = 1 / len(costs) / (kernel @ v)
        v, before = (masses / (kernel.T @ u)) ** power, v
        if (v / before - 1).abs().max() < 1e-8:
            return u[:, None] * kernel * v, masses * v
    raise AssertionError("Sinkhorn did not converge")


def clusters(f, rows, masses=None, **options):
    return predictions(plan_rows(f, rows, masses, **options))


def plan_rows(f, rows, masses=None, epsilon=0.05, balance=0.05, rounds=3, others=None):
    """Each image's row of the plan or, given `others`, theirs under the rows and scalings that `f` fitted."""
    masses = ZERO + torch.ones(len(rows)) / len(rows) if masses is None else masses
    moved = rows
    for _ in range(rounds):
        rows = moved
        plan, scalings = sinkhorn(cost(f, rows, epsilon), masses.double(), epsilon, balance)
        joined = predictions(plan)
        members = [[f[i] for i in range(len(f)) if joined[i] == j] for j in range(len(rows))]
        moved = torch.stack([unit(mean(group)) if group else rows[j] for j, group in enumerate(members)])
    if others is not None:
        plan = (-cost(others, rows, epsilon, energies(f, rows, epsilon).mean()) / epsilon).exp() * scalings
    return plan / plan.sum(1, keepdim=True)


def rebalanced(p, prior=1, times=1):
    for _ in range(times):
        factors = prior / mean(p)
        p = torch.stack([row * factors / (row * factors).sum() for row in p])
    return p


def vote_through(a, p, prior=1, hops=3):
    votes = own = rebalanced(p, prior, 5)
    for _ in range(hops):
        by_cluster = [
            sum(share * vote for share, vote in zip(column, votes, strict=True)) / column.sum() for column in a.T
        ]
        heard = [sum(share * vote for share, vote in zip(row, by_cluster, strict=True)) for row in a]
        votes = rebalanced(0.75 * torch.stack(heard) + 0.25 * own, prior, 5)
    return votes


def plan_votes(f, p, partial=False, per_class=6, hops=3, **transport):
    prior = mean(p) ** 2 if partial else torch.ones(p.shape[1]).double()
    masses = (prior / prior.sum() / per_class).repeat_interleave(per_class)
    rows = starting_rows(f, p, range(p.shape[1]), per_class)
    return vote_through(plan_rows(f, rows, masses, **transport), p, prior, hops)


def vote(q, joined, rule="product"):
    labels = []
    for i, cluster in enumerate(joined):
        members = q[[j for j, other in enumerate(joined) if other == cluster]]
        if rule == "plurality":
            labels.append(max(range(q.shape[1]), key=predictions(members).count))
        else:
            labels.append(int((members.mean(0) * (q[i] if rule == "product" else 1)).argmax()))
    return labels


def transport_labels(features, p, classes=None, per_class=4, rule="product", **transport):
    """PGTC. Given a partial set's `classes`, nothing pulls them towards equal sizes."""
    f = torch.stack([unit(feature) for feature in features])
    masses, q = None, p if rule == "plurality" else rebalanced(p)
    if classes is not None:
        kept = p * torch.tensor([k in classes for k in range(p.shape[1])])
        shares = torch.stack([p[:, k].sum() for k in classes for _ in range(per_class)])
        masses, q = shares / shares.sum(), kept / kept.sum(1, keepdim=True)
    rows = starting_rows(f, p, classes or range(p.shape[1]), per_class)
    return vote(q, clusters(f, rows, masses, **transport), rule)


class Thresholds:
    """AET, over successive refreshes."""

    def __init__(self, momentum=0.5, scale=0.85, class_energy="images"):
        self.momentum, self.scale, self.class_energy = momentum, scale, class_energy
        self.overall = self.by_class = None

    def of_classes(self, logits, e, labels):
        if self.class_energy == "logits":
            return [lse(column) for column in logits.T]
        return [mean([e[i] for i, it in enumerate(labels) if it == k] or e) for k in range(logits.shape[1])]

    def reliable(self, logits, labels):
        logits = logits - logits.mean()
        e = [lse(row) for row in logits]
        overall, by_class = mean(e), torch.stack(self.of_classes(logits, e, labels))
        if self.overall is not None:
            overall = self.momentum * self.overall + (1 - self.momentum) * overall
            by_class = self.momentum * self.by_class + (1 - self.momentum) * by_class
        self.overall, self.by_class = overall, by_class
        thresholds = self.scale * overall * by_class / max(by_class)
        return [k is not None and bool(e[i] > thresholds[k]) for i, k in enumerate(labels)]
