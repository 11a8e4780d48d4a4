"""Models, and the algorithms that train and evaluate them."""

from covey.learning import metrics
from covey.learning.broadcast import quantized_broadcast
from covey.learning.evaluation import (
    build_federated_evaluation,
    build_functional_local_evaluation,
    build_local_evaluation,
)
from covey.learning.fed_avg import build_fed_avg
from covey.learning.fed_opt import fed_adagrad, fed_adam, fed_yogi
from covey.learning.fed_per import build_fed_per
from covey.learning.fed_prox import build_fed_prox
from covey.learning.fed_sgd import build_fed_sgd
from covey.learning.flax_model import from_flax
from covey.learning.functional import FunctionalModel
from covey.learning.keras_model import from_keras
from covey.learning.kmeans import build_fed_kmeans
from covey.learning.metric_aggregators import (
    finalize_per_client,
    secure_sum_then_finalize,
    sum_then_finalize,
)
from covey.learning.metric_state import Metric
from covey.learning.mime_lite import build_mime_lite
from covey.learning.model import BatchOutput, ModelWeights
from covey.learning.personalization import build_personalization
from covey.learning.process import LearningProcess, StateWithClients
from covey.learning.scaffold import build_scaffold
from covey.learning.torch_adapter import from_torch
from covey.learning.variable import VariableModel

__all__ = [
    "BatchOutput",
    "FunctionalModel",
    "LearningProcess",
    "Metric",
    "ModelWeights",
    "StateWithClients",
    "VariableModel",
    "build_fed_avg",
    "build_fed_kmeans",
    "build_fed_per",
    "build_fed_prox",
    "build_fed_sgd",
    "build_federated_evaluation",
    "build_functional_local_evaluation",
    "build_local_evaluation",
    "build_mime_lite",
    "build_personalization",
    "build_scaffold",
    "fed_adagrad",
    "fed_adam",
    "fed_yogi",
    "finalize_per_client",
    "from_flax",
    "from_keras",
    "from_torch",
    "metrics",
    "quantized_broadcast",
    "secure_sum_then_finalize",
    "sum_then_finalize",
]
