"""Models, and the algorithms that train and evaluate them."""

from covey.learning.evaluation import build_federated_evaluation
from covey.learning.fed_avg import build_fed_avg
from covey.learning.functional import FunctionalModel
from covey.learning.metric_state import Metric
from covey.learning.model import ModelWeights
from covey.learning.process import LearningProcess

__all__ = [
    "FunctionalModel",
    "LearningProcess",
    "Metric",
    "ModelWeights",
    "build_fed_avg",
    "build_federated_evaluation",
]
