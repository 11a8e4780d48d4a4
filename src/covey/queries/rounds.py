"""Makes one federated computation of the questions that share a round, and reads its answers."""

import contextlib
import functools
import json
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import threadpoolctl

from covey.backends import python_computation
from covey.core.computation import Computation
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputTypeError, Refusal
from covey.core.operators import federated_broadcast, federated_map, federated_sum
from covey.core.representation import structs
from covey.core.representation.containers import split
from covey.core.representation.values import borrowed, from_python, to_python, type_of
from covey.core.tracing import federated_computation
from covey.core.types import CLIENTS, SERVER, FederatedType, SequenceType, StructType, to_type
from covey.data import ClientData
from covey.queries import keyed
from covey.queries.counts import Total
from covey.queries.policy import Policy, policy_of
from covey.queries.query import Query, Question
from covey.queries.rows import Rows

MOST_NUMBERS = 2**23  # in one answer
_LARGEST = 1e300  # the sum of a thousand such numbers is still finite
_WATCHERS: ContextVar[tuple[Callable[[Query, Any], None], ...]] = ContextVar("watchers", default=())
_UPLOADS = {"by_site": "str", "by_key": keyed.COUNTS, "values": "float64[?]"}
_COMBINE: dict[str, Callable[[Any], Any]] = {
    "total": federated_sum,
    "by_site": lambda uploads: uploads,
    "by_key": keyed.aggregate_by_key,
    "values": lambda uploads: uploads,
}
_examples: weakref.WeakKeyDictionary[Question, Any] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Part:
    """A question without its numbers. It reads the round's dataset at the position `data`, and has
    the types `broadcast` and `upload`."""

    query: Query
    data: int
    broadcast: str
    upload: str
    additive: bool = False

    def __hash__(self) -> int:  # a query's settings may be lists or dicts
        return hash((self.query.name, self.data, self.broadcast, self.upload))


@dataclass(frozen=True)
class Round:
    """All that a site needs to build a round's computation. `elements` has each dataset's type."""

    parts: tuple[Part, ...]
    elements: tuple[str, ...]
    policy: Policy

    def computation(self) -> Computation:
        """It takes the parts' broadcasts, and then the datasets. It is compiled once, however often
        it is asked with other numbers."""
        return _computation(self)


@contextlib.contextmanager
def watching(watcher: Callable[[Query, Any], None]) -> Iterator[None]:
    """At a site: tells the `watcher` each query's own result, before it is flattened and masked."""
    token = _WATCHERS.set((*_WATCHERS.get(), watcher))
    try:
        yield
    finally:
        _WATCHERS.reset(token)


def check_size(*shape: int) -> None:
    """Bounds the memory that another party's settings can take at a site."""
    if math.prod(max(int(size), 1) for size in shape) > MOST_NUMBERS:
        raise Refusal(
            f"A site would have to send more than {MOST_NUMBERS:,} numbers. Ask about fewer "
            "groups or columns."
        )


def round_of(questions: Sequence[Question]) -> tuple[Round, list[ClientData]]:
    """The round that asks these questions, and the clients' data that it reads."""
    sources = list({id(each.clients): each.clients for each in questions}.values())
    parts = []
    for question in questions:
        query, clients = question.query, question.clients
        upload = _UPLOADS.get(query.release) or str(type_of(_packed(_example(question))))
        # Rows of several clients taken together would have the wrong numbers of people and sites.
        additive = policy_of(clients).is_open and query.is_additive(clients)
        position = [id(source) for source in sources].index(id(clients))
        parts.append(Part(query, position, str(question.broadcast_type), upload, additive))
    elements = tuple(str(source.element_type) for source in sources)
    return Round(tuple(parts), elements, policy_of(sources[0])), sources


def uploads_for(questions: Sequence[Question]) -> list[Any]:
    """Asks in one round. Gives what was uploaded for each question, as JSON or as arrays."""
    round_, sources = round_of(questions)
    broadcasts = tuple(question.broadcast for question in questions)
    # The clients have a core each. With threads of its own, BLAS is ten times as slow when busy.
    with _libraries().limit(limits=1, user_api="blas"):
        uploads = round_.computation()((broadcasts, *(source.datasets() for source in sources)))
    return [_received(*pair) for pair in zip(questions, uploads, strict=True)]


def answer_from(question: Question, received: Any) -> Any:
    """The answer in the containers that `measure` returns, as far as the policy releases it."""
    if question.query.release == "values":
        return received[0]
    if question.query.release != "total":
        return received
    not_finite, *sums = received
    pairs = zip(sums, not_finite, strict=True)
    leaves = [np.full(np.shape(x), np.nan)[()] if flag else np.array(x)[()] for x, flag in pairs]
    answer = structs.build(leaves, structs.outline(_example(question)))
    return _released(answer, policy_of(question.clients))


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def _received(question: Question, upload: Any) -> Any:
    if question.query.release == "by_site":
        return dict(zip(question.clients.client_ids, map(json.loads, upload), strict=True))
    if question.query.release == "by_key":
        keys = json.loads(f"[{','.join(keyed.unpack(upload[0]))}]")
        return dict(zip(keys, upload[1].tolist(), strict=True))
    if question.query.release == "values":
        return [np.unique(np.concatenate(upload))]
    return [np.asarray(array) for array in upload]


def _released(answer: Any, policy: Policy) -> Any:
    if isinstance(answer, Total):
        return policy.released(answer)
    if parts := split(answer):
        container, children = parts
        return container.build([_released(child, policy) for child in children])
    return answer


def _example(question: Question) -> Any:
    """What a client without rows would return, which shows the shapes of the total."""
    if question not in _examples:
        _examples[question] = _without_rows(question)
    return _examples[question]


def _without_rows(question: Question) -> Any:
    empty = Dataset.from_elements([], question.clients.element_type)
    type_ = question.broadcast_type
    broadcast = to_python(from_python(question.broadcast, type_), type_, borrowed)
    return _measured(question.query, Rows(empty, policy_of(question.clients)), broadcast)


def _measured(query: Query, rows: Rows, broadcast: Any) -> Any:
    with np.errstate(all="ignore"):
        return query.measure(rows, **(broadcast or {}))


def _packed(result: Any) -> tuple[np.ndarray, ...]:
    """Only finite numbers can be masked. The first array flags the others that were not."""
    arrays = []
    for leaf in map(np.asarray, structs.leaves_of(result, structs.outline(result))):
        arrays.append(leaf.astype(np.int64 if leaf.dtype.kind in "biu" else np.float64, copy=False))
    check_size(sum(array.size for array in arrays))
    finite = [array.dtype.kind == "i" or (np.abs(array) < _LARGEST).all() for array in arrays]
    sent = (array if ok else np.zeros_like(array) for array, ok in zip(arrays, finite, strict=True))
    return np.array([not ok for ok in finite], np.int64), *sent


def _client_work(part: Part, policy: Policy) -> Any:
    query = part.query
    returns = to_type(_UPLOADS.get(query.release, part.upload))
    if query.release == "by_site":
        policy.require_by_site(query.name)
    if query.release in ("by_key", "values") and not policy.is_open:
        raise Refusal(f"{query.name} would show rare values, and cannot be masked.")

    def work(broadcast: Any, dataset: Dataset) -> Any:
        result = _measured(query, Rows(dataset, policy, str(dataset._owner)), broadcast)
        for watcher in _WATCHERS.get():
            watcher(query, query.readable(result, **(broadcast or {})))
        if query.release == "by_site":
            return json.dumps(result, default=lambda value: value.tolist())
        if query.release == "by_key":
            return keyed.pack(map(json.dumps, result)), np.array(list(result.values()), np.int64)
        if query.release == "values":
            return np.unique(np.asarray(result, np.float64))
        packed = _packed(result)
        if [(x.dtype, x.shape) for x in packed] != [(t.dtype, t.shape) for t in returns.tensors]:
            raise InputTypeError(
                f"{query.name} must return the same shapes and types for any rows as for none. "
                "np.bincount gives integers for no rows: use covey.queries.sum_by. Counts by "
                "group need their `size`, and those of a condition `rows.count_where`."
            )
        return packed

    work.__name__ = query.name
    return python_computation(returns=returns, additive=part.additive)(work)


@functools.lru_cache(64)
def _computation(round_: Round) -> Computation:
    def ask(argument: Any) -> tuple[Any, ...]:
        answers = []
        for position, part in enumerate(round_.parts):
            given = federated_broadcast(argument[0][position]), argument[1 + part.data]
            uploads = federated_map(_client_work(part, round_.policy), given)
            answers.append(_COMBINE[part.query.release](uploads))
        return tuple(answers)

    ask.__name__ = ", ".join(dict.fromkeys(part.query.name for part in round_.parts))
    broadcasts = StructType(to_type(part.broadcast) for part in round_.parts)
    datasets = (FederatedType(SequenceType(element), CLIENTS) for element in round_.elements)
    computation = federated_computation(
        ask, StructType([FederatedType(broadcasts, SERVER), *datasets])
    )
    vars(computation)["_request"] = round_
    return computation
