"""What every runtime does around a call, and what those that follow a plan do within it."""

import abc
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from covey.backends.evaluate import Names, bind, evaluate
from covey.compiler.plan import INDEX, Stage
from covey.compiler.staging import plan_of
from covey.core import context, higher_order, structs, values
from covey.core.checks import check_integer
from covey.core.computation import Computation
from covey.core.types import CLIENTS, is_at, varies_by_client
from covey.runtime.shards import Partial, Task


class Runtime(context.Context):
    """Runs the computations that are called inside its `with` block, on that thread."""

    def __init__(self, num_clients: int | None) -> None:
        self.num_clients = (
            None if num_clients is None else check_integer("num_clients", num_clients)
        )
        self._thread = threading.local()

    def __enter__(self) -> Self:
        scope = context.use(self)
        scope.__enter__()
        vars(self._thread).setdefault("scopes", []).append(scope)
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.scopes.pop().__exit__(None, None, None)

    def call(self, computation: Computation, argument: Any) -> Any:
        type_ = computation.type_signature
        if higher_order.is_higher_order(type_):
            return higher_order.call(computation, argument, self.call)
        value = values.from_python(argument, type_.parameter) if type_.parameter else None
        count = values.count_clients(value, type_.parameter, self.num_clients)
        if any(is_at(leaf, CLIENTS) for leaf in type_.result.leaves):
            values.require_clients(count)
        return values.to_python(
            self._execute(computation, value, count), type_.result, values.owned
        )

    @abc.abstractmethod
    def _execute(self, computation: Computation, argument: Any, count: int | None) -> Any:
        """Takes and returns values as `core.values` holds them."""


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
            source = name.partition("[")[0]
            clients[name] = [evaluate(path, {source: member}) for member in clients[source]]
        if plan.stages:
            clients[INDEX] = np.arange(values.require_clients(count), dtype=np.int32)  # type: ignore[assignment]
        for stage in plan.stages:
            bind(stage.server, server)
            task = Task(
                broadcast={reference.name: server[reference.name] for reference in stage.broadcast},
                zeros=tuple(evaluate(each.zero, server) for each in stage.aggregations),
                data=[clients[reference.name] for reference in stage.data],
                ids=ids or range(values.require_clients(count)),
            )
            states, kept = self._run(stage, task) if count else (task.zeros, [])
            server.update(
                zip((each.state.name for each in stage.aggregations), states, strict=True)
            )
            for index, reference in enumerate(stage.kept):
                clients[reference.name] = [own[index] for own in kept]
        bind(plan.server, server).update(clients)
        outputs = (evaluate(output, server) for output in plan.outputs)
        return structs.unflatten(outputs, computation.type_signature.result)

    @abc.abstractmethod
    def _run(self, stage: Stage, task: Task) -> Partial:
        """Runs a stage on a cohort that is not empty."""


def _client_ids(inputs: list[Sequence[Any]]) -> Sequence[Any] | None:
    """What errors call the clients, if the arguments say."""
    for each in inputs:
        if isinstance(each, values.LazyClients):
            return each.cohort.client_ids
        if len(each) and isinstance(getattr(each[0], "_owner", None), str):
            return [dataset._owner for dataset in each]
    return None
