"""What a site computes for an order, from its own data. Nothing here reaches the network."""

import base64
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from covey.backends.evaluate import Names, prepared
from covey.core import entropy
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.opaque import OpaqueDataset, takes_objects
from covey.core.errors import FederatedTypeError, InputError, Refusal, spelling_keywords
from covey.core.representation import codec, values
from covey.core.representation.values import RuntimeValue
from covey.core.types import Type
from covey.data import ClientData, FromTensorSlicesClientData, digest, read_table
from covey.data.readers.tables import codebook
from covey.data.readers.tables.addresses import hiding_passwords
from covey.data.remote import OwnData, names_only
from covey.data.requests import recipe_of
from covey.formats import PathLike
from covey.frame import visible_ids
from covey.queries import Query, View, with_policy
from covey.runtime.executor import Clients
from covey.runtime.local.worker import Worker
from covey.runtime.shards import Partial, Strategy, Task
from covey.sites.catalog import Catalog, Reference
from covey.sites.failures import LOG
from covey.sites.fixed_point import Fault
from covey.sites.keys import Key
from covey.sites.messages import parse, quoted
from covey.sites.protocol import UPLOADS, Protocol, SiteStage, check_finite, limit_of
from covey.sites.state import Lost, State

SiteData = PathLike | Sequence[PathLike]  # what --data gives, once or several times


class Uploads(NamedTuple):
    """All that is to leave for a stage: the `terms` of its sums, and what goes in the `clear`.
    `sends` says in words what a built-in request sends. With a `fault`, the terms stay here."""

    title: str
    sends: list[str]
    site_stage: SiteStage
    terms: list[np.ndarray]
    clear: RuntimeValue
    are_queries: bool
    fault: Fault | None


class Work:
    def __init__(
        self,
        catalog: Catalog,
        key: Key,
        state: State,
        data: SiteData,
        form: Mapping[str, Any],
    ) -> None:
        self.catalog, self._key, self.state = catalog, key, state
        self._name, self._path, self._min_rows = key.party.name, data, catalog.policy.min_rows
        schema = codebook.at_site(catalog.study.schema, form.get("schema"), self._name)
        self._form = {**form, "schema": schema}
        self._held: tuple[tuple[str, str, int], Clients] | None = None  # for a call's next stage
        self.protocol = functools.lru_cache(32)(
            lambda name: Protocol(catalog.find(name), catalog.study.rules)
        )
        self.round = ""
        self.reread()

    def reread(self) -> None:
        """Forgets the data, so that the next order reads the file as it is then."""
        self.parts = functools.cache(self._parts)
        self._data = functools.lru_cache(16)(self._derived)
        self._mark = functools.cache(self._marked)
        self._typed = functools.lru_cache(4)(self._dataset)

    def check_data(self) -> None:
        """At the start. A file is only looked for: its readers would take 60 MB while the site
        waits."""
        self.state.keyed_hash(self._key, b"")  # its secret is stored before the key can change
        is_path = isinstance(self._path, str | os.PathLike)
        is_there = is_path and os.path.exists(os.path.expanduser(str(self._path)))
        if self.catalog.study.settings["program"] or not is_there:
            self.describe({"part": None, "steps": []})
            self.reread()  # the first coordinator may come much later

    def note_request(self, request: str, order: dict[str, Any]) -> None:
        if "describe" in order:
            self.state.audit("request", request=request, **order["describe"], kind="describe")
            return
        shown = {name: order[name] for name in ("stage", "sites", "rows", "broadcast")}
        self.state.audit(
            "request", request=request, kind="compute", name=parse(order["name"], dict), **shown
        )

    def begin_round(self, name: str) -> None:
        """Says which round the next orders belong to. The same name is the same round again."""
        self.round = name

    def admit(self, protocol: Protocol, order: dict[str, Any]) -> None:
        """Refuses an order that its catalog knows, but that may not be answered now."""
        self.catalog.study.require_running()

    def describe(self, rows: dict[str, Any]) -> dict[str, Any]:
        self.catalog.study.require_running()
        recipe = _recipe(rows)
        element_type, study = self._data(recipe).element_type, self.catalog.study
        is_declared = study.settings["program"] or study.schema
        if not is_declared or self._is_read_anew(rows):
            element_type = names_only(element_type)
        return {"type": str(element_type), "mark": self._mark(recipe), "min_rows": self._min_rows}

    def compute(
        self,
        order: dict[str, Any],
        own: dict[str, Any],
        fetch: Callable[[], codec.Buffer],
        again: bool = False,
    ) -> Uploads:
        """Runs a stage. It calls `fetch` for the broadcast once the order has passed its checks. A
        stage that is run `again`, with the same noise, costs no more privacy."""
        protocol, number = self.protocol(order["name"]), order["stage"]
        if order["plan"] != protocol.digest or number >= len(protocol.stages):
            raise Refusal(
                f"The site compiles {protocol.entry.title} to other stages than the coordinator. "
                "Install the same versions of covey and of the program's libraries everywhere."
            )
        site_stage, held, self._held = protocol.stages[number], self._held, None
        if order["broadcast"]["size"] > limit_of(site_stage.broadcast):
            raise Refusal("The broadcast is larger than its type allows.")
        self.admit(protocol, order)
        for title in protocol.entry.titles if protocol.costs is None else ():
            self.state.ledger.allow_exact(title)
        if number and not (held and held[0] == (order["call"], order["name"], number)):
            raise Lost
        clients = held[1] if held and number else self._begin(protocol, order, own)
        sent = site_stage.without_hashes(_received(fetch(), site_stage.broadcast))
        server: Names = {
            each.name: value for each, value in zip(site_stage.sent, sent, strict=True)
        }
        if not again and protocol.costs and (uses := protocol.costs[number]):
            self.state.audit("privacy", name=protocol.entry.title, **self.state.ledger.charge(uses))
        with entropy.at_a_site():
            clients.run(site_stage.at_site, server, _alone)
        (uploads,) = clients.values.pop(UPLOADS)
        with np.errstate(all="ignore"):
            terms = [x for i, parts in site_stage.sums.items() for x in parts.terms(np, uploads[i])]
        released = tuple(clients.values[each.name][0] for each in site_stage.stage.released)
        clear = tuple(uploads[index] for index in site_stage.folds), released
        check_finite("The site's upload", clear)
        fault = _fault_of(site_stage, server, uploads, terms)
        if fault:
            reason = f"{fault} The site sends noise in its place, and is not named."
            self.state.audit("failure", name=protocol.entry.title, reason=reason)
            LOG.warning(reason)
        if number + 1 < len(protocol.stages):
            self._held = (order["call"], order["name"], number + 1), clients
        elif protocol.state is not None and protocol.keeps and protocol.keeps.advances:
            (after,) = clients.values[str(protocol.staged.outputs[-1])]
            gives = protocol.entry.computation.type_signature.result.leaves[-1].parts[0]
            takes = protocol.types[protocol.state]  # it may have a dict's keys in another order
            after = values.from_python(values.to_python(after, gives, values.borrowed), takes)
            self.state.keep(order["call"], after, takes)
        entry, arrays = protocol.entry, list(map(np.asarray, terms))
        are_queries = any(isinstance(request, Query) for request in entry.requests)
        analyses = (name for each in entry.requests for name in self.catalog.analyses_of(each))
        title = ", ".join(dict.fromkeys(analyses)) or entry.title
        return Uploads(title, entry.sends, site_stage, arrays, clear, are_queries, fault)

    def _begin(self, protocol: Protocol, order: dict[str, Any], own: dict[str, Any]) -> Clients:
        if self._name not in order["sites"] or len(order["rows"]) != len(protocol.rows):
            raise Refusal("The order does not fit the computation.")
        for token in own["forget"]:
            self.state.forget(token)
        given = _received(base64.b64decode(own["values"]), protocol.given)
        inputs = dict(zip(protocol.values, given, strict=True))
        for index, rows, mark in zip(protocol.rows, order["rows"], own["marks"], strict=True):
            if mark is not None and mark != self.mark_of(rows):
                raise Refusal("The site's data has changed since the coordinator connected.")
            if protocol.entry.is_built_in:
                self._check_built_in(protocol, rows)
            inputs[index] = self._typed(_recipe(rows), type_ := protocol.types[index], type_.key)
        if protocol.state is not None and protocol.keeps:
            type_, token = protocol.types[protocol.state], own["state"]
            first = values.from_python(protocol.keeps.start, type_) if token is None else None
            inputs[protocol.state] = first if token is None else self.state.kept(token, type_)
        position, count = order["sites"].index(self._name), len(protocol.staged.inputs)
        columns = ([inputs.get(index)] for index in range(count))
        return Clients(protocol.staged, columns, range(position, position + 1))

    def mark_of(self, rows: dict[str, Any]) -> str:
        """The keyed hash of the data from which these rows derive."""
        return self._mark(self._as_read(rows))

    def _check_built_in(self, protocol: Protocol, rows: dict[str, Any]) -> None:
        clients = self._data(_recipe(rows))
        if visible_ids(clients):
            raise Refusal("Built-in queries see no record numbers. Use covey.frame.read.")
        is_loaded = self.catalog.program.names.get("load") and not self._is_read_anew(rows)
        if is_loaded and self.catalog.study.schema:
            raise Refusal("Built-in queries see only the schema's variables. Use covey.frame.read.")
        if protocol.entry.clear is not None:
            self.catalog.policy.require_for_clear(clients.dataset(self._name).num_examples)

    def _is_read_anew(self, rows: dict[str, Any]) -> bool:
        """Whether these rows derive from a reading of the table, by the schema if there is one."""
        return any(self._view(step).reads_files for step in rows["steps"][:1])

    def _as_read(self, rows: dict[str, Any]) -> str:
        """The recipe of the data that the site has described, from which these rows derive."""
        steps = list(rows["steps"])
        while steps and not self._view(steps[-1]).reads_files:
            steps.pop()
        return _recipe(rows | {"steps": steps})

    def _view(self, step: str) -> View:
        return self.catalog.view(msgspec.json.decode(step, type=Reference))

    def _parts(self) -> dict[str | None, OwnData]:
        """The site's datasets by name. The first is also there under None."""
        load = self.catalog.program.names.get("load")
        if not load:
            return {None: OwnData(self._name, lambda: self._read().pooled(), self._read)}
        given = [self._path] if isinstance(self._path, str | os.PathLike) else self._path
        texts = [os.fspath(each) for each in given]
        with spelling_keywords(), hiding_passwords(*texts):
            loaded = load(texts[0] if len(texts) == 1 else texts)
        named = loaded if isinstance(loaded, Mapping) else {None: loaded}
        if any(map(takes_objects, self.catalog.program.computations.values())):
            named = {name: _as_object(rows) for name, rows in named.items()}
        parts = {
            name: OwnData(self._name, functools.partial(_as_dataset, rows), self._agreeing(rows))
            for name, rows in named.items()
        }
        return {None: next(iter(parts.values()))} | parts

    def _agreeing(self, rows: Any) -> Callable[..., ClientData] | None:
        """How the built-in questions read what a program has loaded, if there is a schema."""

        def read(**options: Any) -> ClientData:
            table = {self._name: _as_dataset(rows).columns()}
            return read_table(table, schema=self._form["schema"], **options)

        return read if self._form["schema"] else None

    def _read(self, **options: Any) -> ClientData:
        table = read_table(self._path, **self._form, **options)
        return FromTensorSlicesClientData({self._name: table.pooled()})._inherit(table)

    def _derived(self, recipe: str) -> ClientData:
        part, steps = json.loads(recipe)
        if steps:
            view = self._view(steps[-1])
            self.state.ledger.allow_exact(view.name)
            return view.of(self._data(json.dumps([part, steps[:-1]])))
        if part not in (parts := self.parts()):
            raise Refusal(f"The program's `load` gives no dict with the part {quoted(part)}.")
        return with_policy(parts[part], self.catalog.policy)

    def _marked(self, recipe: str) -> str:
        rows = self._data(recipe).dataset(self._name)
        part, steps = json.loads(recipe)
        derivation = json.dumps([part, recipe_of(map(self._view, steps))])
        return self.state.keyed_hash(self._key, f"{derivation} {digest.of_dataset(rows)}".encode())

    def _dataset(self, recipe: str, type_: Type, _: str) -> Dataset:
        rows = self._data(recipe).dataset(self._name)
        try:
            return values.from_python(rows, type_)
        except FederatedTypeError as error:
            raise Refusal(
                f"The site's data is {rows.element_type}*, and does not fit {type_}."
            ) from error


def _recipe(rows: dict[str, Any]) -> str:
    if len(rows["steps"]) > 32:
        raise Refusal("The data is derived in too many steps.")
    return json.dumps([rows["part"], rows["steps"]])


def _as_object(rows: Any) -> Any:
    return rows if isinstance(rows, ClientData | Dataset) else OpaqueDataset.of(rows)


def _as_dataset(rows: Any) -> Dataset:
    return rows.pooled() if isinstance(rows, ClientData) else values.to_dataset(rows)


def _received(buffer: codec.Buffer, type_: Type) -> RuntimeValue:
    try:
        value = codec.decode(buffer, type_)
    except InputError as error:
        raise Refusal(str(error)) from None
    check_finite("What the coordinator sent", value, infinities=True)  # as in attention's masks
    return value


def _alone(stage: Any, task: Task) -> Partial:
    return Worker(stage, task, Strategy()).run(task)


def _fault_of(site_stage: SiteStage, server: Names, uploads: Any, terms: list[Any]) -> Fault | None:
    for index in site_stage.bounded:
        parts = site_stage.sums[index]
        (report,) = prepared(site_stage, site_stage.stage.aggregations[index].report)
        try:
            report(server)(parts.accumulate.run((parts.zero.run(None), uploads[index])))
        except InputError:
            return Fault.OUT_OF_BOUND
    try:
        check_finite("The site's upload", tuple(terms))
    except Refusal:
        return Fault.NOT_FINITE
    return None
