"""Runs a Flower `NumPyClient` as it is."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from covey.core.checks import check_integer, require
from covey.core.errors import InputError, InputTypeError
from covey.core.user_code.edits import Edits
from covey.core.user_code.freezing import Holder
from covey.learning.models.functions.model import ClientInfo, FunctionsModel

Config = Mapping[str, Any]


def from_flower(
    client_fn: Callable[[Any], Any],
    *,
    initial_weights: Sequence[Any] | None = None,
    num_partitions: int | None = None,
    run_config: Config | None = None,
    fit_config: Config | Callable[[int], Config] | None = None,
    evaluate_config: Config | None = None,
) -> FunctionsModel:
    """A model whose clients are those of Flower's `client_fn(context)`, or `client_fn(cid)`.

    The context's `node_config` has the client's id as "partition-id", `num_partitions` as
    "num-partitions", and the client's data if that is a dict. `fit_config` may be a function of
    Flower's round, which counts from 1. Without `initial_weights`, partition 0 is asked for them.
    Metrics that are text are left out.
    """
    if not callable(client_fn):
        raise InputTypeError(f"from_flower takes a function of the context, not {client_fn!r}.")
    node_config = {}
    if num_partitions is not None:
        node_config["num-partitions"] = check_integer("num_partitions", num_partitions, least=1)
    configs = {
        "run_config": run_config,
        "fit_config": fit_config,
        "evaluate_config": evaluate_config,
    }
    for name, config in configs.items():
        is_schedule = name == "fit_config" and callable(config)
        if not (config is None or isinstance(config, Mapping) or is_schedule):
            raise InputTypeError(
                f"{name} is a dict, not {config!r}. Only fit_config may be a function of the round."
            )
    clients = _Clients(client_fn, node_config, run_config, fit_config, evaluate_config)
    if initial_weights is None:
        initial_weights = clients.call("0", None, "get_parameters", {})
    model = FunctionsModel(list(initial_weights), _Fit(clients), _Evaluate(clients), {})
    dicts = {name: config for name, config in configs.items() if isinstance(config, dict)}
    model.edits = Edits(model.edits, objects=dicts)
    return model


class _Clients(Holder):
    def __init__(
        self,
        client_fn: Any,
        node_config: Config,
        run_config: Config | None,
        fit_config: Config | Callable[[int], Config] | None,
        evaluate_config: Config | None,
    ) -> None:
        self.client_fn, self.node_config = client_fn, node_config
        self.run_config = run_config or {}
        self.fit_config = fit_config or {}
        self.evaluate_config = evaluate_config or {}

    def call(self, client_id: str, data: Any, method: str, *arguments: Any) -> Any:
        """Makes the client anew, as Flower does for each message."""
        flower = require("flwr.app", extra="flower")
        number = int(client_id) if client_id.isdecimal() else client_id
        node_config = {"partition-id": number, **self.node_config}
        node_config |= data if isinstance(data, Mapping) else {}
        context = flower.Context(
            run_id=0,
            node_id=number if isinstance(number, int) else 0,
            node_config=node_config,
            state=flower.RecordDict(),
            run_config=dict(self.run_config),
        )
        takes_id = list(inspect.signature(self.client_fn).parameters)[:1] == ["cid"]
        try:
            made = self.client_fn(client_id if takes_id else context)
        except KeyError as error:
            error.add_note("from_flower fills the context from num_partitions= and run_config=.")
            raise
        client = getattr(made, "numpy_client", made)
        if not isinstance(client, require("flwr.client", extra="flower").NumPyClient):
            raise InputTypeError(f"client_fn must give a NumPyClient, but gave {made!r}.")
        output = getattr(client, method)(*arguments)
        if any(len(record) for record in context.state.values()):
            raise InputError(
                "The client keeps something in context.state, which covey would not carry to its "
                "next round. Keep layers with build_fed_per, or other state with the kit."
            )
        return output

    def untraced_code(self) -> list[Any]:
        return list(vars(self).values())


class _Fit(Holder):
    def __init__(self, clients: _Clients) -> None:
        self.clients = clients

    def __call__(self, weights: list[Any], data: Any, info: ClientInfo) -> Any:
        config = self.clients.fit_config
        config = config((info.round or 0) + 1) if callable(config) else config
        return _without_text(self.clients.call(info.id, data, "fit", weights, dict(config)))

    def untraced_code(self) -> list[Any]:
        return [self.clients]


class _Evaluate(_Fit):
    def __call__(self, weights: list[Any], data: Any, info: ClientInfo) -> Any:
        config = dict(self.clients.evaluate_config)
        return _without_text(self.clients.call(info.id, data, "evaluate", weights, config))


def _without_text(output: Any) -> Any:
    if not (isinstance(output, tuple) and len(output) == 3 and isinstance(output[2], Mapping)):
        return output
    numbers = {name: x for name, x in output[2].items() if not isinstance(x, str | bytes)}
    return *output[:2], numbers
