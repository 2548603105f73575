"""What adaptation changed: a table of predictions, an HTML report, and the same in Weights & Biases."""

from sfda_lightning.reporting.callback import WriteReport
from sfda_lightning.reporting.predictions import Prediction, read_predictions, write_predictions
from sfda_lightning.reporting.report import Report
from sfda_lightning.reporting.verdict import Verdict

__all__ = ["Prediction", "Report", "Verdict", "WriteReport", "read_predictions", "write_predictions"]
