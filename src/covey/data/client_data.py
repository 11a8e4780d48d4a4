"""A population of clients, each with a dataset."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from covey.core.checks import check_integer, require
from covey.core.datasets import elements, from_pytorch
from covey.core.datasets.cohort import Cohort, Lasting
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.opaque import OpaqueDataset, draws_of
from covey.core.datasets.table import Table
from covey.core.datasets.views import Views
from covey.core.errors import FederatedTypeError, InputError, InputTypeError, add_context
from covey.core.representation import structs
from covey.core.representation.values import to_dataset
from covey.core.types import STRING, SequenceType, Type
from covey.core.user_code.draws import TURNS, may_use_pytorchs_generator
from covey.core.user_code.edits import Edits
from covey.core.user_code.freezing import frozen
from covey.data import digest
from covey.data.ids import ClientIds
from covey.data.variables import Variable, variables_of

_SAMPLED_CLIENTS, _SAMPLED_ROWS = 64, 200_000


class ClientData(Lasting, abc.ABC):
    """Clients' datasets by id. All have one element type, and are read only when needed.

    >>> clients = ClientData.from_function(["a", "b"], lambda client_id: [client_id] * 2)
    >>> list(clients.dataset("b")), str(clients.element_type)
    (['b', 'b'], 'str')
    """

    _read_with: Mapping[str, Any] = MappingProxyType({})  # options of `read_table`, if it made them
    _policy: Any = None  # see `covey.queries.policy_of`
    _variables: Mapping[str, Variable] = MappingProxyType({})  # what the files said of the columns
    _needs_round = False
    _edits = Edits()

    def __init__(self, client_ids: Iterable[str]) -> None:
        self._ids = client_ids if isinstance(client_ids, ClientIds) else ClientIds(client_ids)

    @staticmethod
    def from_function(
        client_ids: Iterable[str], make_dataset: Callable[[str], Any], *, element_type: Any = None
    ) -> ClientData:
        """Clients whose data `make_dataset(client_id)` makes on demand, perhaps on several threads.

        It returns a `Dataset`, a `tf.data.Dataset`, PyTorch's `DataLoader` or `Dataset`, or a list
        of elements; for `learning.from_functions`, any object. Give `element_type` where shapes
        differ between clients, or to have the data cast.
        """
        return _Computed(client_ids, make_dataset, element_type)

    @property
    def client_ids(self) -> list[str]:
        """The ids, in a list that cannot be changed."""
        return self._ids

    @property
    @abc.abstractmethod
    def element_type(self) -> Type:
        """The type of an element of any client's dataset."""

    @property
    def variables(self) -> dict[str, Variable]:
        """What each column means, if the elements are rows of named columns.

        `read_table` knows more than the dtypes show. Splits keep that, and `preprocess` does not.
        """
        return variables_of(self.element_type, self._variables)

    def dataset(self, client_id: str) -> Dataset:
        """One client's data."""
        return self.datasets([client_id])[0]

    def datasets(self, client_ids: Iterable[str] | None = None) -> Cohort:
        """A lazy cohort of these clients, or of all. Pass it where `{T*}@CLIENTS` is expected."""
        if self._needs_round:
            raise InputError(
                "These clients' data differs by round. Say which: clients.in_round(1).datasets()."
            )
        self._edits.check()
        return Cohort(self, self._ids if client_ids is None else self._ids.checked(client_ids))

    def pooled(self) -> Dataset:
        """All clients' elements in one dataset in memory, client after client."""
        parts = [dataset for dataset in self.datasets() if len(dataset)]
        if not parts:
            return Dataset.from_elements([], self.element_type)
        if len({part._cuts is None for part in parts}) > 1:
            return Dataset.from_elements(itertools.chain(*parts), self.element_type)
        table = Table.concatenate([(part._table, part._start, part._stop) for part in parts])
        if parts[0]._cuts is None:
            return Dataset(table)
        sizes = np.concatenate([np.diff(part._bounds()) for part in parts])
        return Dataset(table, cuts=elements.cuts_for(sizes))

    def preprocess(
        self, function: Callable[[Dataset], Any], *, element_type: Any = None
    ) -> ClientData:
        """These clients, with `function` applied to a dataset each time that it is read. It keeps
        the values that its variables have now; to vary it, see `preprocess_by_round`."""
        return _Preprocessed(self, function, element_type)

    def preprocess_by_round(
        self,
        function: Callable[[Dataset, int, int], Any],
        *,
        seed: int = 0,
        element_type: Any = None,
    ) -> ClientData:
        """Like `preprocess`, with `function(dataset, round, seed)`. Its seed differs for each round
        and client, and follows from the `seed` given here.

        `program.train` says which round it is. In a loop of your own, call `in_round`.

        >>> clients = ClientData.from_function(["a"], lambda client_id: [7, 8, 9])
        >>> in_turn = clients.preprocess_by_round(lambda rows, round, seed: rows.skip(round))
        >>> [len(in_turn.in_round(number).dataset("a")) for number in (1, 2)]
        [2, 1]
        """
        return _ByRound(self, function, element_type, check_integer("The seed", seed))

    def in_round(self, number: int) -> ClientData:
        """These clients as they are in a round, counted from 1. See `preprocess_by_round`."""
        return self

    def create_tf_dataset_for_client(self, client_id: str) -> Any:
        """One client's data as a `tf.data.Dataset`."""
        return _tf_dataset(self.dataset(client_id).__iter__, self.element_type)

    def create_tf_dataset_from_all_clients(self, seed: int | None = None) -> Any:
        """All clients' elements as a `tf.data.Dataset`. With a seed, the clients are shuffled."""
        order = None if seed is None else np.random.default_rng(seed).permutation(len(self))
        cohort = self.datasets(None if order is None else [self._ids[i] for i in order])
        return _tf_dataset(lambda: itertools.chain.from_iterable(cohort), self.element_type)

    @property
    def output_types(self) -> Any:
        """The TensorFlow dtypes of an element."""
        return structs.build((s.dtype for s in _tf_specs(self.element_type)), self.element_type)

    @property
    def output_shapes(self) -> Any:
        """The TensorFlow shapes of an element."""
        return structs.build((s.shape for s in _tf_specs(self.element_type)), self.element_type)

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"ClientData({len(self)} clients)"

    @abc.abstractmethod
    def _load(self, client_ids: Sequence[str]) -> Iterable[Dataset]:
        """Yields the datasets of these known clients, each owned by its client."""

    def _inherit(self, source: ClientData) -> Self:
        """Takes over how `source` was read and what its columns mean, for rows that are its."""
        self._read_with, self._variables = dict(source._read_with), dict(source._variables)
        self._policy = source._policy
        return self

    def _sizes(self, client_ids: Sequence[str]) -> Sequence[int] | None:
        return None

    def _views(self, client_ids: Sequence[str]) -> Views | None:
        return None

    def _viewed(self, view: Any) -> ClientData:
        """See `View.of`."""
        derived = view.derive(self)
        if derived._policy != self._policy:
            derived = copy.copy(derived)
            derived._policy = self._policy
        return derived

    def _as_objects(self) -> ClientData:
        """These clients, for code that takes their data as it was made."""
        return self

    def _present(self) -> ClientData:
        """The clients that can answer now. Several computations on them see the same rows."""
        return self

    def _marks(self) -> dict[str, str]:
        """For each real site that is there, a hash of its data."""
        return {}

    def _fingerprint(self) -> dict[str, str]:
        """A summary by which a resumed run notices other data. Its keys appear in messages.

        It covers all data in memory, and files up to 256 MB; of larger files, their size and 64
        samples. Of a user's function it sees the result for the first client that has data, and
        `_function_digest` more.
        """
        return {
            "client ids": f"{len(self)} ids with the hash {digest.of_json(self._ids)[:16]}",
            "element type": str(self.element_type),
            "content": self._digest[:16],
        }

    @functools.cached_property
    def _digest(self) -> str:
        return digest.of_dataset(self._sample())

    @property
    def _function_digest(self) -> str | None:
        """A hash of what the user's functions make of many clients, or None if there are none."""
        return None

    def _sample(self) -> Dataset:
        """The first dataset that has elements, or else the last."""
        for client_id in self._ids:
            if len(dataset := self.in_round(1).dataset(client_id)):
                break
        return dataset


class _Computed(ClientData):
    """Data that a user's function makes from each client's id. Its type is the one declared, or
    else that of the first dataset with elements."""

    def __init__(
        self, client_ids: Iterable[str], function: Callable[..., Any], element_type: Any
    ) -> None:
        if not callable(function):
            raise InputTypeError(f"Expected a function that returns a dataset, not {function!r}.")
        super().__init__(client_ids)
        self._function, self._takes_turns = function, may_use_pytorchs_generator(function)
        self._declared = None if element_type is None else SequenceType(element_type).element
        self._model: tuple[Type, str] | None = None
        self._gives_pytorch_data = False

    @property
    def element_type(self) -> Type:
        if self._declared is not None:
            return self._declared
        return self._sample().element_type if self._model is None else self._model[0]

    @functools.cached_property
    def _function_digest(self) -> str:
        """The largest client shows a limit on rows that the others stay below."""
        ids, found, rows = self._ids, list[Any](), 0
        sizes = self._sizes(ids)
        largest = [] if sizes is None else [ids[int(np.argmax(sizes))]]
        for number, client_id in enumerate(largest + ids[:: -(-len(ids) // _SAMPLED_CLIENTS)], 1):
            try:
                dataset = self.in_round(number).dataset(client_id)
            except Exception:  # the run may never ask for this client, and says why if it does
                continue
            found.append((digest.of_dataset(dataset), dataset.batch_size))
            if (rows := rows + dataset.num_examples) > _SAMPLED_ROWS:
                break
        return digest.of_json(found)

    def _as_objects(self) -> ClientData:
        is_as_made = type(self) is _Computed and self._declared is None
        return self._objects if is_as_made else self

    @functools.cached_property
    def _objects(self) -> ClientData:
        return _Objects(self._ids, self._function, None)

    def _arguments(self, client_ids: Sequence[str]) -> Iterable[Any]:
        """What the function is given for each client."""
        return client_ids

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        row_type, unbatched = None, False  # of the last dataset that passed unchanged
        for client_id, argument in zip(client_ids, self._arguments(client_ids), strict=True):
            dataset = self._call(argument, client_id)
            # A lazy dataset checks each element as it is read.
            if not dataset.is_lazy and (
                dataset._table.row_type is not row_type or (dataset._cuts is None) != unbatched
            ):
                given, dataset = dataset, self._checked(dataset, client_id)
                if dataset is given and len(dataset):
                    row_type, unbatched = dataset._table.row_type, dataset._cuts is None
            yield dataset if dataset._owner == client_id else dataset._owned_by(client_id)

    def _apply(self, argument: Any, client_id: str) -> Any:
        return self._function(argument)

    def _made(self, argument: Any, client_id: str) -> Any:
        """A function that gives PyTorch's data is called with seeded generators. Only its result
        shows that it does, so the first such result is made twice."""
        if not self._gives_pytorch_data:
            with TURNS if self._takes_turns else contextlib.nullcontext():
                result = self._apply(argument, client_id)
            if type(result) is Dataset or not from_pytorch.is_pytorch_data(result):
                return result
            self._gives_pytorch_data = True
        with draws_of(client_id):
            return self._apply(argument, client_id)

    def _call(self, argument: Any, client_id: str) -> Dataset:
        try:
            result = self._made(argument, client_id)
            if self._declared is not None:
                return to_dataset(result, self._declared)
            if type(result) is Dataset:
                return result
            empty = isinstance(result, list) and not result
            return to_dataset(result, SequenceType("int32").element if empty else None)
        except Exception as error:
            add_context(error, f"  in the data of client {client_id!r}")
            raise

    def _checked(self, dataset: Dataset, client_id: str) -> Dataset:
        if self._declared is not None:
            return dataset
        if self._model is None:
            if not len(dataset):
                return dataset
            self._model = dataset.element_type, client_id
        cure = "Make them alike, or pass an element_type= that holds both."
        require_type(dataset, client_id, *self._model, cure)
        return dataset._as(self._model[0])


class _Objects(_Computed):
    def _call(self, argument: Any, client_id: str) -> Dataset:
        return OpaqueDataset(functools.partial(self._function, client_id), client_id)


class _Preprocessed(_Computed):
    _round: int

    def __init__(self, source: ClientData, function: Callable[..., Any], element_type: Any):
        super().__init__(source._ids, frozen(function), element_type)
        self._source, self._needs_round = source, source._needs_round
        self._edits = source._edits.including(function, cure="To vary it, use preprocess_by_round.")

    def in_round(self, number: int) -> ClientData:
        if not self._needs_round:
            return self
        fixed = copy.copy(self)
        fixed._round, fixed._needs_round = check_integer("The round", number), False
        fixed._source = self._source.in_round(number)
        for cached in ("_digest", "_function_digest"):
            vars(fixed).pop(cached, None)
        return fixed

    def _arguments(self, client_ids: Sequence[str]) -> Iterable[Any]:
        return self._source._load(client_ids)

    def _call(self, argument: Any, client_id: str) -> Dataset:
        return super()._call(argument, client_id)._derived_from(argument)

    def _sizes(self, client_ids: Sequence[str]) -> Sequence[int] | None:
        return self._source._sizes(client_ids)

    @functools.cached_property
    def _digest(self) -> str:
        return digest.of_json([self._source._digest, digest.of_dataset(self._sample())])


class _ByRound(_Preprocessed):
    def __init__(self, source: ClientData, function: Callable[..., Any], type_: Any, seed: int):
        super().__init__(source, function, type_)
        self._seed, self._needs_round = seed, True

    def _apply(self, argument: Any, client_id: str) -> Any:
        seed = int(digest.of_json([self._seed, self._round, client_id])[:8], 16)
        return self._function(argument, self._round, seed)


def require_type(dataset: Dataset, client_id: str, want: Type, model_id: str, cure: str) -> None:
    """Refuses a dataset whose type is not `want`, which is that of the client `model_id`.

    Fields may come in another order. An empty dataset fits every type.
    """
    if len(dataset) and (problem := _difference(dataset.element_type, want)):
        raise FederatedTypeError(
            f"The data of client {client_id!r} differs from that of client {model_id!r}: "
            f"{problem}. {cure}"
        )


def _difference(got: Type, want: Type) -> str | None:
    found, wanted = (dict(zip(structs.paths(t), t.tensors, strict=True)) for t in (got, want))
    if "" in found.keys() ^ wanted.keys():
        return f"its elements are {got}, not {want}"
    missing = [f"it lacks the field {name!r}" for name in wanted if name not in found]
    extra = [f"it has the extra field {name!r}" for name in found if name not in wanted]
    if missing or extra:
        return " and ".join(missing[:1] + extra[:1])
    for name, leaf in wanted.items():
        if not leaf.is_assignable_from(found[name]):
            subject = f"its field {name!r} is" if name else "its elements are"
            return f"{subject} {found[name]}, not {leaf}"
    return None


def _tf_specs(element: Type) -> list[Any]:
    tf = require("tensorflow", extra="tensorflow")
    return [
        tf.TensorSpec(t.shape, "string" if t.dtype == STRING else t.dtype) for t in element.tensors
    ]


def _tf_dataset(make_elements: Callable[[], Iterable[Any]], element: Type) -> Any:
    """A `tf.data.Dataset` that calls `make_elements` anew for each pass."""
    from_generator = require("tensorflow", extra="tensorflow").data.Dataset.from_generator
    return from_generator(
        make_elements, output_signature=structs.build(_tf_specs(element), element)
    )
