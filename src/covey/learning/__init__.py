"""Models, and the algorithms that train and evaluate them."""

from covey.learning import metrics
from covey.learning.broadcast import quantized_broadcast
from covey.learning.evaluation import (
    build_federated_evaluation,
    build_functional_local_evaluation,
    build_local_evaluation,
)
from covey.learning.fed_avg import build_fed_avg
from covey.learning.functional import FunctionalModel
from covey.learning.metric_aggregators import (
    finalize_per_client,
    secure_sum_then_finalize,
    sum_then_finalize,
)
from covey.learning.metric_state import Metric
from covey.learning.model import BatchOutput, ModelWeights
from covey.learning.process import LearningProcess
from covey.learning.variable import VariableModel

__all__ = [
    "BatchOutput",
    "FunctionalModel",
    "LearningProcess",
    "Metric",
    "ModelWeights",
    "VariableModel",
    "build_fed_avg",
    "build_federated_evaluation",
    "build_functional_local_evaluation",
    "build_local_evaluation",
    "finalize_per_client",
    "metrics",
    "quantized_broadcast",
    "secure_sum_then_finalize",
    "sum_then_finalize",
]
