"""The stage executor: runs a compiled plan, for every runtime but `reference`.

It does the server's work itself. A subclass only says where the clients of a stage run.
"""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.backends.evaluate import Names, prepared
from covey.compiler.plan import INDEX, Bindings, Plan, Stage
from covey.compiler.staging import plan_of
from covey.core import structs, values
from covey.core.computation import Computation
from covey.core.tensors import Tensor
from covey.core.types import varies_by_client
from covey.runtime.base import Runtime
from covey.runtime.shards import Ids, Partial, Task, owned


class PlanRuntime(Runtime):
    """Does the server's work itself, and leaves each stage's clients to `_run`."""

    def _execute(self, computation: Computation, argument: Any, count: int | None) -> Any:
        plan = plan_of(computation)
        server: Names = {}
        clients: dict[str, Sequence[Any]] = {}
        leaves = structs.flatten(argument, computation.type_signature.parameter)
        for reference, leaf in zip(plan.inputs, leaves, strict=False):
            side = clients if varies_by_client(reference.type_signature) else server
            side[reference.name] = leaf
        ids = _client_ids(list(clients.values()))
        for name, path in plan.reads:
            source, (read,) = name.partition("[")[0], prepared(plan, path)
            clients[name] = [read({source: member}) for member in clients[source]]
        if plan.stages:
            clients[INDEX] = np.arange(values.require_clients(count), dtype=np.int32)  # type: ignore[assignment]
        for stage in plan.stages:
            _bind(plan, stage.server, server)
            task = Task(
                broadcast={name: server[name] for name in stage.sent},
                data=[clients[reference.name] for reference in stage.data],
                ids=ids or range(values.require_clients(count)),
            )
            zeros = (zero(server) for zero in prepared(plan, *(a.zero for a in stage.aggregations)))
            states, kept = self._run(stage, task) if count else (zeros, [])
            for aggregation, state in zip(stage.aggregations, states, strict=True):
                server[aggregation.state.name] = state
            for index, reference in enumerate(stage.kept):
                clients[reference.name] = [own[index] for own in kept]
        _bind(plan, plan.server, server)
        result = computation.type_signature.result
        outputs = (
            output(clients) if varies_by_client(type_) else owned(output(server))
            for output, type_ in zip(prepared(plan, *plan.outputs), result.leaves, strict=True)
        )
        return structs.unflatten(outputs, result)

    def _released(self, tensor: Tensor) -> Tensor:
        return tensor  # the workers copy what clients keep, side by side, and `_execute` the rest

    @abc.abstractmethod
    def _run(self, stage: Stage, task: Task) -> Partial:
        """Runs a stage on a cohort that is not empty."""


def _bind(plan: Plan, bindings: Bindings, names: Names) -> None:
    codes = prepared(plan, *(node for _, node in bindings))
    for (name, _), code in zip(bindings, codes, strict=True):
        names[name] = code(names)


def _client_ids(inputs: list[Sequence[Any]]) -> Ids | None:
    """The clients' ids, for error messages, if some argument carries them."""
    for each in inputs:
        if isinstance(each, values.LazyClients):
            return each.cohort.client_ids
        if len(each) and isinstance(getattr(each[0], "_owner", None), str):
            return [dataset._owner for dataset in each]
    return None
