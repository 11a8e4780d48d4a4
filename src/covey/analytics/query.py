"""Runs a question on the clients, or adds it to the federated computation being traced."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import covey
from covey import CLIENTS, Dataset, FederatedType, SequenceType, Type, Value
from covey.core.errors import FederatedTypeError, InputTypeError, Refusal
from covey.data import ClientData
from covey.queries import policy_of

# Whose data a question is about. Inside a `federated_computation` it is `{T*}@CLIENTS`.
Clients = ClientData | Iterable[Any] | Value


def ask(clients: Clients, question: Callable[[Value], Any], present: Callable[[Any], Any]) -> Any:
    """Runs `question`, a function from `{T*}@CLIENTS` to a value at the server, on the clients'
    datasets, and returns `present(that value)`.

    Given a traced value it returns `question(clients)`, which joins the computation being traced.

    >>> ask([[1, 2], [3]], lambda data: covey.federated_sum(covey.sequence_sum(data)), int)
    6
    """
    if isinstance(clients, Value):
        return question(clients)
    source = getattr(clients, "source", clients)
    if isinstance(source, ClientData) and not policy_of(source).is_open:
        raise Refusal(
            "Sites answer count, histogram, quantiles, moments, summarize and top_k_words, by "
            "masked sums. Any other question would show rare values, or is code that they have "
            "not seen: make it a computation of the study's program."
        )
    datasets, element = _datasets(clients)
    takes = FederatedType(SequenceType(element), CLIENTS)
    return present(covey.federated_computation(question, takes)(datasets))


def local(name: str, function: Any, returns: Any, **promises: bool) -> Any:
    """A `python_computation`, under the name that `explain` shows."""

    def named(*arguments: Any) -> Any:
        return function(*arguments)

    named.__name__ = name
    return covey.python_computation(returns=returns, **promises)(named)


def apply(name: str, function: Any, returns: Any, *values: Any, **promises: bool) -> Value:
    """Calls `function(*values)` where the values are."""
    return covey.federated_map(local(name, function, returns, **promises), values)


def _datasets(clients: Any) -> tuple[Iterable[Any], Type]:
    """Each client's dataset, and the type of their elements."""
    if isinstance(clients, ClientData):
        return clients.datasets(), clients.element_type
    if isinstance(getattr(clients, "source", None), ClientData):  # a cohort, which stays lazy
        return clients, clients.source.element_type
    if isinstance(clients, str | Mapping | Dataset) or not isinstance(clients, Iterable):
        raise InputTypeError(
            f"Expected a ClientData, a cohort or a list with a dataset for each client, but got "
            f"one {type(clients).__name__}. To read a table, use covey.data.read_table."
        )
    datasets = list(map(_typed, clients))
    typed = sorted((d for d in datasets if isinstance(d, Dataset)), key=lambda d: not len(d))
    return datasets, typed[0].element_type if typed else covey.to_type("str")


def _typed(data: Any) -> Any:
    """One client's elements as a Dataset. An empty list has no type, and stays as it is."""
    if isinstance(data, Dataset) or (isinstance(data, list) and not data):
        return data
    if hasattr(data, "element_spec"):  # a tf.data.Dataset
        return Dataset.from_elements(data.as_numpy_iterator(), data.element_spec)
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        cure = "Pass a list of elements, or columns as Dataset.from_tensor_slices(columns)."
        raise FederatedTypeError(f"Expected a sequence but got a {type(data).__name__}. {cure}")
    return Dataset.from_elements(data)
