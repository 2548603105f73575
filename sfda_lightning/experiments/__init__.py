"""Benchmark runs that can be killed and taken up again, their records, and tables of those."""

from sfda_lightning.experiments.run import Cell, Run, Stage
from sfda_lightning.experiments.runner import Results, Runner
from sfda_lightning.experiments.table import Table
from sfda_lightning.experiments.tracking import Tracking

__all__ = ["Cell", "Results", "Run", "Runner", "Stage", "Table", "Tracking"]
