"""EBPR's pseudo-label generation with transport cost (PGTC)."""

from dataclasses import replace
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda_lightning.callbacks.labels import PseudoLabels
from sfda_lightning.fit.state import Host
from sfda_lightning.functional import transport
from sfda_lightning.functional.transport import Vote
from sfda_lightning.hardware import seeded
from sfda_lightning.options import check_choice, check_positive
from sfda_lightning.target import Target

Features = Literal["backbone", "bottleneck"]
LEAST_REFRESHES = 10  # a run of very few epochs relabels within them
FAINTEST = 1e-6  # a class with less of the mean prediction would underflow in the transport


class TransportLabels(PseudoLabels):
    """Labels by a vote within clusters that optimal transport forms. `EBPR` describes the arguments.

    The head is fitted on at most `sample_size` images, so that no plan grows with the target.
    """

    votes: Tensor | None = None  # their moving average, under the vote "plan"

    def __init__(
        self,
        every: int | None = None,
        at_least: int = LEAST_REFRESHES,
        clusters_per_class: int | None = None,
        random_clusters: int | None = None,
        rounds: int = 3,
        epsilon: float = 0.06,
        balance: float | None = None,
        vote: Vote | None = None,
        require_agreement: bool = False,
        sample_size: int = 16_384,
        features: Features = "backbone",
        hops: int = 3,
        vote_momentum: float = 0.5,
    ) -> None:
        super().__init__(every, at_least)
        check_choice("vote", vote, (*get_args(Vote), None))
        check_positive(clusters_per_class=clusters_per_class, random_clusters=random_clusters, rounds=rounds)
        check_choice("features", features, get_args(Features))
        check_positive(epsilon=epsilon, balance=balance, sample_size=sample_size, hops=hops)
        if not 0 <= vote_momentum < 1:
            raise ValueError(f"vote_momentum is from 0 up to but not including 1, not {vote_momentum}.")
        self.clusters_per_class, self.random_clusters, self.rounds = clusters_per_class or 6, random_clusters, rounds
        self.epsilon, self.balance = epsilon, epsilon if balance is None else balance
        self.vote, self.require_agreement, self.sample_size = vote or "plan", require_agreement, sample_size
        self.reads_encoded, self.hops, self.vote_momentum = features == "backbone", hops, vote_momentum

    def reset(self, method: Host) -> None:
        super().reset(method)
        self.votes = None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {name: getattr(self, name) for name in ("clusters_per_class", "balance", "vote")}

    def label(self, target: Target, method: Any = None) -> Tensor:
        if target.guided:
            return super().label(target)
        if self.vote == "plan" and (target.assumptions.setting, target.assumptions.prior) == ("partial", "uniform"):
            # A class dropped for a low count would never return, so the common classes outgrow the rare ones instead.
            shares = F.threshold(target.probabilities.mean(0), FAINTEST, 0).square()
            target = replace(target, prior=shares / shares.sum())
        generator, probabilities = torch.Generator().manual_seed(target.seed), target.probabilities
        sample = torch.randperm(len(probabilities), generator=generator)[: self.sample_size].sort().values
        features = self._features(target, sample)
        head = (*self._start(target, features[sample], probabilities[sample], generator), self.epsilon, self.balance)
        if self.vote == "plan":
            plan = transport.transport_plan(features[sample], *head, self.rounds)
            votes = transport.vote_through_plan(probabilities, features, sample, plan, target.prior, self.hops)
            labels = self._averaged(votes, target).argmax(1)
        else:
            clusters = transport.transport_clusters(features, features[sample], *head, self.rounds)
            labels = transport.vote(self._ballots(target), clusters, self.vote)
        if self.require_agreement:
            self.usable[target.indices] = labels == self._ballots(target).argmax(1)
        return labels

    def _features(self, target: Target, sample: Tensor) -> Tensor:
        if not self.reads_encoded:
            return F.normalize(target.features)
        encoded = F.normalize(target.features) if target.encoded is None else target.encoded
        with seeded(target.seed, encoded.device):
            return transport.whitened(encoded, encoded[sample])

    def _start(self, target: Target, features: Tensor, probabilities: Tensor, generator: Any) -> tuple[Tensor, Tensor]:
        """The head's first rows, and each cluster's mass."""
        if self.random_clusters is not None:
            rows = F.normalize(torch.randn(self.random_clusters, features.shape[1], generator=generator)).to(features)
            return rows, rows.new_full((len(rows),), 1 / len(rows))
        present, per_class = target.present, self.clusters_per_class
        rows = transport.initial_rows(features, probabilities[:, present], per_class)
        return rows, target.prior[present].repeat_interleave(per_class) / per_class

    def _ballots(self, target: Target) -> Tensor:
        if self.vote == "plurality":
            return target.probabilities * target.present
        return transport.rebalance(target.probabilities, target.prior)

    def _averaged(self, votes: Tensor, target: Target) -> Tensor:
        if self.votes is None:
            self.votes = votes.new_zeros(len(self.labels), votes.shape[1])
        else:
            votes = votes.lerp_(self.votes[target.indices], self.vote_momentum).mul_(target.present)
        self.votes[target.indices] = votes
        return votes
