"""The runtime for a mailbox. It replays a computation's stages from the journal, and asks for the
first that the journal lacks."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.core import entropy
from covey.core.errors import Refusal, SiteError, warn
from covey.core.representation import codec, structs
from covey.core.representation.values import RuntimeValue
from covey.sites import messages
from covey.sites.catalog import Catalog
from covey.sites.fixed_point import Layout
from covey.sites.keys import sha256
from covey.sites.protocol import SiteStage, check_finite
from covey.sites.runtime import Call, SiteRuntime
from covey.sites.transport import Description, Reasons
from covey.sites.transport.mailbox.letters import Request
from covey.sites.transport.mailbox.rounds import PAUSE, Rounds, Wanted


class Waiting(SiteError):
    """The answers are not there yet."""


class MailboxRuntime(SiteRuntime):
    """For one `job`, such as an analysis. It waits for an answer as long as the `deadline`. Without
    one, it only notes what is wanted, so that the round can carry other jobs' requests too."""

    def __init__(
        self, catalog: Catalog, rounds: Rounds, job: str, deadline: float | None = None
    ) -> None:
        super().__init__(catalog, lambda order, sites: _Gathering(self, order, sites))
        self.rounds, self._job, self._deadline = rounds, job, deadline
        self._stream = entropy.Stream(rounds.secret + job.encode())
        self._calls = Counter[str]()

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        """Within it, the job draws the noise that it drew before."""
        return entropy.replaying(self._stream)

    def token_for(self, call: Call) -> str:
        """It follows from all that the call's result does, and so does the noise from here on."""
        given = [np.asarray(x) for x in structs.flatten(_nested(call.inputs))]
        pieces = [
            json.dumps(x.tolist()).encode() if x.dtype.kind in "OU" else x.tobytes() for x in given
        ]
        states = [getattr(state, "token", None) for state in call.states]
        marks = [
            self.marks.get((site, x._as_read._digest)) for site in call.sites for x in call.sources
        ]
        about = [
            self._job,
            call.protocol.entry.name,
            list(map(self.rows, call.sources)),
            call.sites,
            states,
            marks,
        ]
        digest = sha256(json.dumps(about).encode(), *pieces)
        self._calls[digest] += 1
        purpose = f"{digest} {self._calls[digest]}".encode()
        self._stream.restart(purpose)
        return self._stream.draw(16).hex()

    def answer(self, wanted: Wanted) -> Any:
        rounds, key, began = self.rounds, wanted.request.key, time.monotonic()
        while not self._has(key):
            rounds.wanted[key] = wanted
            if self._deadline is None:
                raise Waiting
            rounds.collect()
            if not self._has(key):
                rounds.post()
                self._wait(began + self._deadline)
        if self._deadline is not None:
            rounds.wanted.clear()
        answer = rounds.journal[key]
        if isinstance(answer, dict) and "refusals" in answer:
            raise Refusal(
                "".join(
                    f"{site} refused: {why} " for site, why in answer["refusals"].items()
                ).strip()
            )
        return answer

    def _has(self, key: str) -> bool:
        """A refusal counts only until the study is amended."""
        if key not in self.rounds.journal:
            return False
        answer = self.rounds.journal[key]
        return not isinstance(answer, dict) or answer.get("study") in (
            None,
            self.rounds.study.digest,
        )

    def _wait(self, until: float) -> None:
        rounds = self.rounds
        if time.monotonic() < until:
            time.sleep(PAUSE / 5)
            return
        for note in rounds.notes:
            warn(note)
        reasons = "".join(
            f"\n  {site}: {why}"
            for site, why in rounds.declined.items()
            if site in rounds.waiting_for
        )
        raise Waiting(
            f"Waiting for {', '.join(rounds.waiting_for)}. Run this again after their next visit, "
            f"and it goes on from here.{reasons}"
        )


def _nested(value: Any) -> Any:
    """Lists as tuples, without what is None."""
    if isinstance(value, list | tuple):
        return tuple(_nested(each) for each in value if each is not None)
    return value


class _Gathering:
    def __init__(
        self, runtime: MailboxRuntime, order: dict[str, Any], sites: Sequence[str]
    ) -> None:
        self._runtime, self._order, self.cohort = runtime, order | {"nonce": ""}, list(sites)
        self.absent: Reasons = {}
        self._sites = list(runtime.rounds.study.sites)
        if sorted(sites) != sorted(self._sites):
            raise Refusal("In a mailbox, every round goes to all the study's sites.")

    def describe(self, least: int) -> dict[str, dict[str, Any]]:
        if self._runtime.rounds.study.plan is not None:
            return self._runtime.rounds.descriptions
        descriptions = self._ask({}, b"")["descriptions"]
        return {site: messages.checked(descriptions[site], Description) for site in self.cohort}

    def begin(self, least: int, own: Mapping[str, Any], broadcast: list[memoryview]) -> None:
        sent = b"".join(broadcast)
        self._order["broadcast"] = {"size": len(sent), "hash": sha256(sent)}
        self._arrays = self._ask(own, sent)

    def sums(self, layout: Layout) -> list[np.ndarray]:
        sums = self._arrays[: -len(self._sites)]
        if [tuple(each.dims) for each in layout.types] != [each.shape for each in sums]:
            raise SiteError("The sites' uploads do not have the type of the request.")
        return sums

    def clear(self, site: str, site_stage: SiteStage) -> RuntimeValue:
        upload = codec.decode(
            self._arrays[self._sites.index(site) - len(self._sites)].tobytes(), site_stage.clear
        )
        check_finite("The upload", upload)
        return upload

    def _ask(self, own: Mapping[str, Any], broadcast: bytes) -> Any:
        order = json.dumps(self._order)
        lasting = {
            site: {k: v for k, v in values.items() if k != "forget"} for site, values in own.items()
        }
        key = sha256(json.dumps([order, lasting, self._sites]).encode())
        return self._runtime.answer(Wanted(Request(key, order, broadcast), dict(own)))
