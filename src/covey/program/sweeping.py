"""`sweep`: trains a grid of settings over several seeds."""

import contextlib
import functools
import itertools
import json
import random
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covey.backends.jax.sharing import sharing
from covey.core.checks import check_instance, check_integer
from covey.core.errors import InputError, InputTypeError, UntrainedError, warn
from covey.data import digest
from covey.formats import PathLike, files
from covey.program.accounting import has_seeded_noise, hides_clients
from covey.program.comparison import LABELS, Comparison, compare
from covey.program.store import logs
from covey.program.store.folder import Folder
from covey.program.store.settings import as_json
from covey.program.training import train
from covey.runtime.base import Runtime

Grid = Mapping[str, Any]
MOST_RUNS = 100_000
_OWN = ("seed", "directory", "log", "tensorboard")  # runs cannot share these


class Job(NamedTuple):
    """One run. `labels` are JSON for its `values`."""

    labels: dict[str, Any]
    values: dict[str, Any]
    seed: int

    @property
    def name(self) -> str:
        """Of its folder. The hash keeps apart what the plain part does not."""
        plain = re.sub(r"[^\w=,.+-]+", "_", ",".join(f"{k}={v}" for k, v in self.labels.items()))
        mark = digest.of_json(json.dumps(self.labels, sort_keys=True))[:8]
        short = plain.encode()[:120].decode(errors="ignore")
        return f"{short},seed={self.seed},{mark}".lstrip(",.")


def sweep(
    trial: Callable[..., Mapping[str, Any]],
    grid: Grid | Sequence[Grid],
    *,
    seeds: int | Iterable[int] = 3,
    directory: PathLike | None = None,
    runtime: Runtime | None = None,
    progress: bool = True,
    **common: Any,
) -> Comparison:
    """Calls `train(**common, **trial(seed=seed, **point))` for each point and each seed.

    `grid` has a list of numbers or texts for each setting, or a dict from labels to any objects.
    A list of grids is their union. `seeds` is a list, or how many from 0 up. The seed goes to
    `train`, and to the generators of Python, NumPy and PyTorch before `trial` is called. Pass it
    on to the partition, to JAX's keys and to the algorithm. But it is no secret, so a private run
    samples its clients from the system's entropy, and its noise may have a seed only if you list
    the `seeds` yourself.

    With a `directory`, each run has a folder in it, and the same call resumes. Runs that differ
    only in rates, other floats or seeds share their compiled code. With `runtime=runtime.ray()`,
    they are spread over the cluster's workers.
    """
    if not callable(trial):
        raise InputTypeError(f"trial is a function that returns train's arguments, not {trial!r}.")
    if runtime is not None:
        check_instance("runtime", runtime, Runtime, "one such as covey.runtime.ray()")
    jobs = _jobs([grid] if isinstance(grid, Mapping) else grid, seeds)
    run = functools.partial(_train, trial, common, isinstance(seeds, Iterable))
    with contextlib.ExitStack() as stack:
        root = Path(directory or stack.enter_context(tempfile.TemporaryDirectory()))
        if spread := getattr(runtime, "_spread", None):
            packed = ((job, _packed(root / job.name)) for job in jobs)
            ended = spread(functools.partial(_elsewhere, run), packed)
            done: Iterable[Any] = (_unpack(own, root / job.name) for job, own in ended)
        else:
            stack.enter_context(runtime or contextlib.nullcontext())
            done = (run(job, root / job.name) for job in jobs)
        advance = stack.enter_context(logs.progress_bar(0, len(jobs), "run")) if progress else id
        for count, _ in enumerate(done, 1):
            advance({"round": count})
        return compare([root / job.name for job in jobs])


def _jobs(grids: Sequence[Grid], seeds: int | Iterable[int]) -> list[Job]:
    if not isinstance(seeds, Iterable):
        seeds = range(check_integer("seeds", seeds, 1, MOST_RUNS))
    seeds = [check_integer("A seed", seed, 0, 2**32 - 1) for seed in seeds]
    points = (point for grid in grids for point in _points(grid))
    every = (Job(*point, seed) for point in points for seed in seeds)
    if not 0 < len(jobs := list(itertools.islice(every, MOST_RUNS + 1))) <= MOST_RUNS:
        raise InputError(f"A sweep has 1 to {MOST_RUNS:,} runs. Check the grid and the seeds.")
    return list({job.name: job for job in jobs}.values())


def _points(grid: Grid) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    def choices(name: str, values: Any) -> list[tuple[Any, Any]]:
        if not isinstance(values, Mapping):
            values = [values] if np.isscalar(values) else values
            plain = (x.item() if isinstance(x, np.generic) else x for x in values)
            pairs = [(x, x) for x in plain]
        else:
            pairs = list(values.items())
        if name == "seed" or not pairs:
            raise InputError(f"The grid's {name!r} must have values, and seeds go in `seeds`.")
        for label, _ in pairs:
            if not isinstance(label, str | int | float | None):
                raise InputTypeError(
                    f"The grid's {name!r} has {label!r}, which is no number or text. Label each "
                    f"value: {name}={{'a label': value}}."
                )
        return pairs

    check_instance("A grid", grid, Mapping, "a dict with a list of values for each setting")
    for point in itertools.product(*(choices(*each) for each in grid.items())):
        labels, values = (dict(zip(grid, (pair[i] for pair in point), strict=True)) for i in (0, 1))
        yield labels, values


def _train(
    trial: Callable[..., Any], common: dict[str, Any], seeds_listed: bool, job: Job, folder: Path
) -> None:
    random.seed(job.seed)
    np.random.seed(job.seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(job.seed)
    try:
        with sharing():
            own = trial(seed=job.seed, **job.values)
            if not isinstance(own, Mapping):
                raise InputTypeError(
                    "trial must return a dict of train's arguments, such as dict(process=..., "
                    f"data=...), not a {type(own).__name__}."
                )
            given = common | dict(own)
            if taken := [name for name in _OWN if name in (given if name in _OWN[:2] else common)]:
                raise InputError(f"Each run of a sweep has its own {taken[0]}. Leave that out.")
            given["settings"] = {**given.get("settings", {}), LABELS: as_json(job.labels)}
            given.setdefault("progress", False)
            train(**given, seed=_seed_for(job, given, seeds_listed, folder), directory=folder)
    except UntrainedError as error:  # a rate that diverges at once is a result of the sweep
        warn(f"In the sweep's run {job.labels} with the seed {job.seed}: {error}")
    except Exception as error:
        error.add_note(f"  in the sweep's run {job.labels} with the seed {job.seed}")
        raise


def _seed_for(job: Job, given: dict[str, Any], seeds_listed: bool, path: Path) -> int | None:
    """The job's seed, unless a guarantee rests on what it would choose. A run that has begun keeps
    its own."""
    folder, process = Folder(path), given.get("process")
    if folder.has_begun():
        return folder.settings()["sampling"]["seed"]
    if not seeds_listed and has_seeded_noise(process):
        raise InputError(
            "The noise of this private run follows from a seed, and anyone can guess a sweep's. "
            "Give the aggregator or build_dp_sgd no seed. For an experiment on data that is not "
            "secret, list the seeds, as in seeds=[0, 1, 2]."
        )
    sampled = given.get("clients_per_round") or given.get("sampling_rate")
    return None if sampled and hides_clients(process) else job.seed


def _elsewhere(run: Callable[..., None], given: tuple[Job, dict[str, bytes]]) -> Any:
    """A worker may have no access to the sweep's folder, so a run's files go there and back."""
    with tempfile.TemporaryDirectory() as root:
        run(given[0], folder := _unpack(given[1], Path(root, given[0].name)))
        return given[0], _packed(folder)


def _packed(folder: Path) -> dict[str, bytes]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def _unpack(contents: dict[str, bytes], folder: Path) -> Path:
    """At any point the folder resumes: the settings and the log come before the checkpoints."""
    folder.mkdir(0o700, parents=True, exist_ok=True)  # the run may be private
    first = "run.json", "metrics.jsonl"
    for name in sorted(contents, key=lambda name: (name not in first, name.endswith(".json"))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        files.write(folder / name, contents[name])
    for path in folder.glob("checkpoints/*"):
        if f"checkpoints/{path.name}" not in contents:
            path.unlink()
    return folder
