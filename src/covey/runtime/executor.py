"""The stage executor: runs a compiled program, for every runtime but `reference`.

It has two halves. `serve` is the server's, and `Clients` the clients'. A simulation runs both in
one process. With real sites the coordinator runs the first, and each site the second, for itself.
"""

import abc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from covey.backends.evaluate import Names, prepared
from covey.backends.server import run_server
from covey.compiler.stages import INDEX, Stage, StagedProgram
from covey.compiler.staging import to_stages
from covey.core.computation import Computation
from covey.core.representation import structs, values
from covey.core.representation.tensors import Tensor
from covey.core.types import varies_by_client
from covey.runtime.base import Runtime
from covey.runtime.shards import Ids, Partial, Row, Task, owned


def serve(
    staged: StagedProgram, inputs: Iterable[Any], run: Callable[[Stage, Names], Iterable[Any]]
) -> Row:
    """Does the server's work, given a value for each of the program's inputs. `run(stage, the
    server's values)` gives the states of its aggregations. Outputs that differ by client are
    None."""
    given = zip(staged.inputs, inputs, strict=False)
    server: Names = {r.name: leaf for r, leaf in given if not varies_by_client(r.type_signature)}
    for stage in staged.stages:
        run_server(staged, stage.server, server)
        for aggregation, state in zip(stage.aggregations, run(stage, server), strict=True):
            server[aggregation.state.name] = state
    run_server(staged, staged.server, server)
    outputs = zip(staged.outputs, prepared(staged, *staged.outputs), strict=True)
    return tuple(None if staged.is_kept(node) else owned(code(server)) for node, code in outputs)


class Clients:
    """What the clients hold during a call: by name, a value for each of them."""

    def __init__(
        self, staged: StagedProgram, inputs: Iterable[Any], positions: Sequence[int]
    ) -> None:
        given = zip(staged.inputs, inputs, strict=False)
        self.values = {r.name: leaf for r, leaf in given if varies_by_client(r.type_signature)}
        self.ids = _client_ids(list(self.values.values())) or positions
        for name, path in staged.reads:
            source, (read,) = name.partition("[")[0], prepared(staged, path)
            self.values[name] = [read({source: member}) for member in self.values[source]]
        first = positions[0] if positions else 0
        self.values[INDEX] = np.arange(first, first + len(positions), dtype=np.int32)

    def run(self, stage: Stage, server: Names, work: Callable[[Stage, Task], Partial]) -> Row:
        """Has `work` done, holds on to what the clients keep, and returns the states."""
        data = [self.values[reference.name] for reference in stage.data]
        states, kept = work(stage, Task({n: server[n] for n in stage.sent}, data, self.ids))
        for index, reference in enumerate(stage.kept):
            self.values[reference.name] = [own[index] for own in kept]
        return states


class StagedRuntime(Runtime):
    """A simulation, which leaves each stage's clients to `_run`."""

    def _execute(self, computation: Computation, argument: Any, count: int | None) -> Any:
        staged, type_ = to_stages(computation), computation.type_signature
        inputs = structs.flatten(argument, type_.parameter)
        clients = Clients(
            staged, inputs, range(values.require_clients(count) if staged.stages else 0)
        )

        def nobody(stage: Stage, task: Task) -> Partial:
            zeros = prepared(staged, *(each.zero for each in stage.aggregations))
            return Partial(tuple(zero(task.broadcast) for zero in zeros), [])

        found = serve(staged, inputs, partial(clients.run, work=self._run if count else nobody))
        outputs = (
            clients.values[str(node)] if staged.is_kept(node) else value
            for node, value in zip(staged.outputs, found, strict=True)
        )
        return structs.unflatten(outputs, type_.result)

    def _released(self, tensor: Tensor) -> Tensor:
        return tensor  # the workers copy what clients keep, side by side, and `_execute` the rest

    @abc.abstractmethod
    def _run(self, stage: Stage, task: Task) -> Partial:
        """Runs a stage on a cohort that is not empty."""


def _client_ids(inputs: list[Sequence[Any]]) -> Ids | None:
    """The clients' ids, for error messages, if some argument carries them."""
    for each in inputs:
        if isinstance(each, values.LazyClients):
            return each.cohort.client_ids
        if len(each) and isinstance(getattr(each[0], "_owner", None), str):
            return [dataset._owner for dataset in each]
    return None
