"""Clients whose rows stay at real sites: as the coordinator holds them, and as each site does."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from covey.core.computation import Computation
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, Refusal
from covey.core.types import STRING, StructType, TensorType, Type
from covey.data import digest
from covey.data.client_data import ClientData
from covey.data.readers.tables.codebook import Codebook
from covey.data.readers.tables.names import Spellings
from covey.data.requests import View, recipe_of
from covey.data.variables import Variable, columns_of, variables_of


class Rules(NamedTuple):
    """What a study lets leave its sites. `clear` names what may upload without masks."""

    quorum: int
    min_rows: int = 5
    by_site: bool = False
    questions: bool = True
    clear: Sequence[str] = ()
    schema: dict[str, Any] | None = None  # if there is one, only its variables are read


class Description(NamedTuple):
    """What a site tells of its data: the type of an element, a keyed hash of the rows, which
    shows only whether they have changed, and its own limit on small counts."""

    element_type: Type
    mark: str
    min_rows: int


class Retained:
    """Stands for a client's state, which stays at its site under a `token`. The site is told to
    forget the state once this is gone, unless it is `saved` in a checkpoint."""

    def __init__(self, site: str, token: str, saved: bool = False) -> None:
        self.site, self.token, self.saved = site, token, saved
        self.forgotten: list[str] = []  # the coordinator puts its own list for the site here

    def __del__(self) -> None:
        if not self.saved:
            self.forgotten.append(self.token)

    def __deepcopy__(self, _: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<state that stays at {self.site}>"


class Link(Protocol):
    rules: Rules
    answered: Sequence[str]  # the sites that took part in the latest call

    def check(self, computation: Computation) -> object:
        """Refuses a computation that the sites would refuse."""

    def call(self, computation: Computation, argument: object) -> Any: ...

    def describe(self, clients: RemoteClients) -> dict[str, Description]:
        """Asks the sites once. Those that are absent are left out."""

    def require_open_questions(self, method: str, keywords: Mapping[str, Any]) -> None:
        """Refuses a call of the library where the sites answer only a plan."""

    def policy(self, clients: RemoteClients, wanted: Any) -> Any:
        """The study's policy with the strictest site's limit, or the `wanted` one if stricter."""


class RemoteClients(ClientData):
    """Ids, but no rows. A site makes its dataset from the `_part` of its data, by the views in
    `_steps`. If `_all_needed`, a computation fails rather than go on without a site."""

    def __init__(self, link: Link, client_ids: Iterable[str]) -> None:
        super().__init__(client_ids)
        self._link = link
        self._part: str | None = None
        self._steps: tuple[View, ...] = ()
        self._all_needed = False
        self._wanted_policy: Any = None

    @property
    def _policy(self) -> Any:
        return self._link.policy(self, self._wanted_policy)

    @_policy.setter
    def _policy(self, wanted: Any) -> None:
        self._wanted_policy = wanted

    def _viewed(self, view: View) -> Self:
        return self._changed(_steps=(*self._steps, view))

    @property
    def _as_read(self) -> Self:
        """Without the last views, as far as their types need no asking."""
        steps = self._steps
        while steps and not steps[-1].reads_files:
            steps = steps[:-1]
        return self._changed(_steps=steps)

    @functools.cached_property
    def _without_rows(self) -> ClientData | None:
        """One empty client like these, unless only the sites can tell their type."""
        if not self._steps or self._steps[-1].reads_files:
            return None
        return self._steps[-1].without_rows(self._changed(_steps=self._steps[:-1]))

    @property
    def element_type(self) -> Type:
        if self._without_rows is not None:
            return self._without_rows.element_type
        return common_type(self._types())

    @property
    def variables(self) -> dict[str, Variable]:
        """What the study's schema and the dtypes say. What a site's file says stays at the site."""
        if self._without_rows is not None:
            return self._without_rows.variables
        row, schema = self.element_type, self._link.rules.schema
        defined = Codebook.of(schema).variables if schema else {}
        names = Spellings.of(columns_of(row)).resolve(list(defined))
        variables = (definition.variable for definition in defined.values())
        return variables_of(row, dict(zip(names, variables, strict=True)))

    def preprocess(self, function: Any, **_: Any) -> ClientData:  # type: ignore[override]
        raise Refusal(
            "A site runs no function that the coordinator sends. Preprocess the rows in the "
            "`load` of the study's program."
        )

    preprocess_by_round = preprocess  # type: ignore[assignment]

    def _load(self, client_ids: Sequence[str]) -> Iterable[Dataset]:
        raise Refusal(
            "The rows stay at the sites. Pass `sites.datasets()` to a computation of the study's "
            "program. Reading, pooling and partitioning them are for simulation."
        )

    def _present(self) -> Self:
        return self._only(self._link.describe(self._as_read))._changed(_all_needed=True)

    def _only(self, client_ids: Iterable[str]) -> Self:
        fewer = self._changed()
        ClientData.__init__(fewer, client_ids)
        return fewer

    def _types(self) -> dict[str, Type]:
        return {name: found.element_type for name, found in self._link.describe(self).items()}

    def _changed(self, **fields: object) -> Self:
        changed = copy.copy(self)
        vars(changed).pop("_without_rows", None)
        vars(changed).update(fields)
        return changed

    @property
    def _digest(self) -> str:  # type: ignore[override]
        steps = [(view.name, json.dumps(view.settings(), sort_keys=True)) for view in self._steps]
        return digest.of_json([self._part, steps])

    def _fingerprint(self) -> dict[str, str]:
        content = digest.of_json([self._part, recipe_of(self._steps)])
        return super()._fingerprint() | {"content": content[:16]}

    def _marks(self) -> dict[str, str]:
        return {name: found.mark for name, found in self._link.describe(self).items()}


def names_only(element: Type) -> Type:
    """A table's type with text for each plain column. Whether a column holds integers, or any
    numbers at all, can depend on a single row, so a site does not tell."""
    columns = columns_of(element)
    plain = {name: TensorType(STRING) for name, leaf in columns.items() if leaf.shape == ()}
    return StructType(columns | plain) if columns else element


def common_type(types: Mapping[str, Type]) -> Type:
    """The type that holds all sites' elements. Tables are joined as the files of a folder are: a
    column that is text anywhere is text, and one that a site lacks can hold a missing value."""
    (first, model), *_ = ordered = sorted(types.items())
    if not (odd := [site for site, own in ordered if own != model]):
        return model
    spellings, columns = Spellings(), dict[str, list[TensorType]]()
    for own in (columns_of(own) for _, own in ordered):
        for name, leaf in zip(spellings.resolve(list(own)), own.values(), strict=True):
            columns.setdefault(name, []).append(leaf)
    shapes_differ = any(len({leaf.shape for leaf in leaves}) > 1 for leaves in columns.values())
    if shapes_differ or not all(map(columns_of, types.values())):
        raise InputError(
            f"The data of the site {odd[0]!r} is {types[odd[0]]}, but that of {first!r} is "
            f"{model}. Make them alike."
        )

    def joined(leaves: list[TensorType]) -> TensorType:
        dtypes = [leaf.dtype for leaf in leaves]
        dtype = STRING if STRING in dtypes else np.result_type(*dtypes)
        gaps = len(leaves) < len(types) and dtype.kind in "biu"
        return TensorType(np.float64 if gaps else dtype, leaves[0].shape)

    return StructType({name: joined(leaves) for name, leaves in columns.items()})


class OwnData(ClientData):
    """A site's data, as its one client. It is loaded when first needed.

    If it is a table, `read(**options)` gives the client that `read_table` makes of the site's file
    with those options. If it comes from the `load` of a program, `read` may be None.
    """

    def __init__(
        self, name: str, load: Callable[[], Dataset], read: Callable[..., ClientData] | None
    ) -> None:
        super().__init__([name])
        self._rows, self.read = functools.cache(load), read

    @property
    def element_type(self) -> Type:
        return self._rows().element_type

    def _load(self, client_ids: Sequence[str]) -> Iterable[Dataset]:
        return [self._rows()._owned_by(client_id) for client_id in client_ids]
