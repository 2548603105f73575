"""EBPR's pseudo-label generation with transport cost (PGTC)."""

from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.callbacks.labels import PseudoLabels
from sfda_lightning.functional.transport import Vote, initial_rows, rebalance, transport_clusters, vote
from sfda_lightning.options import check_choice, check_positive
from sfda_lightning.target import Target

LEAST_REFRESHES = 10  # a run of very few epochs relabels within them


class TransportLabels(PseudoLabels):
    """Labels by a vote within clusters that optimal transport forms. `EBPR` describes the arguments.

    The head is fitted on at most `sample_size` images, so that no plan grows with the target.
    """

    def __init__(
        self,
        every: int | None = None,
        at_least: int = LEAST_REFRESHES,
        clusters_per_class: int | None = None,
        random_clusters: int | None = None,
        rounds: int = 3,
        epsilon: float = 0.05,
        balance: float | None = None,
        vote: Vote | None = None,
        require_agreement: bool = False,
        sample_size: int = 16_384,
    ) -> None:
        super().__init__(every, at_least)
        check_choice("vote", vote, (*get_args(Vote), None))
        check_positive(clusters_per_class=clusters_per_class, random_clusters=random_clusters, rounds=rounds)
        check_positive(epsilon=epsilon, balance=balance, sample_size=sample_size)
        self.clusters_per_class, self.random_clusters, self.rounds = clusters_per_class or 4, random_clusters, rounds
        self.epsilon, self.balance = epsilon, epsilon if balance is None else balance
        self.vote, self.require_agreement, self.sample_size = vote or "product", require_agreement, sample_size

    def settings(self) -> dict[str, Any]:
        return super().settings() | {name: getattr(self, name) for name in ("clusters_per_class", "balance", "vote")}

    def label(self, target: Target, method: Any = None) -> Tensor:
        if target.guided:
            return super().label(target)
        present, generator = target.present, torch.Generator().manual_seed(target.seed)
        features, probabilities = F.normalize(target.features, dim=1), target.probabilities
        per_class, rule = self.clusters_per_class, self.vote
        sample = torch.randperm(len(features), generator=generator)[: self.sample_size].sort().values
        if self.random_clusters is None:
            rows = initial_rows(features[sample], probabilities[sample][:, present], per_class)
            masses = target.prior[present].repeat_interleave(per_class) / per_class
        else:
            rows = F.normalize(torch.randn(self.random_clusters, features.shape[1], generator=generator)).to(features)
            masses = rows.new_full((len(rows),), 1 / len(rows))
        clusters = transport_clusters(features, features[sample], rows, masses, self.epsilon, self.balance, self.rounds)

        ballots = probabilities * present if rule == "plurality" else rebalance(probabilities, target.prior)
        labels = vote(ballots, clusters, rule)
        if self.require_agreement:
            self.usable[target.indices] = labels == ballots.argmax(1)
        return labels
