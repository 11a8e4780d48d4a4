"""The kit for writing learning algorithms. Every built-in algorithm is written with it.

An algorithm states a client's step, the server's step and what each keeps. `build_algorithm` adds
metrics, buffers, aggregators and the screening of bad updates, for a model in any framework.
"""

from covey.learning.kit.algorithm import build_algorithm
from covey.learning.kit.client import Client, ClientResult, Snapshot, client_computation
from covey.learning.kit.privacy import private_rows, require_original_rows
from covey.learning.kit.screening import Weighting
from covey.learning.kit.server import Server
from covey.learning.models.base import Model
from covey.learning.models.local_work import Amount
from covey.learning.optimizers import Optimizer, optimizer_for_round
from covey.learning.process import LearningProcess
from covey.learning.trees import Weights

__all__ = [
    "Client",
    "ClientResult",
    "Server",
    "Snapshot",
    "build_algorithm",
    "client_computation",
    "optimizer_for_round",
    "private_rows",
    "require_original_rows",
]
__all__ += [
    "Amount",
    "LearningProcess",
    "Model",
    "Optimizer",
    "Weighting",
    "Weights",
]  # for annotations
