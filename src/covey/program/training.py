"""`train`: checks its arguments, opens the run's folder and logs, and starts the loop of rounds."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from covey.backends.jax.disk_cache import disk_cache
from covey.core.checks import check_instance, check_integer, check_number
from covey.core.computation import Computation
from covey.core.datasets.opaque import takes_objects
from covey.core.errors import InputError, InputTypeError, Refusal, UntrainedError
from covey.core.representation.values import type_of
from covey.core.types import StructType
from covey.data.client_data import ClientData
from covey.data.remote import RemoteClients
from covey.formats import PathLike
from covey.learning import LearningProcess
from covey.program import edits, evaluating
from covey.program.accounting import accountant_for, claims_privacy, method_for, round_of
from covey.program.attacks.base import Attack, Mounted
from covey.program.cohorts import randomness, sampling
from covey.program.cohorts.devices import Devices
from covey.program.cohorts.timeline import timeline_for
from covey.program.journal import Journal, Progress, Schedule
from covey.program.loop import NO_PAIR, Loop
from covey.program.run import Run
from covey.program.stopping import Best, EarlyStopping
from covey.program.store import layout, logs
from covey.program.store.folder import Folder
from covey.program.store.settings import as_json
from covey.templates import IterativeProcess


def train(
    process: Any,
    data: ClientData,
    *,
    rounds: int,
    clients_per_round: int | None = None,
    sampling_rate: float | None = None,
    cohorts: sampling.Cohorts | None = None,
    dropout: float = 0.0,
    devices: Devices | None = None,
    deadline: float | None = None,
    over_selection: float | None = None,
    concurrency: int | None = None,
    attack: Attack | None = None,
    seed: int | None = None,
    evaluate: Callable[..., Any] | None = None,
    eval_data: ClientData | None = None,
    evaluate_every: int = 1,
    early_stopping: EarlyStopping | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    unprotected: Sequence[str] = (),
    directory: PathLike | None = None,
    checkpoint_every: int | datetime.timedelta | None = None,
    settings: Mapping[str, Any] | None = None,
    log: PathLike | Sequence[PathLike] = (),
    tensorboard: PathLike | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    progress: bool = True,
) -> Run:
    """Runs `process.next(state, cohort)` until `rounds` rounds are done, counted from 1.

    Cohorts: `clients_per_round` drawn uniformly, or each client with the chance `sampling_rate`,
    or `cohorts` (lists of ids, or a function of the round), or else all clients. Each one then
    leaves with the chance `dropout`. A round that nobody joins is skipped if the process cannot
    run it. Without a `seed`, a private run draws from the system's entropy and any other uses 0.

    With `devices`, each round logs a simulated "clock". A client is lost if it takes longer than
    `deadline` seconds. `over_selection=1.3` invites that many times `clients_per_round`, and uses
    the first to report. For an asynchronous process, `concurrency` clients work at once, and a
    round is `clients_per_round` of their reports. `attack` is one of `program.attacks`.

    Every `evaluate_every` rounds, `evaluate(weights, eval_data.datasets())` is logged under
    "eval"; without `eval_data` the call is `evaluate(weights)`. Clients that have weights of
    their own are evaluated with those. With `early_stopping`, the run's `weights` are the best.

    If the state learns of the clients only through the process's private aggregator, each round
    logs the epsilon spent at `delta`, and the run stops before it would pass `epsilon`.
    `unprotected` names what else you release about the data.

    With a `directory`, the same call resumes. Checkpoints come `checkpoint_every` so many rounds
    or so much time, by default 10 seconds. `settings` is your own JSON, which is stored as
    `run.settings["custom"]` and, like the other settings, must not change.

    Each round's metrics go to the .jsonl and .csv files in `log`, to the folder `tensorboard`,
    and to `callback`. `progress` shows a bar if standard error is a terminal.
    """
    rounds = check_integer("rounds", rounds, least=1)
    evaluate_every = check_integer("evaluate_every", evaluate_every, least=1)
    dropout = check_number("dropout", dropout, "[0, 1)")
    _check_process(process)
    for name, given in (("data", data), ("eval_data", data if eval_data is None else eval_data)):
        if not isinstance(given, ClientData):
            raise InputTypeError(
                f"{name} must be a ClientData, not a {type(given).__name__}. See covey.data."
            )
    if takes_objects(process):
        data = data._as_objects()
        if devices is not None:
            raise InputError(
                "A simulated clock counts each client's rows and steps, which only its own `fit` "
                "knows. Leave `devices` out, or use from_torch."
            )
        if getattr(attack, "poison", None):
            raise InputError(
                "This attack changes the clients' rows, which only their own `fit` can read. "
                "Poison them in the loader, or choose an attack on the updates."
            )
    if eval_data is not None and takes_objects(evaluate):
        eval_data = eval_data._as_objects()
    if eval_data is not None and evaluate is None:
        raise InputError("eval_data needs evaluate=learning.build_federated_evaluation(model).")
    for name, function in (("evaluate", evaluate), ("callback", callback)):
        if function is not None and not callable(function):
            raise InputTypeError(f"{name} must be a function, not {function!r}.")
    if early_stopping is not None:
        check_instance("early_stopping", early_stopping, EarlyStopping, "an EarlyStopping(...)")
    if isinstance(unprotected, str):
        raise InputTypeError(f"unprotected is a list of names. Write [{unprotected!r}].")
    sampler = sampling.sampler_for(data._ids, rounds, clients_per_round, sampling_rate, cohorts)
    if isinstance(data, RemoteClients):
        if devices is not None or attack is not None:
            raise Refusal("Devices and attacks are simulated. At real sites, leave them out.")
        measured = evaluate if isinstance(eval_data, RemoteClients) else None
        _check_at_sites(process, data, measured, sampler.expected_size, sampling_rate, dropout)
    weights_of, fixed = evaluating.weights_getter(process), randomness.key_for(seed or 0)
    timeline = timeline_for(
        devices,
        deadline,
        over_selection,
        concurrency,
        process=process,
        weights=lambda: weights_of(process.initialize()),
        data=data,
        size=clients_per_round,
        dropout=dropout,
        key=fixed,
    )
    mounted, backdoor = None if attack is None else Mounted(attack, data, fixed), None
    if mounted:
        process, data = mounted.intercepted(process), mounted.poisoned(data)
        if (triggered := mounted.attack.triggered) and evaluate and eval_data:
            marked = eval_data.preprocess(triggered)
            backdoor = evaluating.evaluator_for(process, data, evaluate, marked)
    released = {
        "the simulated clock": timeline is not None,
        "the number of clients, and of those in each round": True,
        "the evaluation metrics": evaluate is not None,
        "the choice of the best round by early stopping": early_stopping is not None,
        "the cohorts, to whoever knows the sampler's seed": seed is not None and cohorts is None,
        "the run's folder but for its weights: it holds random state and a hash of the data": (
            directory is not None
        ),
    }
    left_out = [*(name for name, is_so in released.items() if is_so), *unprotected]
    accountant = accountant_for(
        process, sampler, len(data), epsilon, delta, left_out, method_for(directory)
    )
    seed = 0 if seed is None and not claims_privacy(process) else seed
    key, schedule, paths = randomness.key_for(seed), Schedule(checkpoint_every), logs.checked(log)
    loop = Loop(
        process=process,
        weights_of=weights_of,
        data=data,
        rounds=rounds,
        sampler=sampler,
        dropout=dropout,
        evaluate=None
        if evaluate is None
        else evaluating.evaluator_for(process, data, evaluate, eval_data),
        evaluate_every=evaluate_every,
        early_stopping=early_stopping,
        accountant=accountant,
        callback=callback,
        timeline=timeline,
        attack=mounted,
        backdoor=backdoor,
    )
    reached = Progress(0, process.initialize(), key, Best())
    untrained = functools.partial(evaluating.untrained_layers, process, reached.state)
    described = _describe(loop, eval_data, seed, settings, stored=directory is not None)

    with contextlib.ExitStack() as stack:
        journal, history = None, list[dict[str, Any]]()
        if directory is not None:
            folder = Folder(directory)
            names = layout.StateLayout(reached.state, getattr(process, "client_state", None))
            stack.enter_context(folder.claimed(described))
            journal = Journal(
                folder, schedule, names, loop.weights_of, sampler, accountant, untrained
            )
            guard = stack.enter_context(edits.Guard(folder, loop, evaluate, eval_data))
            reached, history = journal.resume(reached, rounds, guard.check)
            paths = [path for path in paths if path != folder.metrics.resolve()]
        sinks = [history.append, *stack.enter_context(logs.opened(paths, tensorboard, history))]
        if progress:
            sinks.append(stack.enter_context(logs.progress_bar(reached.round, rounds)))
        reached, stopped = loop.run(reached, journal, sinks)

    _require_progress(history)

    weights, weights_round = reached.weights(loop.weights_of)
    repeated = journal.repeated if journal else 0
    return Run(
        state=reached.state,
        history=history,
        weights=weights,
        weights_round=weights_round,
        stopped=stopped,
        privacy=accountant.spent(reached.round, repeated, reached.key) if accountant else None,
        settings=described,
        directory=journal.folder.path if journal else None,
        weights_state=reached.state if weights_round == reached.round else reached.best.state,
        _untrained=untrained(reached.state),
    )


def _require_progress(history: list[dict[str, Any]]) -> None:
    """A private round is never skipped, but still reports how many updates it rejected."""

    def counted(record: dict[str, Any]) -> bool:
        cohort_size = record.get("cohort_size", 0)
        all_rejected = cohort_size > 0 and record.get("rejected") == cohort_size
        return record.get("skipped") is not True and not all_rejected

    if not history or any(map(counted, history)):
        return
    cause = "No client had any example. Check the data, its preprocessing and the cohorts."
    if any(record.get("rejected") for record in history):
        cause = (
            "The clients' updates were not finite. Look for missing values and labels out of "
            "range, or lower the learning rate."
        )
    raise UntrainedError(f"No round of the {len(history)} counted, so nothing was trained. {cause}")


def _check_process(process: object) -> None:
    if not all(callable(getattr(process, name, None)) for name in ("initialize", "next")):
        raise InputTypeError(
            f"Expected a process, as from learning.build_fed_avg, not {process!r}."
        )
    if isinstance(process, IterativeProcess):  # a state of two parts must not pass for the pair
        result = process.next.type_signature.result
        if not isinstance(result, StructType) or process.state_type.is_assignable_from(result):
            raise InputTypeError(f"{NO_PAIR} This one returns {result}.")


def _check_at_sites(
    process: Any,
    sites: RemoteClients,
    evaluate: object,
    size: float | None,
    rate: float | None,
    dropout: float,
) -> None:
    """Refuses now what the sites would refuse in some round."""
    if dropout or (rate or 1) < 1 or (size or len(sites)) < sites._link.rules.quorum:
        raise Refusal(
            f"Each round needs {sites._link.rules.quorum} sites, the study's quorum. Invite at "
            "least as many, without a sampling rate or a simulated dropout."
        )
    for computation in (round_of(process), evaluate):
        if isinstance(computation, Computation):
            sites._link.check(computation)


def _describe(
    loop: Loop, eval_data: ClientData | None, seed: int | None, custom: Any, stored: bool
) -> dict[str, Any]:
    """What must stay the same for a run to be the same run. The costly parts need a folder."""
    evaluation = {"evaluate_every": loop.evaluate_every} if loop.evaluate else None
    accountant = loop.accountant
    privacy = accountant and {"delta": accountant.delta, "accountant": accountant.method}
    found = {
        "process": _describe_process(loop.process) if stored else None,
        "data": loop.data._fingerprint() if stored else None,
        "sampling": {**loop.sampler.settings, "dropout": loop.dropout, "seed": seed},
        "devices": loop.timeline and loop.timeline.describe(),
        "attack": loop.attack and loop.attack.describe(),
        "evaluation": evaluation,
        "eval_data": eval_data._fingerprint() if stored and eval_data else None,
        "early_stopping": loop.early_stopping and dataclasses.asdict(loop.early_stopping),
        "privacy": privacy,
        "custom": custom,
    }
    return as_json({name: value for name, value in found.items() if value is not None})


@disk_cache()  # finding the settings compiles trials of the model and the optimisers
def _describe_process(process: Any) -> dict[str, Any]:
    found = dict(getattr(process, "settings", {}))
    if isinstance(process, LearningProcess):
        found["state"] = str(process.initialize_server.type_signature.result)
        if process.client_state is not None:
            found["client state"] = str(type_of(process.client_state))
    elif isinstance(process.next, Computation):
        found["next"] = f"{process.next.__name__}: {process.next.type_signature}"
    return found
