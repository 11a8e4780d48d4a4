"""The loop of rounds: sample, train, evaluate, log, save, and decide whether to stop."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from covey.core.errors import InputError, InputTypeError
from covey.core.representation import structs
from covey.core.representation.containers import split
from covey.core.representation.tensors import kind_of
from covey.data.client_data import ClientData
from covey.data.remote import RemoteClients
from covey.formats import records
from covey.formats.records import Record
from covey.learning import StateWithClients
from covey.program import stopping
from covey.program.accounting import Accountant
from covey.program.attacks.base import Mounted
from covey.program.cohorts import sampling
from covey.program.cohorts.timeline import Timeline
from covey.program.evaluating import Evaluator, is_personal
from covey.program.journal import Journal, Progress
from covey.program.store.logs import Log

NO_PAIR = "To be trained, a process's next must return the pair (state, metrics)."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
    """Runs the rounds that `train` was asked for. The fields are its checked arguments."""

    process: Any
    weights_of: Callable[[Any], Any]
    data: ClientData
    rounds: int
    sampler: sampling.Sampler
    dropout: float
    evaluate: Evaluator | None
    evaluate_every: int
    early_stopping: stopping.EarlyStopping | None
    accountant: Accountant | None
    callback: Callable[[Record], Any] | None
    timeline: Timeline | None
    attack: Mounted | None
    backdoor: Evaluator | None

    def run(
        self, progress: Progress, journal: Journal | None, logs: Sequence[Log]
    ) -> tuple[Progress, str]:
        """Returns the last progress and why it is the last. An error, or Ctrl-C, saves first."""
        try:
            while not (stopped := self._reason_to_stop(progress)):
                number = progress.round + 1
                invited = self.sampler.cohort(progress.key, number)
                if (spent := self._spending(number, progress.key)) is None:
                    stopped = "privacy budget"
                    break
                after, record, clients = self._round(progress, invited, spent)
                if journal:
                    journal.log(record)
                progress = after
                if journal:
                    journal.save_if_due(progress)
                for log in logs:
                    log(record)
                if self.callback:
                    self.callback({**record, **clients})
        except BaseException as error:
            if journal:
                with contextlib.suppress(OSError):  # a full disk must not hide the first error
                    journal.save(progress)
            if journal and progress.round:
                error.add_note(f"Repeat the call to resume the run in {journal.folder.path}.")
            raise
        if journal:
            journal.save(progress, stopped)
        return progress, stopped

    def _reason_to_stop(self, progress: Progress) -> str | None:
        if self.early_stopping and progress.best.waited >= self.early_stopping.patience:
            return "early stopping"
        return "rounds" if progress.round == self.rounds else None

    def _spending(self, number: int, key: bytes) -> Record | None:
        """What to log of the privacy spent by the end of this round, or None if it is too much."""
        if self.accountant is None:
            return {}
        epsilon = float(self.accountant.spent(number, key=key).epsilon)
        budget = self.accountant.budget
        if budget is None or epsilon <= budget:
            return {"epsilon": epsilon}
        if number == 1:
            raise InputError(
                f"The first round would spend epsilon {epsilon:.4g}, but the budget is {budget:g}. "
                "Add noise, sample fewer clients, or raise the budget."
            )
        return None

    def _round(
        self, progress: Progress, invited: Sequence[str], spent: Record
    ) -> tuple[Progress, Record, Record]:
        number = progress.round + 1
        clock, given, own = progress.clock, dict[str, Any](), dict[str, Any]()
        if self.timeline:
            turn = self.timeline.turn(clock, invited, progress.key, number)
            clock, (given, own) = turn.clock, self.timeline.told(turn, number)
            cohort: Sequence[str] = [task.client_id for task in turn.used]
        else:
            cohort = sampling.remaining(invited, self.dropout, progress.key, number)
            own |= {"dropped": len(invited) - len(cohort)} if self.dropout else {}
        if self.attack:
            given |= self.attack.given(self.process, cohort, number)
            own["attackers"] = len(self.attack.ids.intersection(cohort))
        output = self.next(progress.state, cohort, number, given)
        state, metrics = output or (progress.state, {"skipped": True})
        logged, clients = _without_clients(metrics)
        own = {"round": number, "cohort_size": len(cohort), **own}
        if isinstance(self.data, RemoteClients) and self.data._link.rules.quorum < len(self.data):
            own["absent"] = len(cohort) - len(self.data._link.answered)
            own["cohort_size"] = len(cohort := self.data._link.answered)
        record = {**own, **logged, **own, **spent}
        evaluated = self.evaluate is not None and number % self.evaluate_every == 0
        if evaluated:
            record |= self.evaluation(state, number)
        best, rule = progress.best, self.early_stopping
        of_evaluation = rule and self.evaluate and rule.metric.startswith("eval/")
        if rule and (evaluated if of_evaluation else output):
            whole = state if is_personal(self.process) else None
            best = stopping.updated_best(rule, best, record, self.weights_of(state), whole)
        if clients:
            clients["client_ids"] = list(cohort)
        return Progress(number, state, progress.key, best, clock), record, clients

    def next(
        self, state: Any, cohort: Sequence[str], number: int, given: Record
    ) -> tuple[Any, Any] | None:
        """The next state and the metrics, or None if nobody came and the process cannot cope."""
        datasets = self.data.in_round(number).datasets(cohort)
        try:
            output = self.process.next(state, datasets, **given)
        except Exception as error:
            if cohort:
                raise
            if self.accountant is None:
                return None
            error.add_note(
                "Nobody took part in this round. To skip it would give that away, so a private "
                "round must work without clients: use federated_sum in place of federated_mean."
            )
            raise
        after, metrics = _state_and_metrics(output)
        if cohort or self.accountant or _not_finite(after) <= _not_finite(state):
            return after, metrics
        return None  # it divided by zero

    def evaluation(self, state: Any, number: int) -> Record:
        assert self.evaluate is not None
        result, beside = self.evaluate(state, number)
        if self.backdoor:
            beside = {**beside, "backdoor": _evaluation(self.backdoor(state, number)[0])}  # type: ignore[dict-item]
        return {"eval": _evaluation(result), **beside}


def _not_finite(state: Any) -> int:
    state = state.server if isinstance(state, StateWithClients) else state
    arrays = map(np.asarray, structs.leaves_of(state, structs.outline(state)))
    return sum(int((~np.isfinite(x)).sum()) for x in arrays if kind_of(x.dtype) in "fc")


def _state_and_metrics(output: Any) -> tuple[Any, Any]:
    parts = split(output)
    if parts is None or len(parts[1]) != 2:
        raise InputTypeError(NO_PAIR)
    return parts[1][0], parts[1][1]


def _evaluation(result: Any) -> Record:
    found = _without_clients(result)[0]
    if isinstance(found.get("eval"), list):
        raise InputTypeError(
            "evaluate returned each client's own metrics, which are too many to log. Give it the "
            "default metrics_aggregator, and pass those to run.attach_evaluation at the end."
        )
    return found.get("eval", found)


def _without_clients(metrics: Any) -> tuple[Record, Record]:
    """The metrics to log, and the list with each client's own, which grows with the cohort."""
    if isinstance(metrics, Mapping) and isinstance(metrics.get("clients"), list):
        rest = {name: value for name, value in metrics.items() if name != "clients"}
        return records.plain(rest), {"clients": metrics["clients"]}
    found = {} if metrics is None else records.plain(metrics)
    if isinstance(found, dict):
        return found, {}
    return {} if found == [] else {"value": found}, {}
