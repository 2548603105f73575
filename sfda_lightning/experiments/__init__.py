"""Benchmark runs that can be killed and taken up again, their records, and tables of those."""

from sfda_lightning.experiments.records import Results
from sfda_lightning.experiments.runner import Runner
from sfda_lightning.experiments.table import Table
from sfda_lightning.experiments.tracking import Tracking
from sfda_lightning.recipes.run import Cell, Run, Stage

__all__ = ["Cell", "Results", "Run", "Runner", "Stage", "Table", "Tracking"]
