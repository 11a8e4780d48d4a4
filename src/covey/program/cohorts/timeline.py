"""The simulated clock: whom the server starts, and whose updates come in time."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from covey.compiler.staging import to_stages
from covey.core.checks import check_instance, check_integer, check_number
from covey.core.errors import InputError
from covey.core.representation.values import type_of
from covey.data.client_data import ClientData
from covey.formats.records import Record
from covey.learning.models.batches import count_rows
from covey.learning.models.local_work import LocalWork
from covey.program.accounting import claims_privacy, round_of
from covey.program.cohorts import randomness, sampling
from covey.program.cohorts.devices import Device, Devices

_MOST_LOST = 10_000  # tasks in one asynchronous round, and more in a large one


class Task(NamedTuple):
    """A client's work for the weights of a round. It ends at `end`, whether it `arrives` or not."""

    end: float
    client_id: str
    round: int
    arrives: bool


class Clock(NamedTuple):
    """The time, the bytes sent either way so far, and a heap of the tasks that are running."""

    seconds: float = 0.0
    bytes: int = 0
    running: Sequence[Task] = ()

    @classmethod
    def of(cls, stored: Any) -> "Clock":
        seconds, sent, running = stored or cls()
        return cls(seconds, sent, [Task(*task) for task in running])


class Turn(NamedTuple):
    """One round: the tasks whose updates it uses, how many it lost, and the clock after it."""

    used: list[Task]
    lost: int
    clock: Clock


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timeline:
    """`size` is `clients_per_round`, and `key` the seed's, which fixes the devices. `down` and `up`
    are the bytes of one client in one round."""

    devices: Devices
    deadline: float | None
    over_selection: float | None
    concurrency: int | None
    size: int | None
    dropout: float
    key: bytes
    process: Any
    data: ClientData
    down: int
    up: int

    def describe(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("deadline", "over_selection", "concurrency")}
        return self.devices._describe() | {name: x for name, x in own.items() if x is not None}

    def turn(self, clock: Clock, invited: Sequence[str], key: bytes, number: int) -> Turn:
        stream = randomness.stream_for(key, "cohort", number)
        if self.concurrency:
            return self._buffered(clock, stream, key, number)
        if self.size:  # the same draw as `invited`, which goes on past those who are away
            wanted = math.ceil(self.size * Fraction(str(self.over_selection or 1)))
            now, invited = self._there(
                randomness.shuffled(stream, self.data._ids), clock.seconds, wanted
            )
        else:
            now, invited = self._there(invited, clock.seconds, len(invited))
        stay = set(sampling.remaining(invited, self.dropout, key, number))
        tasks = [self._task(client_id, now, number, client_id in stay) for client_id in invited]
        first = sorted((t for t in tasks if t.arrives), key=lambda task: task.end)[: self.size]
        end = max((t.end for t in (first if len(first) == self.size else tasks)), default=now)
        sent = clock.bytes + len(tasks) * self.down + len(first) * self.up
        used = list(filter(set(first).__contains__, tasks))
        return Turn(used, len(tasks) - len(used), Clock(end, sent))

    def _buffered(self, clock: Clock, stream: Iterator[int], key: bytes, number: int) -> Turn:
        """Keeps `concurrency` clients at work until `size` different ones have reported."""
        assert self.size and self.concurrency
        now, sent, running = clock.seconds, clock.bytes, list(clock.running)
        busy, used, lost = {task.client_id for task in running}, list[Task](), 0
        stays = randomness.stream_for(key, "dropout", number)
        while len(used) < self.size:
            free = (c for c in randomness.shuffled(stream, self.data._ids) if c not in busy)
            room = self.concurrency - len(running) if len(busy) < len(self.data) else 0
            then, chosen = self._there(free, now, room) if room else (now, [])
            for client_id in chosen if not running or then <= running[0].end else ():
                task = self._task(client_id, then, number, next(stays) >= self.dropout * 2**64)
                heapq.heappush(running, task)
                busy.add(client_id)
                sent += self.down
            task = heapq.heappop(running)
            now = task.end
            if task.arrives:
                used.append(task)
                continue
            busy.remove(task.client_id)
            if (lost := lost + 1) > _MOST_LOST + self.concurrency + 100 * self.size:
                raise InputError(
                    f"In round {number}, {lost:,} clients were lost and {len(used)} reported. Give "
                    "them a later deadline, more availability, or less work."
                )
        return Turn(used, lost, Clock(now, sent + len(used) * self.up, running))

    def _there(self, ids: Iterable[str], now: float, most: int) -> tuple[float, list[str]]:
        """The first of these who are there, now or else as soon as one is, and that time."""
        if self.devices.availability == 1:
            return now, list(itertools.islice(ids, most))
        ids, again = itertools.tee(ids)
        there = (client_id for client_id in ids if self._device(client_id).time_left(now) > 0)
        if found := list(itertools.islice(there, most)):
            return now, found
        soonest = min(((self._device(c).returns(now), [c]) for c in again), default=None)
        return soonest or (now, [])

    def _device(self, client_id: str) -> Device:
        return self.devices._of(client_id, self.key)

    def _task(self, client_id: str, now: float, number: int, stays: bool) -> Task:
        device = self._device(client_id)
        seconds = self.down / device.download + self.up / device.upload
        seconds += self._rows(client_id, number) / device.speed
        allowed = min(device.time_left(now), self.deadline or math.inf)
        return Task(now + min(seconds, allowed), client_id, number, stays and seconds <= allowed)

    def _rows(self, client_id: str, number: int) -> float:
        """How many a client goes through: as its algorithm says, or else each one once."""
        data = self.data.in_round(number).dataset(client_id)
        work, workload = getattr(self.process, "_work", (LocalWork(), None))
        work, rows = work.but(self._given(client_id, number)), count_rows(data)
        passes, rest = divmod(work.steps, len(data) or 1) if work.steps else (work.epochs or 1, 0)
        trained = passes * rows + count_rows(data.take(rest))
        return float(workload(rows, trained)) if workload else trained

    def _given(self, client_id: str, number: int) -> dict[str, Any]:
        given = getattr(self.process, "given", None)
        return self.process._given_to(client_id, number - 1) if given else {}

    def told(self, turn: Turn, number: int) -> tuple[dict[str, list[Any]], Record]:
        """What the clients of a round are given, and what is logged of it."""
        record: Record = {"dropped": turn.lost}
        record["clock"] = {"seconds": turn.clock.seconds, "bytes": turn.clock.bytes}
        if not self.concurrency:
            return {}, record
        own = [self._given(task.client_id, task.round) for task in turn.used]
        ages = [number - task.round for task in turn.used]
        record["staleness"] = {"mean": sum(ages) / len(ages), "max": max(ages)}
        return {name: [each[name] for each in own] for name in own[0]} | {"staleness": ages}, record


def timeline_for(
    devices: Devices | None,
    deadline: float | None,
    over_selection: float | None,
    concurrency: int | None,
    *,
    process: Any,
    weights: Any,
    **run: Any,
) -> Timeline | None:
    """The timeline that the arguments of `train` ask for. `weights()` gives the model's."""
    is_async = "staleness" in getattr(process, "given", ())
    if is_async != (concurrency is not None):
        raise InputError(
            "Asynchronous training takes both a process that expects stale updates, such as "
            "learning.build_fed_buff, and the concurrency=, which is how many clients work at once."
        )
    if devices is None:
        if (deadline, over_selection, concurrency) == (None, None, None):
            return None
        raise InputError(
            "deadline, over_selection and concurrency need a clock. Give devices=program.Devices()."
        )
    check_instance("devices", devices, Devices, "a Devices(...)")._check(run["data"]._ids)
    if (over_selection, concurrency) != (None, None) and not run["size"]:
        raise InputError("With over_selection or concurrency, give clients_per_round.")
    if over_selection is not None and concurrency is not None:
        raise InputError("Asynchronous rounds wait for nobody. Leave over_selection out.")
    if claims_privacy(process) and (over_selection or concurrency or devices.availability != 1):
        raise InputError(
            "With availability, over_selection or concurrency, one client's part changes who else "
            "takes part, which no privacy bound here covers. A private run may have a deadline."
        )
    if deadline is not None:
        deadline = check_number("deadline", deadline)
    if over_selection is not None:
        over_selection = check_number("over_selection", over_selection, "[1, inf)")
    if concurrency is not None:
        concurrency = check_integer("concurrency", concurrency, least=1)
    down, up = _traffic(process, type_of(weights()).nbytes or 0, is_async)
    return Timeline(
        devices=devices,
        deadline=deadline,
        over_selection=over_selection,
        concurrency=concurrency,
        process=process,
        down=down,
        up=up,
        **run,
    )


def _traffic(process: Any, model: int, is_async: bool) -> tuple[int, int]:
    """A client's bytes down and up, as `explain` gives them, or else the model's. The past weights
    in an asynchronous round's broadcast only stand for earlier downloads."""
    if (round_ := round_of(process)) is None:
        return model, model
    stages = to_stages(round_).stages
    down = [each.type_signature.nbytes for stage in stages for each in stage.broadcast]
    up = [stage.work.body.type_signature.parts[0].nbytes for stage in stages]
    if None in (*down, *up):
        raise InputError("The size of this round's messages varies, so no clock can be simulated.")
    return model if is_async else sum(filter(None, down)), sum(filter(None, up))
