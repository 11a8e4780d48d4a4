"""The driver's pool of Ray actors: starts and replaces them, and tracks their shards and caches."""

from __future__ import annotations

import logging
import os
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from covey.runtime.local.thread_pool import _cores
from covey.runtime.ray.actor import Actor, Failure
from covey.runtime.ray.serialization import Parcel, Stored

_log = logging.getLogger("covey.runtime")

# What a worker keeps besides the objects that its latest shard needs.
SPARE_STAGES = 32
SPARE_BYTES = 1 << 30

_RECOUNT_SECONDS = 1.0


@dataclass(frozen=True)
class Options:
    """The arguments of `runtime.ray`. `workers` is None for as many as fit the cluster."""

    address: str | None
    workers: int | None
    cpus: float
    gpus: float
    timeout: float
    retries: int


class Done(NamedTuple):
    shard: int
    reply: Parcel | Failure


class Lost(NamedTuple):
    """A worker has gone with these shards, the first of which it may have been running."""

    indexes: list[int]
    cause: Exception


class Holdings:
    """The stored objects that one worker has, least recently needed first."""

    def __init__(self) -> None:
        self._held: dict[int, weakref.ref[Stored]] = {}

    def update(self, needs: tuple[Stored, ...]) -> tuple[list[Stored], list[int]]:
        """Returns what the worker must be sent, and the keys of what it must let go."""
        new = [stored for stored in needs if self._held.pop(stored.key, None) is None]
        drop, stages, nbytes = [], 0, 0
        for key, reference in reversed(self._held.items()):
            if (stored := reference()) is None:
                drop.append(key)
            elif stored.is_stage:
                if (stages := stages + 1) > SPARE_STAGES:
                    drop.append(key)
            elif (nbytes := nbytes + stored.nbytes) > SPARE_BYTES:
                drop.append(key)
        for key in drop:
            del self._held[key]
        self._held.update((stored.key, weakref.ref(stored)) for stored in needs)
        return new, drop


class Member:
    """One worker. `question` is a pending liveness check, during which it is given no shard."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.started = False
        self.question = actor.answer.remote()
        self.shards: dict[Any, int] = {}  # each awaited reply, and its shard's index
        self.holdings = Holdings()

    def send(self, index: int, round_: Stored, shard: Parcel, needs: tuple[Stored, ...]) -> None:
        holdings, self.holdings = self.holdings, Holdings()  # if sending fails, count on nothing
        new, drop = holdings.update(tuple(dict.fromkeys((round_, *round_.needs, *needs))))
        keys = {stored.key: stored.is_stage for stored in new}
        references = (stored.reference for stored in new)
        self.shards[self.actor.run.remote(round_.key, shard, drop, keys, *references)] = index
        self.holdings = holdings


class Pool:
    """Long-lived workers. Those that die are replaced wherever the cluster has room."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.members: list[Member] = []
        self._class = ray.remote(num_cpus=options.cpus, num_gpus=options.gpus)(Actor)
        self._useful = 0
        self._counted = -_RECOUNT_SECONDS
        self._deadline: float | None = None
        self._last_loss: Exception | None = None

    def expect(self, shards: int) -> None:
        """Prepares for a round. By default there are no more workers than a round has shards."""
        self._deadline = None
        if shards > self._useful:
            self._useful, self._counted = shards, -_RECOUNT_SECONDS
        self._grow()
        if questions := [member.question for member in self.members if member.question]:
            for reference in ray.wait(questions, num_returns=len(questions), timeout=0)[0]:
                self._receive(next(m for m in self.members if m.question is reference), reference)

    def free(self, load: int) -> list[Member]:
        """The workers that could take a shard and have just `load` of them."""
        return [m for m in self.members if m.question is None and len(m.shards) == load]

    def events(self) -> Iterator[Done | Lost]:
        """Waits briefly, which lets Ctrl-C through, and yields what has happened."""
        self._grow()
        awaited = {ref: m for m in self.members for ref in (*m.shards, m.question) if ref}
        if not awaited:
            time.sleep(0.1)
        ready, rest = ray.wait(list(awaited), timeout=0.1)
        if ready and len(rest) > 8:  # a wait costs in proportion to the references it is given
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        for reference in ready:
            if event := self._receive(awaited[reference], reference):
                yield event
        self._require_workers()

    def abandon(self, *, kill: bool) -> None:
        """Drops the shards under way. Unless killed, workers finish them and are ignored."""
        for member in list(self.members):
            if kill and member.started and (member.shards or member.question):
                self._remove(member)
            elif member.shards:
                member.shards.clear()
                member.question = member.actor.answer.remote()

    def close(self) -> None:
        for member in list(self.members):
            self._remove(member)

    def _receive(self, member: Member, reference: Any) -> Done | Lost | None:
        if reference not in member.shards and reference is not member.question:
            return None  # its worker has been lost or asked again since
        try:
            reply = ray.get(reference)
        except RayError as error:  # the shard's own errors come as a Failure
            return self._lose(member, error)
        if reference in member.shards:
            return Done(member.shards.pop(reference), reply)
        member.started, member.question = True, None
        return None

    def _lose(self, member: Member, cause: Exception) -> Lost:
        lost, self._last_loss = Lost(list(member.shards.values()), cause), cause
        self._remove(member)
        if not member.started:
            _log.warning("A Ray worker could not start: %s", str(cause).strip().splitlines()[-1])
            return lost
        _log.warning("A Ray worker was lost. Its unfinished clients will run on another.")
        for other in self.members:  # they may have died with it, and must not use up the retries
            if other.started:
                other.question = other.actor.answer.remote()
        return lost

    def _remove(self, member: Member) -> None:
        self.members.remove(member)
        member.shards.clear()
        member.question = None
        ray.kill(member.actor)

    def _grow(self) -> None:
        if len(self.members) >= (self.options.workers or self._useful):
            return
        if time.monotonic() - self._counted >= _RECOUNT_SECONDS:
            # One that cannot start yet waits for a node, and tells an autoscaler to add one.
            wanted = self.options.workers or max(1, min(self._useful, self._room()))
            while len(self.members) < wanted:
                actor = self._class.remote(self.options.gpus, _xla_threads())
                self.members.append(Member(actor))
            self._counted = time.monotonic()

    def _room(self) -> int:
        """The number of workers that the live nodes could hold."""
        each = {"CPU": self.options.cpus, "GPU": self.options.gpus}
        return sum(
            min(int(node["Resources"].get(kind, 0) / n + 1e-9) for kind, n in each.items() if n)
            for node in ray.nodes()
            if node["Alive"]
        )

    def _require_workers(self) -> None:
        options = self.options
        if any(member.started for member in self.members):
            self._deadline = None
        elif self._deadline is None:
            self._deadline = time.monotonic() + options.timeout
        elif time.monotonic() > self._deadline:
            free = ray.available_resources()
            raise ConnectionError(
                f"The Ray cluster has had no worker for {options.timeout:g} seconds. Each needs "
                f"{options.cpus:g} CPU and {options.gpus:g} GPU on one node with covey installed, "
                f"and {free.get('CPU', 0):g} CPU and {free.get('GPU', 0):g} GPU are free. Add a "
                "node, or raise timeout= if nodes take longer to come."
            ) from self._last_loss


def _xla_threads() -> str:
    """The size of XLA's pool of threads in this process."""
    return os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or str(_cores())
