"""The loop around rounds: sampling, checkpoints, metrics, reports and experiments."""

from covey.core.errors import RunError
from covey.program import attacks
from covey.program.accounting import method_for as accountant_of
from covey.program.cohorts.devices import Devices
from covey.program.cohorts.sources import (
    ClientIdDataSource,
    ClientIdDataSourceIterator,
    DatasetDataSource,
    DatasetDataSourceIterator,
    FederatedDataSource,
    FederatedDataSourceIterator,
)
from covey.program.comparison import Comparison, compare
from covey.program.report import model_sections
from covey.program.report.page import report
from covey.program.run import Run, open_run
from covey.program.stopping import EarlyStopping
from covey.program.sweeping import sweep
from covey.program.table import Table
from covey.program.training import train

__all__ = [
    "ClientIdDataSource",
    "ClientIdDataSourceIterator",
    "Comparison",
    "DatasetDataSource",
    "DatasetDataSourceIterator",
    "Devices",
    "EarlyStopping",
    "FederatedDataSource",
    "FederatedDataSourceIterator",
    "Run",
    "RunError",
    "Table",
    "accountant_of",
    "attacks",
    "compare",
    "model_sections",
    "open_run",
    "report",
    "sweep",
    "train",
]
