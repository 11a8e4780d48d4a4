"""The runtime for real sites: it does the server's work, and has the sites do the rest."""

import base64
import dataclasses
import functools
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from covey.backends.evaluate import Names, prepared
from covey.compiler.stages import Stage
from covey.core.computation import Computation
from covey.core.datasets.cohort import Cohort
from covey.core.errors import InputError, Refusal, SiteError, warn
from covey.core.representation import codec, structs, values
from covey.core.types import to_type, unplaced
from covey.data import digest
from covey.data.remote import Description, RemoteClients, Retained
from covey.queries import OPEN, Policy
from covey.runtime.executor import serve
from covey.sites.catalog import Catalog
from covey.sites.protocol import Protocol, SiteStage, check_finite
from covey.sites.transport import Gathering, Interrupted, Reasons

T = TypeVar("T")
_RESTARTS = 10  # of sites, within one call


class SiteRuntime:
    """`gather(order, sites)` starts a request, and is None once the coordinator has stopped."""

    def __init__(self, catalog: Catalog, gather: Callable[..., Gathering]) -> None:
        self.catalog, self.rules = catalog, catalog.study.rules
        self.gather: Callable[..., Gathering] | None = gather
        self.answered: Sequence[str] = ()
        self.requests = 0
        self.check = functools.lru_cache(32)(lambda each: Protocol(catalog.entry(each), self.rules))
        self.forgotten: dict[str, list[str]] = defaultdict(list)
        self.marks: dict[tuple[str, str], str] = {}  # by site, and by how the rows are derived
        self._described: dict[tuple[object, ...], dict[str, Description]] = {}
        self._min_rows = catalog.policy.min_rows  # the strictest that a site has told
        self._one_at_a_time = threading.RLock()

    def describe(self, clients: RemoteClients) -> dict[str, Description]:
        def attempt(sites: Sequence[str], least: int) -> tuple[dict[str, Description], Reasons]:
            assert self.gather
            gathering = self.gather({"describe": self.rows(clients)}, sites)
            descriptions = {
                site: Description(to_type(told["type"]), told["mark"], told["min_rows"])
                for site, told in gathering.describe(least).items()
            }
            return descriptions, gathering.absent

        if self.catalog.study.plan is not None and clients._without_rows is not None:
            return self._from_snapshots(clients)
        key = clients._digest, *clients.client_ids
        if key not in self._described:
            self._described[key] = self._with_quorum(
                clients.client_ids, clients._all_needed, attempt
            )
            for site, found in self._described[key].items():
                self.marks.setdefault((site, clients._digest), found.mark)
                self._min_rows = max(self._min_rows, found.min_rows)
        return self._described[key]

    def _from_snapshots(self, clients: RemoteClients) -> dict[str, Description]:
        """A view of a snapshot changes only with that, so no site need be asked."""
        described = self.describe(clients._changed(_steps=()))
        return {
            site: Description(
                clients.element_type,
                digest.of_json([each.mark, clients._digest])[:32],
                each.min_rows,
            )
            for site, each in described.items()
        }

    def require_open_questions(self, method: str, keywords: Mapping[str, Any]) -> None:
        self.catalog.require_open_questions(method, keywords)

    def token_for(self, call: "Call") -> str:
        """A name for an attempt at a call, under which sites keep what it leaves with them."""
        return secrets.token_hex(16)

    def policy(self, clients: RemoteClients, wanted: Policy | None) -> Policy:
        if not self._described:
            self.describe(clients._as_read)
        policy = dataclasses.replace(self.catalog.policy, min_rows=self._min_rows)
        return policy.at_least(wanted or OPEN)

    def rows(self, clients: RemoteClients) -> dict[str, Any]:
        references = map(self.catalog.reference, clients._steps)
        steps = [msgspec.json.encode(each, order="sorted").decode() for each in references]
        return {"part": clients._part, "steps": steps}

    def call(self, computation: Computation, argument: object) -> Any:
        call = Call(self, self.check(computation), argument)
        all_needed = any(source._all_needed for source in call.sources)
        return self._with_quorum(call.sites, all_needed, call.attempt)

    def _with_quorum(
        self,
        invited: Sequence[str],
        all_needed: bool,
        attempt: Callable[[Sequence[str], int], tuple[T, Reasons]],
    ) -> T:
        """A result never mixes cohorts: if a site leaves one, all begins again without it."""
        if self.gather is None:
            raise InputError("The coordinator has stopped. Use the sites within their `with`.")
        if len(set(invited)) < max(len(invited), self.rules.quorum):
            raise Refusal(
                f"The study's quorum is {self.rules.quorum} different sites, but the cohort is "
                f"{list(invited)}. A total over fewer would say too much of each."
            )
        least, sites = len(invited) if all_needed else self.rules.quorum, invited
        absent: Reasons = {}
        with self._one_at_a_time:
            for _ in range(_RESTARTS + len(invited)):
                try:
                    result, reasons = attempt(sites, least)
                except Interrupted as error:
                    restarted = [site for site, why in error.reasons.items() if why is None]
                    absent |= {site: why for site, why in error.reasons.items() if why}
                    sites = [site for site in error.cohort if site not in absent]
                    if len(sites) < least:
                        break
                    continue
                self.answered = [site for site in sites if site not in reasons]
                if absent := absent | reasons:
                    warn(f"This result is without {', '.join(absent)}.{_listed(absent)}")
                return result
            else:
                absent |= dict.fromkeys(restarted, "It was restarted again and again.")
        raise TooFewSites(least, absent)


class TooFewSites(SiteError):
    def __init__(self, least: int, reasons: Reasons) -> None:
        super().__init__(f"{least} sites are needed, and too few answered.{_listed(reasons)}")
        self.reasons = reasons


def _listed(reasons: Reasons) -> str:
    return "".join(f"\n  {site}: {why}" for site, why in reasons.items())


class Call:
    """A computation with its checked argument."""

    def __init__(self, runtime: SiteRuntime, protocol: Protocol, argument: object) -> None:
        self.runtime, self.protocol = runtime, protocol
        type_ = protocol.entry.computation.type_signature
        self.result, parameter = type_.result, type_.parts[0]
        given = structs.leaves_of(argument, parameter)
        cohorts = [given[index] for index in protocol.rows]
        if not cohorts or not all(isinstance(c, Cohort) and c.runtime is runtime for c in cohorts):
            raise Refusal(
                f"At sites, {protocol.entry.title} takes sites.datasets() for each parameter of a "
                "type like {T*}@CLIENTS, and for no other."
            )
        self.sites, self.sources = list(cohorts[0].client_ids), [c.source for c in cohorts]
        if any(list(cohort.client_ids) != self.sites for cohort in cohorts):
            raise InputError("The cohorts of one call must have the same sites, in the same order.")
        self.inputs: list[Any] = [
            None if index in (*protocol.rows, protocol.state) else values.from_python(leaf, t)
            for index, (leaf, t) in enumerate(zip(given, parameter.leaves, strict=True))
        ]
        self.states = [None] * len(self.sites) if protocol.state is None else list(given[-1])
        own = [*(self.inputs[index] for index in protocol.values), self.states]
        if any(len(each) != len(self.sites) for each in own):
            raise InputError(
                f"Each value at CLIENTS needs an entry for all {len(self.sites)} sites."
            )

    def attempt(self, sites: Sequence[str], least: int) -> tuple[Any, Reasons]:
        self.token, self.cohort, self.least = self.runtime.token_for(self), list(sites), least
        self.absent: Reasons = {}
        self.by_site: dict[str, dict[str, Any]] = defaultdict(dict)
        staged, keeps = self.protocol.staged, self.protocol.keeps
        if keeps and keeps.advances:  # made now, so that a failed attempt's states are forgotten
            after = {site: self._tracked(Retained(site, self.token)) for site in sites}
        try:
            found = serve(staged, self.inputs, self._stage)
        except Interrupted as error:
            error.reasons = self.absent | error.reasons
            raise
        leaves = []
        for node, value, type_ in zip(staged.outputs, found, self.result.leaves, strict=True):
            convert = functools.partial(values.to_python, type_=unplaced(type_))
            if not staged.is_kept(node):
                leaves.append(convert(value, tensor=lambda tensor: tensor))
                continue
            own = {s: convert(x, tensor=values.owned) for s, x in self.by_site[str(node)].items()}
            leaves.append([(own or after)[s] if s in self.cohort else None for s in self.sites])
        return structs.build(leaves, self.result), self.absent

    def _stage(self, stage: Stage, server: Names) -> list[Any]:
        protocol = self.protocol
        runtime = self.runtime
        number = self.protocol.staged.stages.index(stage)
        site_stage, rows = protocol.stages[number], list(map(runtime.rows, self.sources))
        sent = site_stage.with_hashes(
            tuple(server[reference.name] for reference in site_stage.sent)
        )
        check_finite("What would be broadcast", sent, infinities=True)
        order = {"call": self.token, "name": protocol.entry.name, "plan": protocol.digest}
        order |= {"stage": number, "sites": self.sites, "rows": rows}  # type: ignore[dict-item]
        own = {site: self._own(site) for site in self.cohort}
        assert runtime.gather
        runtime.requests += 1
        gathering = runtime.gather(order, self.cohort)
        least = len(self.cohort) if number else self.least
        gathering.begin(least, own, codec.encode(sent, site_stage.broadcast))
        self.cohort, self.absent = gathering.cohort, self.absent | gathering.absent
        for site in self.cohort if not number else ():
            del runtime.forgotten[site][: len(own[site]["forget"])]
        totals = iter(gathering.sums(site_stage.layout) if site_stage.sums else ())
        states = {
            index: tuple(fold.of_total(next(totals)) for fold in parts.folds)
            for index, parts in site_stage.sums.items()
        }
        states |= self._in_the_clear(gathering, site_stage, server) if site_stage.has_clear else {}
        return [states[index] for index in sorted(states)]

    def _in_the_clear(
        self, gathering: Gathering, site_stage: SiteStage, server: Names
    ) -> dict[int, Any]:
        folds = [site_stage.stage.aggregations[index] for index in site_stage.folds]
        states = [zero(server) for zero in prepared(site_stage, *(fold.zero for fold in folds))]
        steps = [
            step(server) for step in prepared(site_stage, *(fold.accumulate for fold in folds))
        ]
        for site in self.cohort:
            uploads, released = gathering.clear(site, site_stage)
            states = [step((x, y)) for step, x, y in zip(steps, states, uploads, strict=True)]
            for reference, value in zip(site_stage.stage.released, released, strict=True):
                self.by_site[reference.name][site] = value
        return dict(zip(site_stage.folds, states, strict=True))

    def _own(self, site: str) -> dict[str, Any]:
        protocol, position = self.protocol, self.sites.index(site)
        given = tuple(self.inputs[index][position] for index in protocol.values)
        check_finite(f"The value for {site}", given, infinities=True)
        state = self.states[position]
        if isinstance(state, Retained) and state.site == site:
            self._tracked(state)
        elif protocol.keeps and state is not protocol.keeps.start:
            raise Refusal(
                f"The state of {site} is not one that it keeps. At sites, start from "
                "process.initialize(), and not from a simulation's state."
            )
        return {
            "marks": [self.runtime.marks.get((site, x._as_read._digest)) for x in self.sources],
            "values": base64.b64encode(b"".join(codec.encode(given, protocol.given))).decode(),
            "state": state.token if isinstance(state, Retained) else None,
            "forget": self.runtime.forgotten[site][:1000],
        }

    def _tracked(self, state: Retained) -> Retained:
        state.forgotten = self.runtime.forgotten[state.site]
        return state
