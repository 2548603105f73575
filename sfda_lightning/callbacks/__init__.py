"""State that outlives a step, and when it is updated. A method brings the ones that it needs."""

from sfda_lightning.callbacks.bank import MemoryBank, VotingBank
from sfda_lightning.callbacks.body import FrozenBody
from sfda_lightning.callbacks.census import Census
from sfda_lightning.callbacks.collapse import CollapseGuard
from sfda_lightning.callbacks.frozen import FrozenLayers
from sfda_lightning.callbacks.given import GivenLabels
from sfda_lightning.callbacks.guide import Guide
from sfda_lightning.callbacks.labels import CentroidLabels, Prototypes, PseudoLabels, SoftLabels
from sfda_lightning.callbacks.queue import Queue
from sfda_lightning.callbacks.scores import LabelFreeScores
from sfda_lightning.callbacks.statistics import FixedStatistics, MeanStatistics, TargetStatistics
from sfda_lightning.callbacks.teacher import EMATeacher
from sfda_lightning.callbacks.threshold import EnergyThreshold
from sfda_lightning.callbacks.transport import TransportLabels
from sfda_lightning.fit.evaluation import Evaluation
from sfda_lightning.fit.guard import FiniteGuard, NonFiniteError
from sfda_lightning.fit.history import History
from sfda_lightning.fit.memory import MemoryReuse
from sfda_lightning.fit.state import Reader, State, Watcher
from sfda_lightning.fit.target_pass import TargetPass
from sfda_lightning.target.guides import GuideUnavailableError

__all__ = [
    "Census",
    "CentroidLabels",
    "CollapseGuard",
    "EMATeacher",
    "EnergyThreshold",
    "Evaluation",
    "FiniteGuard",
    "FixedStatistics",
    "FrozenBody",
    "FrozenLayers",
    "GivenLabels",
    "Guide",
    "GuideUnavailableError",
    "History",
    "LabelFreeScores",
    "MeanStatistics",
    "MemoryBank",
    "MemoryReuse",
    "NonFiniteError",
    "Prototypes",
    "PseudoLabels",
    "Queue",
    "Reader",
    "SoftLabels",
    "State",
    "TargetPass",
    "TargetStatistics",
    "TransportLabels",
    "VotingBank",
    "Watcher",
]
