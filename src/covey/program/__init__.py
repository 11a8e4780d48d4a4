"""The loop around rounds: sampling, checkpoints, metrics and reports."""

from covey.core.errors import RunError
from covey.program.report.page import report
from covey.program.run import Run, open_run
from covey.program.sources import (
    ClientIdDataSource,
    ClientIdDataSourceIterator,
    DatasetDataSource,
    DatasetDataSourceIterator,
    FederatedDataSource,
    FederatedDataSourceIterator,
)
from covey.program.stopping import EarlyStopping
from covey.program.training import train

__all__ = [
    "ClientIdDataSource",
    "ClientIdDataSourceIterator",
    "DatasetDataSource",
    "DatasetDataSourceIterator",
    "EarlyStopping",
    "FederatedDataSource",
    "FederatedDataSourceIterator",
    "Run",
    "RunError",
    "open_run",
    "report",
    "train",
]
