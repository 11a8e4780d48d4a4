"""The native engine: a module runs in PyTorch, with PyTorch's own optimisers."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import jax
import numpy as np
import torch

from covey.core.computation import Function
from covey.core.entropy import site_words
from covey.core.errors import InputError, InputTypeError
from covey.core.kernel import Kernel
from covey.core.representation import structs
from covey.core.representation.values import type_of
from covey.core.types import Type
from covey.core.user_code.draws import generators_in, global_position
from covey.core.user_code.edits import Edits
from covey.learning.metrics.conventions import Order
from covey.learning.metrics.sums import summed
from covey.learning.models.adapted import AdaptedModel
from covey.learning.models.base import (
    ROUNDING,
    Clipper,
    Outcome,
    Parts,
)
from covey.learning.models.batches import batch_spec, example_batch, trial_batch
from covey.learning.models.in_python import MOST_STEPS, is_trial, python_kernel
from covey.learning.models.local_work import Correction, LocalWork, Session
from covey.learning.models.pytorch import borrowing, optimizers
from covey.learning.models.pytorch.attributes import watched_parts
from covey.learning.models.pytorch.isolation import Draws, Stream, in_turn, use_one_thread
from covey.learning.models.pytorch.objective import (
    Objective,
    Scored,
)
from covey.learning.models.pytorch.replicas import (
    Replica,
    Replicas,
    tensors,
    tensors_of,
    to_numpy,
    to_torch,
)
from covey.learning.models.pytorch.trial import Trial
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Array, Batch, Tree, Weights

_SETTING = int | float | str | tuple | FunctionType
Score = Callable[..., Scored]


class NativeModel(AdaptedModel):
    runs_python = True

    def __init__(self, module: Any, loss: Any, input_spec: Any, metrics: Any, order: Order) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputTypeError(
                f"from_torch takes an instance of torch.nn.Module, not {module!r}."
            )
        self.input_spec = batch_spec(input_spec, named_inputs=True)
        self.objective = Objective(module, loss, self.input_spec, metrics, order)
        self.loss, self.metric_set = self.objective.loss, self.objective.metric_set
        for name, tensor in tensors_of(module).items():
            if torch.nn.parameter.is_lazy(tensor):
                raise InputError(f"{name} has no shape yet. Run the module on one batch first.")
            if tensor.device.type != "cpu":
                raise InputError(f"{name} is on {tensor.device}. Pass module.cpu().")
        own = loss.parameters() if isinstance(loss, torch.nn.Module) else ()
        originals, base = [*module.parameters(), *own], borrowing.base_of(module)
        self._call: Callable[..., Any] = in_turn if base else operator.call
        try:
            trial = self._call(Trial, module, self.objective, self.input_spec, base, originals)
        except borrowing.Written:
            base = {}
            trial = self._call(Trial, module, self.objective, self.input_spec, base, originals)
        self.initial_weights, self.buffer_names = trial.weights, trial.buffer_names
        self.no_metrics, self.census = trial.no_metrics, trial.census
        self._draws, self._outside = trial.draws, trial.generators
        self.draws_outside = trial.draws_outside
        parts = self.split(self.initial_weights)
        self.replicas = Replicas(module, self.objective, parts.frozen)
        self.replicas.channels_last = trial.suits_channels_last(self.replicas, parts)
        self.edits = Edits(objects=watched_parts(module, loss), guards=[borrowing.Unchanged(base)])
        self._lent_draws: list[Any] | None = None
        self._keep("objective", "replicas")

    def python_kernel(
        self, typed: Function, known: tuple[Tree, ...], returns: Type | None = None
    ) -> Kernel:
        wide = any(leaf.dtype == np.float64 for leaf in type_of((known, self.no_metrics)).tensors)
        return python_kernel(typed, known, wide, returns=returns, call=self._call)

    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        def fit(replica: Replica, batches: Iterable[Batch], score: Score) -> None:
            step = optimizers.stepper(optimizer, replica, session, correction)
            for batch in batches:
                step(score(batch).loss, functools.partial(score, batch, record=False))
                replica.forget_gradients()

        return self._run(start, session, fit, self._draws[True], self._outside)

    def lend(self, start: Parts, session: Session, function: Callable[..., object]) -> Outcome:
        def fit(replica: Replica, batches: Iterable[Batch], score: Score) -> None:
            last: list[torch.Tensor] = []

            def loss(batch: Batch) -> torch.Tensor:
                """A second pass over a batch, as SAM and closures take, is not recorded."""
                columns = structs.leaves_of(batch, structs.outline(batch))
                is_again = not set(map(id, last)).isdisjoint(map(id, columns))
                last[:] = filter(torch.is_tensor, columns)
                return score(batch, record=not is_again).loss

            before = global_position() if is_trial() else None
            function(replica.module, batches, loss)
            if is_trial():
                generators, names_random = generators_in(function)
                if generators or names_random or global_position() != before:
                    self._lent_draws = _joined(self._lent_draws, generators)
            replica.restore()

        anywhere = self._draws[True] is Draws.ANYWHERE
        draws = Draws.ANYWHERE if anywhere else Draws.THIS_THREAD
        lent = [] if is_trial() else self._lent_draws
        return self._run(start, session, fit, draws, _joined(self._outside, lent), site_words())

    def lend_to_server(self, parts: Parts, function: Callable[[Any], object]) -> Parts:
        with self.replicas.loaded(parts, training=True) as replica, torch.enable_grad():
            replica.reseed([torch.initial_seed()])
            function(replica.module)
            replica.restore()
            return Parts(replica.read(parts.trainable), replica.read(parts.buffers), parts.frozen)

    def gradient(self, parts: Parts, session: Session) -> tuple[Weights, Outcome]:
        total = {
            name: np.zeros(weight.shape, np.promote_types(weight.dtype, np.float32))
            for name, weight in parts.trainable.items()
        }

        def add(replica: Replica, batches: Iterable[Batch], score: Score) -> None:
            for batch in batches:
                loss, share, _ = score(batch)
                loss.backward()
                for name, array in total.items():
                    if (gradient := replica[name].grad) is not None and share:
                        to_torch(array).add_(gradient.cpu(), alpha=share)
                replica.forget_gradients()

        once = session._replace(work=LocalWork(seed=session.work.seed))
        outcome = self._run(parts, once, add, self._draws[True], self._outside)
        divisor = float(outcome.metrics.get("loss_weight", outcome.examples)) or 1.0
        return {name: array / divisor for name, array in total.items()}, outcome

    def clipper(self, clip_norm: float) -> Clipper:
        row = jax.tree.map(lambda column: column[:1], trial_batch(self.input_spec))
        with self.replicas.loaded(self.split(self.initial_weights), True) as replica:
            self._training_loss(replica, row, np.zeros(2, "uint32"))  # later errors are not raised
        return functools.partial(self._add_clipped, clip_norm)

    def _add_clipped(
        self, clip_norm: float, totals: Tree, parts: Parts, columns: Tree, rows: Any, words: Any
    ) -> list[Array]:
        """One backward pass for each row, which any module allows."""
        use_one_thread()
        totals, names = list(map(np.array, totals)), sorted(parts.trainable)
        sums = list(map(to_torch, totals[:-1]))
        with self.replicas.loaded(jax.tree.map(np.asarray, parts), True) as replica:
            for row, seeds in zip(rows, words, strict=True):
                batch, norm = structs.build((x[[row]] for x in columns), self.input_spec), np.nan
                with contextlib.suppress(RuntimeError, LookupError, ValueError):
                    self._training_loss(replica, batch, seeds, backward=True)
                    found = [optimizers.gradient_of(replica[name]).cpu() for name in names]
                    norm = ROUNDING * math.hypot(*(x.double().norm().item() for x in found))
                if math.isfinite(norm):
                    for total, gradient in zip(sums, found, strict=True):
                        total.add_(gradient, alpha=clip_norm / max(norm, clip_norm))
                else:
                    totals[-1] += 1
                replica.forget_gradients()
        return totals

    def batch_losses(self, parts: Parts, batches: Sequence[Batch]) -> tuple[list[Array], Tree]:
        losses: list[Array] = []
        for batch in batches:
            with self.replicas.loaded(parts, training=True) as replica:
                losses.append(to_numpy(self._training_loss(replica, batch, np.zeros(2, "uint32"))))
                buffers = replica.read(parts.buffers)
        return losses, buffers

    def _training_loss(
        self, replica: Replica, batch: Batch, seeds: Any, backward: bool = False
    ) -> torch.Tensor:
        stream = Stream(self._draws[True], seeds, replica.device, self._outside)
        replica.reseed(seeds)
        with torch.enable_grad(), stream.step():
            with stream.forward():
                given = tensors(batch, self.input_spec, replica.device)
                loss = replica.objective(replica.module, given).loss
            if backward:
                loss.backward()
        return loss

    def evaluate(self, parts: Parts, data: Iterable[Batch]) -> Tree:
        use_one_thread()
        with self.replicas.loaded(parts, False) as replica, torch.no_grad():
            stream = Stream(self._draws[False], [0], replica.device, self._outside)
            replica.reseed([0])
            statistics = []
            with stream.step():
                for batch in data:
                    given = tensors(batch, self.input_spec, replica.device)
                    with stream.forward():
                        statistics.append(replica.objective(replica.module, given).statistics)
            return self._total(statistics)

    def probe_loss(self) -> float:
        batch = example_batch(self.input_spec)
        return self._call(self.evaluate, self.split(self.initial_weights), [batch])["loss"]

    def untraced_code(self) -> list[Any]:
        """What a resumed run compares: the layers' classes and settings, the loss, the metrics."""
        layers = [
            (type(layer), [(k, v) for k, v in vars(layer).items() if isinstance(v, _SETTING)])
            for layer in self.replicas.new().module.modules()
        ]
        return [layers, self.loss, self.metric_set.metrics]

    def describe_optimizer(self, optimizer: Optimizer) -> tuple[list[Any], str]:
        if optimizers.is_optax(optimizer):
            return super().describe_optimizer(optimizer)
        return optimizers.describe(optimizer, self.replicas.new())

    def _run(
        self,
        start: Parts,
        session: Session,
        fit: Callable[..., None],
        draws: Draws,
        outside: list[Any] | None,
        secret: Sequence[int] = (),
    ) -> Outcome:
        """Calls `fit(replica, batches, score)` with the worker's copy of the module."""
        use_one_thread()
        statistics = list[Tree]()

        def score(batch: Batch, record: bool = True) -> Scored:
            with stream.forward():
                scored = replica.objective(replica.module, batch)
            if record:
                statistics.append(scored.statistics)
            return scored

        with self.replicas.loaded(start, training=True) as replica, torch.enable_grad():
            batches = _Batches(session, self.input_spec, replica.device)
            stream = Stream(draws, [*session.seeds(np), *secret], replica.device, outside)
            replica.reseed(session.seeds(np))
            with stream.step():
                fit(replica, batches, score)
            change, buffers = replica.changes(start.trainable), replica.read(start.buffers)
        counts = np.int32(batches.examples), np.int32(batches.taken)
        return Outcome(change, buffers, self._total(statistics), *counts)

    def _total(self, statistics: list[Any]) -> Any:
        if not statistics:
            return self.no_metrics
        return summed(jax.tree.map(lambda *batches: np.concatenate(batches), *statistics))

    def _shapes_in(self, target: Any) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in tensors_of(target).items()}

    def _assign(self, target: Any, values: Mapping[str, Any]) -> None:
        for name, tensor in tensors_of(target).items():
            if (value := to_torch(values[name])).data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(value)


class _Batches:
    """A client's batches as tensors. As with a `DataLoader`, each loop over them is a new pass."""

    def __init__(self, session: Session, type_: Type, device: str) -> None:
        self._session, self._type, self._device = session, type_, device
        self._first, self.examples = session.batches(np)
        self._passes, self.taken = itertools.count(), 0

    def __len__(self) -> int:
        return min(len(self._first), MOST_STEPS.get() or len(self._first))

    def __iter__(self) -> Iterator[Batch]:
        batches = self._first
        if number := next(self._passes):  # sessions count up from 0, and passes from far above
            later = self._session._replace(number=self._session.number + (number << 12))
            batches, _ = later.batches(np)
        for batch in itertools.islice(batches, MOST_STEPS.get()):
            self.taken += 1
            yield tensors(batch, self._type, self._device)


def _joined(one: list[Any] | None, other: list[Any] | None) -> list[Any] | None:
    """Two lists of generators for `Stream`'s `outside`, in which None is no draw at all."""
    if one is None or other is None:
        return other if one is None else one
    return list({id(each): each for each in (*one, *other)}.values())
