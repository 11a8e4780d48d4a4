"""A client as an algorithm sees it. It is the same for a model in any framework."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from covey.core.checks import check_number
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputTypeError
from covey.core.user_code.freezing import frozen
from covey.learning.models.base import Model, Outcome, Parts, require_model
from covey.learning.models.local_work import Correction, LocalWork, Session, id_of
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Array, Tree, Weights, arrays


class Snapshot(NamedTuple):
    """A model of a client's own: its trainable weights, and buffers such as BatchNorm's statistics.

    With `client_state=Snapshot`, each client starts with the first model as its state.
    """

    weights: Weights
    buffers: Tree


@dataclass(frozen=True)
class ClientResult:
    """What training gave at a client. A client's step returns one, and so reports its `metrics`
    (unfinalised), its `buffers` and its `examples` (each row used counts once).

    `change` is how far the weights moved from `start`. `update` is what the client sends, and
    `state` what it keeps. Until `send` says otherwise they are the trained weights less the
    server's, and the state that the client had.
    """

    start: Weights
    change: Weights
    buffers: Tree
    metrics: Tree
    examples: Array
    steps: Array
    update: Tree
    state: Tree
    reported: Mapping[str, Array] = dataclasses.field(default_factory=dict)

    @property
    def weights(self) -> Weights:
        """The trainable weights after training."""
        return jax.tree.map(lambda start, change: start + change, self.start, self.change)

    @property
    def snapshot(self) -> Snapshot:
        """The weights and the buffers after training."""
        return Snapshot(self.weights, self.buffers)

    def report(self, **metrics: Any) -> Self:
        """This result with more metrics. The round gives their means, weighted by examples."""
        numbers = {name: arrays(value) for name, value in metrics.items()}
        return dataclasses.replace(self, reported={**self.reported, **numbers})

    def send(self, update: Tree, *, keep: Tree = None) -> Self:
        """This result with another update for the server, and with a state to `keep`."""
        state = self.state if keep is None else arrays(keep)
        return dataclasses.replace(self, update=arrays(update), state=state)


class Client:
    """A client in one round. It has the server's trainable `weights` and `buffers`, the algorithm's
    `shared` value, its own `state` and `data`, what it alone was `given`, and the `round`, from 0.

    Each method starts from the server's weights. Give it other trainable weights, or a `Snapshot`
    or an earlier `ClientResult` to go on from those weights and buffers.
    """

    def __init__(
        self,
        model: Model,
        parts: Parts,
        optimizer: Optimizer | None,
        session: Session,
        shared: Tree = (),
        state: Tree = (),
        given: Mapping[str, Any] | None = None,
    ) -> None:
        self.weights, self.shared, self.state = parts.trainable, shared, state
        self.data, self.round, self.given = session.data, session.round, given or {}
        self._model, self._parts, self._optimizer = model, parts, optimizer
        self._sessions = (session._replace(number=number) for number in itertools.count())
        self.buffers, self._work = parts.buffers, session.work

    @property
    def id(self) -> str:
        """The client's id. A step that reads it is not compiled, and its trial gets "0"."""
        return id_of(self.data)

    def train(
        self,
        weights: Weights = None,
        *,
        pull: float | Array | None = None,
        toward: Weights = None,
        offset: Weights = None,
        optimizer: Optimizer | None = None,
        optimizer_state: Tree = None,
        epochs: int | None = None,
        steps: int | None = None,
    ) -> ClientResult:
        """Trains on the client's data, with `pull * (w - toward) + offset` added to each gradient.

        `toward` is the server's weights unless given. `optimizer`, `epochs` and `steps` replace
        the algorithm's. The optimiser starts anew, or takes every step from `optimizer_state`.
        """
        if pull is not None and not isinstance(pull, jax.core.Tracer):
            pull = check_number("The pull's strength mu", pull, "[0, inf)")
        if toward is not None and pull is None:
            raise InputTypeError("`toward` has no effect without a strength. Give `pull` too.")
        toward = self.weights if toward is None else self._like_weights("toward", toward)
        offset = None if offset is None else self._like_weights("offset", offset)
        start, session = self._start(weights), next(self._sessions)
        if epochs is not None or steps is not None:
            work = dataclasses.replace(self._work, epochs=epochs, steps=steps)
            session = session._replace(work=work)
        chosen: Any = self._optimizer if optimizer is None else optimizer
        if chosen is None and not self._model.has_own_optimizer:
            raise InputTypeError("client.train() needs an optimiser. Give `client_optimizer`.")
        correction = Correction(pull, toward, offset, optimizer_state)
        return self._result(start, self._model.train(start, session, chosen, correction))

    def train_with(self, function: Callable[..., object], weights: Weights = None) -> ClientResult:
        """Lends the worker's PyTorch module to `function(module, batches, loss)`, which trains it.

        `batches` yields tensors, and each loop over it is a new pass. `loss(batch)` runs the
        module, adds the batch to the metrics unless it has just done so, and gives the loss to
        call `backward` on. Each batch taken counts as a step.
        """
        start = self._start(weights)
        return self._result(start, self._model.lend(start, next(self._sessions), function))

    def gradient(
        self, weights: Weights = None, data: Dataset | None = None
    ) -> tuple[Weights, ClientResult]:
        """The gradient of the mean loss over all the client's examples, or over `data`, in
        training mode. The result beside it has the metrics of that pass, and no change."""
        start, session = self._start(weights), next(self._sessions)
        session = session if data is None else session._replace(data=data)
        gradient, outcome = self._model.gradient(start, session)
        return gradient, self._result(start, outcome)

    def loss(self, weights: Weights = None, data: Dataset | None = None) -> Array:
        """The mean loss over all the client's examples, or over `data`, in evaluation mode."""
        return self._model.mean_loss(self._start(weights), self.data if data is None else data)

    def evaluate(self, weights: Weights = None, data: Dataset | None = None) -> Tree:
        """Like `loss`, for all the metrics. Sum them, then apply `model.finalize_metrics`."""
        return self._model.evaluate(self._start(weights), self.data if data is None else data)

    def key(self) -> jax.Array:
        """A JAX key that differs by seed, round, client and call."""
        return next(self._sessions).key()

    def _start(self, weights: Weights) -> Parts:
        if weights is None:
            return self._parts
        if isinstance(weights, ClientResult | Snapshot):
            return Parts(weights.weights, weights.buffers, self._parts.frozen)
        given = self._like_weights("weights", weights)
        trainable = jax.tree.map(lambda new, old: new.astype(old.dtype), given, self.weights)
        return self._parts._replace(trainable=trainable)

    def _like_weights(self, name: str, tree: Tree) -> Weights:
        """Other shapes would be broadcast against the weights without complaint."""
        want, got = (jax.tree.map(np.shape, each) for each in (self.weights, tree))
        if got != want:
            raise InputTypeError(
                f"`{name}` must be shaped like client.weights, {want}, but is {got}."
            )
        return tree

    def _result(self, start: Parts, outcome: Outcome) -> ClientResult:
        update, began = outcome.change, start.trainable
        if began is not self.weights:
            update = jax.tree.map(lambda d, a, b: d + (a - b), update, began, self.weights)
        return ClientResult(began, *outcome, update=update, state=self.state)


def client_computation(
    model: Model,
    function: Callable[..., Tree],
    optimizer: Optimizer | None = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
) -> Callable[..., Any]:
    """`function(client, *more)` as a local computation of `(weights, dataset, *more)`, for use with
    `federated_map` in a program of your own. `weights` are shaped like `model.initial_weights`."""
    require_model(model)
    model, work = model.for_building(), LocalWork(epochs, steps, shuffle, seed)

    def at_client(weights: Weights, data: Dataset, *more: Tree) -> Tree:
        session = Session(work, data, np.int32(0))
        return function(Client(model, model.split(weights), optimizer, session), *more)

    return model.local_computation(frozen(at_client), model.initial_weights)
