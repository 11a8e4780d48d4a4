"""Models, and the algorithms that train and evaluate them."""

from covey.learning import kit, metrics
from covey.learning.adaptive_optimizers import fed_adagrad, fed_adam, fed_yogi
from covey.learning.algorithms.dp_sgd import build_dp_sgd
from covey.learning.algorithms.fed_avg import build_fed_avg
from covey.learning.algorithms.fed_buff import build_fed_buff
from covey.learning.algorithms.fed_per import build_fed_per
from covey.learning.algorithms.fed_prox import build_fed_prox
from covey.learning.algorithms.fed_sgd import build_fed_sgd
from covey.learning.algorithms.kmeans import build_fed_kmeans
from covey.learning.algorithms.mime_lite import build_mime_lite
from covey.learning.algorithms.personalization import build_personalization
from covey.learning.algorithms.scaffold import build_scaffold
from covey.learning.broadcast import quantized_broadcast
from covey.learning.evaluation import (
    build_federated_evaluation,
    build_functional_local_evaluation,
    build_local_evaluation,
)
from covey.learning.metrics.aggregators import (
    finalize_per_client,
    secure_sum_then_finalize,
    sum_then_finalize,
)
from covey.learning.metrics.sums import Metric
from covey.learning.models.base import BatchOutput, ModelWeights
from covey.learning.models.flax_model import from_flax
from covey.learning.models.functional import FunctionalModel
from covey.learning.models.functions.flower import from_flower
from covey.learning.models.functions.model import ClientInfo, from_functions
from covey.learning.models.keras.model import from_keras
from covey.learning.models.pytorch import from_torch
from covey.learning.models.variable import VariableModel
from covey.learning.process import LearningProcess, StateWithClients

__all__ = [
    "BatchOutput",
    "ClientInfo",
    "FunctionalModel",
    "LearningProcess",
    "Metric",
    "ModelWeights",
    "StateWithClients",
    "VariableModel",
    "build_dp_sgd",
    "build_fed_avg",
    "build_fed_buff",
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
    "from_flower",
    "from_functions",
    "from_keras",
    "from_torch",
    "kit",
    "metrics",
    "quantized_broadcast",
    "secure_sum_then_finalize",
    "sum_then_finalize",
]
