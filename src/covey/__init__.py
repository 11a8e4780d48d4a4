"""Federated learning, evaluation and analytics over data that stays split among many clients."""

from covey.core import working_folder  # noqa: F401

# isort: split

import importlib
from typing import TYPE_CHECKING, Any

from covey import compiler, runtime
from covey.backends import jax_computation, python_computation, tf_computation
from covey.compiler.explain import explain
from covey.core.checks import lazy_names
from covey.core.computation import Computation
from covey.core.datasets.dataset import Dataset
from covey.core.errors import (
    CoveyError,
    FederatedTypeError,
    InputError,
    InputTypeError,
    PlacementError,
)
from covey.core.operators import (
    federated_aggregate,
    federated_broadcast,
    federated_eval,
    federated_index,
    federated_map,
    federated_max,
    federated_mean,
    federated_min,
    federated_secure_select,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
    federated_select,
    federated_sum,
    federated_value,
    federated_zip,
    sequence_map,
    sequence_reduce,
    sequence_sum,
)
from covey.core.representation.structs import build as from_leaves
from covey.core.representation.structs import leaves_of
from covey.core.representation.structs import paths as leaf_names
from covey.core.tracing import Value, federated_computation
from covey.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    to_type,
)

if TYPE_CHECKING:
    from covey import (
        aggregators,
        analytics,
        data,
        frame,
        learning,
        plans,
        privacy,
        program,
        queries,
        report,
        sites,
        stats,
        tabular,
        templates,
    )

__all__ = [
    "CLIENTS",
    "SERVER",
    "Computation",
    "CoveyError",
    "Dataset",
    "FederatedType",
    "FederatedTypeError",
    "FunctionType",
    "InputError",
    "InputTypeError",
    "PlacementError",
    "SequenceType",
    "StructType",
    "TensorType",
    "Type",
    "Value",
    "aggregators",
    "analytics",
    "compiler",
    "data",
    "explain",
    "federated_aggregate",
    "federated_broadcast",
    "federated_computation",
    "federated_eval",
    "federated_index",
    "federated_map",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_secure_select",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "frame",
    "from_leaves",
    "jax_computation",
    "leaf_names",
    "learning",
    "leaves_of",
    "plans",
    "privacy",
    "program",
    "python_computation",
    "queries",
    "report",
    "runtime",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
    "sites",
    "stats",
    "tabular",
    "templates",
    "tf_computation",
    "to_type",
]


_subpackage, __dir__ = lazy_names(__name__, __all__, {})


def __getattr__(name: str) -> Any:
    """Imports a subpackage on first use, so that `import covey` stays quick."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    return _subpackage(name)
