"""The native engine: a module runs in PyTorch, with PyTorch's own optimisers."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import jax
import numpy as np
import torch

from covey.core import structs
from covey.core.computation import Function
from covey.core.errors import InputError, InputTypeError
from covey.core.kernel import Kernel
from covey.core.types import Type
from covey.core.values import type_of
from covey.learning.metrics.conventions import Order
from covey.learning.metrics.sums import summed
from covey.learning.models.adapted import AdaptedModel
from covey.learning.models.base import (
    ROUNDING,
    Clipper,
    ModelWeights,
    Outcome,
    Parts,
)
from covey.learning.models.batches import batch_spec, example_batch, trial_batch
from covey.learning.models.in_python import MOST_STEPS, python_kernel
from covey.learning.models.local_work import Correction, LocalWork, Session
from covey.learning.models.pytorch import optimizers
from covey.learning.models.pytorch.isolation import Draws, Stream, use_one_thread
from covey.learning.models.pytorch.objective import (
    Objective,
    Scored,
    backward_nodes,
    require_own_weights,
)
from covey.learning.models.pytorch.replicas import Replica, Replicas, tensors_of, to_numpy, to_torch
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Array, Batch, Tree, Weights

_SETTING = int | float | str | tuple | FunctionType
Score = Callable[..., Scored]


class NativeModel(AdaptedModel):
    def __init__(self, module: Any, loss: Any, input_spec: Any, metrics: Any, order: Order) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputTypeError(
                f"from_torch takes an instance of torch.nn.Module, not {module!r}."
            )
        self.input_spec = batch_spec(input_spec, named_inputs=True)
        self.objective = Objective(module, loss, self.input_spec, metrics, order)
        self.loss, self.metric_set = self.objective.loss, self.objective.metric_set
        self.initial_weights = ModelWeights({}, {})
        for name, tensor in tensors_of(module).items():
            if torch.nn.parameter.is_lazy(tensor):
                raise InputError(f"{name} has no shape yet. Run the module on one batch first.")
            if tensor.device.type != "cpu":
                raise InputError(f"{name} is on {tensor.device}. Pass module.cpu().")
            self.initial_weights[not tensor.requires_grad][name] = to_numpy(tensor).copy()
        own = loss.parameters() if isinstance(loss, torch.nn.Module) else ()
        self._try_out(Replicas(module, shared=()).new(), [*module.parameters(), *own])
        self.replicas = Replicas(module, shared=self.split(self.initial_weights).frozen)
        self.replicas.channels_last = self.convolves and self._suits_channels_last()
        self._keep("objective", "replicas")

    def python_kernel(self, typed: Function, known: tuple[Tree, ...]) -> Kernel:
        wide = any(leaf.dtype == np.float64 for leaf in type_of((known, self.no_metrics)).tensors)
        return python_kernel(typed, known, wide)

    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        def fit(replica: Replica, batches: Iterable[Batch], score: Score) -> None:
            step = optimizers.stepper(optimizer, replica, session, correction)
            for batch in batches:
                step(score(batch).loss, functools.partial(score, batch, record=False))
                replica.forget_gradients()

        return self._run(start, session, fit, self._draws[True])

    def lend(self, start: Parts, session: Session, function: Callable[..., object]) -> Outcome:
        def fit(replica: Replica, batches: Iterable[Batch], score: Score) -> None:
            function(replica.module, batches, lambda batch: score(batch).loss)
            replica.restore()

        anywhere = self._draws[True] is Draws.ANYWHERE
        return self._run(start, session, fit, Draws.ANYWHERE if anywhere else Draws.THIS_THREAD)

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
        outcome = self._run(parts, once, add, self._draws[True])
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
        stream = Stream(self._draws[True], seeds, replica.device)
        replica.reseed(seeds)
        with torch.enable_grad(), stream.step():
            with stream.forward():
                given = tensors(batch, self.input_spec, replica.device)
                loss = self.objective(replica.module, given).loss
            if backward:
                loss.backward()
        return loss

    def evaluate(self, parts: Parts, data: Iterable[Batch]) -> Tree:
        use_one_thread()
        with self.replicas.loaded(parts, False) as replica, torch.no_grad():
            stream = Stream(self._draws[False], [0], replica.device)
            batches = (tensors(batch, self.input_spec, replica.device) for batch in data)
            with stream.step(), stream.forward():
                return self._total([self.objective(replica.module, b).statistics for b in batches])

    def probe_loss(self) -> float:
        batch = example_batch(self.input_spec)
        return self.evaluate(self.split(self.initial_weights), [batch])["loss"]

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
        self, start: Parts, session: Session, fit: Callable[..., None], draws: Draws
    ) -> Outcome:
        """Calls `fit(replica, batches, score)` with the worker's copy of the module."""
        use_one_thread()
        batches, examples = session.batches(np)
        steps, found = itertools.count(), list[Tree]()

        def taken() -> Iterator[Batch]:
            for batch, _ in zip(itertools.islice(batches, MOST_STEPS.get()), steps, strict=False):
                yield tensors(batch, self.input_spec, replica.device)

        def score(batch: Batch, record: bool = True) -> Scored:
            with stream.forward():
                scored = self.objective(replica.module, batch)
            found.extend([scored.statistics] * record)
            return scored

        with self.replicas.loaded(start, training=True) as replica, torch.enable_grad():
            stream = Stream(draws, session.seeds(np), replica.device)
            replica.reseed(session.seeds(np))
            with stream.step():
                fit(replica, taken(), score)
            change, buffers = replica.changes(start.trainable), replica.read(start.buffers)
        counts = np.int32(examples), np.int32(next(steps))
        return Outcome(change, buffers, self._total(found), *counts)

    def _total(self, statistics: list[Any]) -> Any:
        if not statistics:
            return self.no_metrics
        return summed(jax.tree.map(lambda *batches: np.concatenate(batches), *statistics))

    def _try_out(self, replica: Replica, outside: list[torch.nn.Parameter]) -> None:
        """Finds the metrics' types, the buffers and the random draws, by running one batch."""
        batch, self._draws, self.convolves = example_batch(self.input_spec), {}, False
        for training in (False, True):
            replica.set_mode(training)
            versions = replica.versions()
            stream = Stream(Draws.FORWARD, [0])
            with torch.set_grad_enabled(training), stream.step(), stream.forward():
                loss, _, statistics = self.objective(
                    replica.module, tensors(batch, self.input_spec)
                )
                draws = Draws.FORWARD if stream.advanced() else Draws.NEVER
                if loss.requires_grad:
                    require_own_weights(loss, outside)
                    kinds = {type(node).__name__ for node in backward_nodes(loss)}
                    self.convolves = "ConvolutionBackward0" in kinds
                    loss.backward()
            self._draws[training] = Draws.ANYWHERE if stream.advanced() else draws
        self.convolves |= any(
            isinstance(each, torch.nn.Conv2d) for each in replica.module.modules()
        )
        self.no_metrics = jax.tree.map(np.zeros_like, summed(statistics))
        self.buffer_names = replica.changed(self.initial_weights.non_trainable, versions)

    def _suits_channels_last(self) -> bool:
        """A layout shows only to code that takes a `view`, which fails, or that reads strides."""
        batch, losses = tensors(trial_batch(self.input_spec), self.input_spec), []
        for channels_last, training in itertools.product((False, True), repeat=2):
            replica = self.replicas.new(channels_last)
            replica.load(self.split(self.initial_weights))
            replica.set_mode(training)
            try:
                with torch.set_grad_enabled(training), Stream(Draws.ANYWHERE, [0]).step():
                    loss = self.objective(replica.module, batch).loss
                    loss.backward() if loss.requires_grad else losses.append(loss.item())
            except (RuntimeError, ValueError, IndexError):
                return False
        return bool(np.allclose(losses[: len(losses) // 2], losses[len(losses) // 2 :], 1e-4))

    def _shapes_in(self, target: Any) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in tensors_of(target).items()}

    def _assign(self, target: Any, values: Mapping[str, Any]) -> None:
        for name, tensor in tensors_of(target).items():
            tensor.detach().copy_(to_torch(values[name]))


def tensors(batch: Batch, type_: Type, device: str = "cpu") -> Batch:
    """A copy that the module may write to. PyTorch wants its labels and indices in 64 bits."""
    wide = (
        x.astype(np.int64 if x.dtype == np.int32 else x.dtype)
        for x in structs.leaves_of(batch, type_)
    )
    return structs.build((to_torch(x).to(device) for x in wide), type_)
