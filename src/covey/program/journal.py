"""Saves a run's progress in its folder, and finds it there again."""

import dataclasses
import datetime
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from covey.core.checks import check_integer
from covey.core.errors import RunError
from covey.core.representation import resident
from covey.data.remote import Retained
from covey.formats import files, records
from covey.formats.records import Record
from covey.program.accounting import Accountant
from covey.program.cohorts.sampling import Sampler
from covey.program.cohorts.timeline import Clock
from covey.program.stopping import Best
from covey.program.store import checkpoints, layout, logs, tensor_file
from covey.program.store.folder import Folder

_SECONDS, _WORK_PER_SAVE = 10.0, 20  # by default, saving takes at most a twentieth of the time
_BEST = "best_state."


class Progress(NamedTuple):
    """All that the next round depends on. One assignment replaces it, so Ctrl-C cannot tear it."""

    round: int
    state: Any
    key: bytes
    best: Best
    clock: Clock = Clock()

    def weights(self, weights_of: Callable[[Any], Any]) -> tuple[Any, int]:
        """The weights to keep, and their round."""
        if self.best.round:
            return self.best.weights, self.best.round
        return weights_of(self.state), self.round

    def at_sites(self) -> list[Retained]:
        return layout.retained(self.state) + layout.retained(self.best.state)


class Schedule:
    """When to save: every so many rounds, or after some time."""

    def __init__(self, every: int | datetime.timedelta | None) -> None:
        if not isinstance(every, datetime.timedelta | None):
            check_integer("checkpoint_every", every, least=1)
        self._every = every
        self.saved(time.monotonic())

    def is_due(self, round_number: int) -> bool:
        if isinstance(self._every, datetime.timedelta | None):
            return time.monotonic() >= self._deadline
        return round_number % self._every == 0

    def saved(self, began: float) -> None:
        now = time.monotonic()
        wait = max(_SECONDS, _WORK_PER_SAVE * (now - began))
        if isinstance(self._every, datetime.timedelta):
            wait = self._every.total_seconds()
        self._deadline = now + wait


@dataclasses.dataclass
class Journal:
    """Checkpoints a run and resumes it. `repeated` counts rounds that were lost and run again."""

    folder: Folder
    schedule: Schedule
    state_layout: layout.StateLayout
    weights_of: Callable[[Any], Any]
    sampler: Sampler
    accountant: Accountant | None
    untrained: Callable[[Any], list[str]]
    repeated: int = 0
    _saved: int = -1
    _frozen: dict[str, Any] = dataclasses.field(default_factory=dict)  # by the names of values
    _at_sites: list[list[Retained]] = dataclasses.field(default_factory=list)  # by checkpoint

    def resume(
        self, start: Progress, rounds: int, check: Callable[[Progress, list[Record]], None]
    ) -> tuple[Progress, list[Record]]:
        """The progress that was saved, or else `start`, and the history up to it. `check` may
        refuse those before anything is written."""
        logged, found = self.folder.history(), self.folder.checkpoints.newest()
        if found is None and (logged or self.folder.weights.exists()):
            raise RunError(
                f"The checkpoints of the run in {self.folder.path} are gone. "
                "Restore them, or train in another folder."
            )
        self._frozen = self._frozen_values(start)
        progress = start if found is None else self._restored(start, *found)
        if progress.round > rounds:
            raise RunError(
                f"The run in {self.folder.path} has done {progress.round} rounds, so it cannot "
                f"end after {rounds}. Ask for at least as many, or train in another folder."
            )
        history = self.folder.first_rounds(logged, progress.round)
        check(progress, history)
        lost = sum(number > progress.round for number in logged)
        self.repeated = self.folder.read_note("status").get("repeated_rounds", 0) + lost
        self._saved = -1 if found is None else progress.round
        self._at_sites = [progress.at_sites()]
        self._publish(progress, None)
        self.folder.checkpoints.remove(
            [n for n in self.folder.checkpoints.rounds() if n > self._saved]
        )
        self.log = logs.JsonLines(self.folder.metrics, history)
        self._checkpoint(progress)
        return progress, history

    def save_if_due(self, progress: Progress) -> None:
        if self.schedule.is_due(progress.round):
            self.save(progress)

    def save(self, progress: Progress, stopped: str | None = None) -> None:
        began = time.monotonic()
        self._checkpoint(progress)
        self._publish(progress, stopped)
        self.schedule.saved(began)

    def _checkpoint(self, progress: Progress) -> None:
        if progress.round == self._saved:
            return
        files.sync(self.folder.metrics)  # no checkpoint may outlive the metrics of its rounds
        values, best = self.state_layout.take_apart(progress.state), progress.best
        if best.round:
            values |= self._best_layout(progress).take_apart(best.weights)
        if best.state is not None:
            values |= {_BEST + k: v for k, v in self.state_layout.take_apart(best.state).items()}
        facts: dict[str, Any] = {
            "sampler_key": progress.key.hex(),
            "cohorts": self.sampler.digest(progress.round),
            "best": {"round": best.round, "value": best.value, "waited": best.waited},
        }
        if self._frozen:
            facts["frozen"] = tensor_file.digest(self._frozen)
            values = {name: x for name, x in values.items() if not self._is_frozen(name, x)}
        if progress.clock != Clock():
            facts["clock"] = progress.clock
        self._at_sites.append(progress.at_sites())
        self._hold_at_sites(dropped=[])
        self.folder.checkpoints.save(progress.round, values, facts)
        self._saved = progress.round
        if len(self._at_sites) > checkpoints.KEPT:
            self._hold_at_sites(dropped=self._at_sites.pop(0))

    def _frozen_values(self, start: Progress) -> dict[str, Any]:
        """What a checkpoint leaves out, since the process starts with it."""
        state = self.state_layout.take_apart(start.state)
        if not (frozen := tensor_file.frozen_in(state)):
            return {}
        weights = self._best_layout(start).take_apart(self.weights_of(start.state))
        return frozen | tensor_file.frozen_in(weights) | {_BEST + k: v for k, v in frozen.items()}

    def _is_frozen(self, name: str, value: Any) -> bool:
        return name in self._frozen and resident.held(value) is resident.held(self._frozen[name])

    def _hold_at_sites(self, dropped: list[Retained]) -> None:
        """Real sites must keep the clients' states of every checkpoint, and may forget others."""
        for state in dropped:
            state.saved = False
        for state in itertools.chain(*self._at_sites):
            state.saved = True

    def _restored(self, start: Progress, values: dict[str, Any], facts: dict[str, Any]) -> Progress:
        if self.sampler.digest(facts["round"]) != facts["cohorts"]:
            raise RunError(
                f"The run in {self.folder.path} had other cohorts in its {facts['round']} rounds. "
                "Pass the same ones: a function must always give one round the same clients."
            )
        if "frozen" in facts and facts["frozen"] != tensor_file.digest(self._frozen):
            raise RunError(
                f"The run in {self.folder.path} began with other frozen weights. Load the same "
                "pretrained model, or train in another folder."
            )
        has_best_state = any(name.startswith(_BEST) for name in values)
        for name, frozen in self._frozen.items():
            if has_best_state or not name.startswith(_BEST):
                values[name] = resident.reused(values.get(name, frozen), frozen)
        best = Best(**facts["best"])
        try:
            state = self.state_layout.put_together(values)
            if best.round:
                best = best._replace(weights=self._best_layout(start).put_together(values))
            if own := {k.removeprefix(_BEST): v for k, v in values.items() if k.startswith(_BEST)}:
                best = best._replace(state=self.state_layout.put_together(own))
        except KeyError as error:
            raise RunError(
                f"The run in {self.folder.path} is of another process: it has no {error}."
            ) from None
        key, clock = bytes.fromhex(facts["sampler_key"]), Clock.of(facts.get("clock"))
        return Progress(facts["round"], state, key, best, clock)

    def _best_layout(self, progress: Progress) -> layout.Layout:
        return layout.Layout(self.weights_of(progress.state), "best")

    def _publish(self, progress: Progress, stopped: str | None) -> None:
        """Writes what `open_run` reads."""
        if progress.round:
            self.folder.write_weights(*progress.weights(self.weights_of))
        else:
            self.folder.weights.unlink(missing_ok=True)
        note: dict[str, Any] = {"round": progress.round, "stopped": stopped}
        note["repeated_rounds"] = self.repeated
        if untrained := self.untrained(progress.state):
            note["untrained"] = untrained
        if self.accountant:
            spent = self.accountant.spent(progress.round, self.repeated, progress.key)
            note["privacy"] = records.strict(dataclasses.asdict(spent))
            note["budget"] = records.strict(self.accountant.budget)
        self.folder.write_note("status", note)
