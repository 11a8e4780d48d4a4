"""The compiled engine: a PyTorch module's exported graph as a JAX model, checked against it."""

import contextlib
import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from covey.backends.jax.constants import Watch
from covey.backends.jax.values import Needs64Bits, on_cpu
from covey.backends.jax.xla import trial_jit
from covey.core.datasets.table import row_type_of
from covey.core.representation import structs
from covey.core.types import Type
from covey.learning.metrics.sums import summed
from covey.learning.models.adapted import by_name
from covey.learning.models.base import Clipper, Outcome, Parts
from covey.learning.models.batches import (
    TRIAL_ROWS,
    Examples,
    roles,
    row_losses,
    rows_in,
    trial_batch,
)
from covey.learning.models.jax_model import Forward, JaxModel
from covey.learning.models.local_work import Correction, Session
from covey.learning.models.padding import masked
from covey.learning.models.pytorch import optimizers, private
from covey.learning.models.pytorch.attributes import python_state
from covey.learning.models.pytorch.compiled import graph, update_rules
from covey.learning.models.pytorch.compiled.graph import Graph, NotCompiled
from covey.learning.models.pytorch.compiled.layers import Draws
from covey.learning.models.pytorch.compiled.operators import poisoned
from covey.learning.models.pytorch.compiled.schedules import Schedule
from covey.learning.models.pytorch.native import NativeModel
from covey.learning.models.pytorch.objective import backward_nodes
from covey.learning.models.pytorch.replicas import Replica, tensors, to_numpy
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Array, Batch, Tree

_OTHER_TRIALS = (1, 2, 3)  # seeds
_IN_PLACE = " (torch.export follows a buffer only if it is changed in place, as by copy_)"


class Program(NamedTuple):
    """The graph for one mode, whose outputs are the leaves of a `Results` shaped like `results`."""

    graph: Graph
    results: Any
    least_rows: int  # PyTorch raises an error on fewer, as BatchNorm does on one


class CompiledModel(JaxModel):
    _by_row = False

    def __init__(self, native: NativeModel) -> None:
        self._native, self._programs = native, dict[bool, Program | NotCompiled]()
        self._unused: list[str] = []  # the trainable weights that the loss does not depend on
        self.initial_weights, self.input_spec = native.initial_weights, native.input_spec
        self.metric_set = native.metric_set
        self.split, self.join = native.split, native.join  # type: ignore[method-assign, assignment]

    def program(self, training: bool) -> Program:
        """Reads and checks the module in one mode when that is first needed."""
        if training not in self._programs:
            try:
                with ThreadPoolExecutor(1) as apart:  # from any trace that this thread is in
                    self._programs[training] = apart.submit(self._checked, training).result()
            except NotCompiled as reason:
                self._programs[training] = NotCompiled(str(reason))
            except Exception as error:
                said = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
                self._programs[training] = NotCompiled(f"its trial failed with {said}")
        if isinstance(found := self._programs[training], NotCompiled):
            raise found
        return found

    def require_own_step(self, training: bool) -> None:
        self.program(training)

    def forward(self, parts: Parts, batch: Examples, key: jax.Array, training: bool) -> Forward:
        program = self.program(training)
        return _forward(
            program._replace(least_rows=1) if self._by_row else program, parts, batch, key
        )

    def clipper(self, clip_norm: float) -> Clipper:
        """It takes each row alone, which is not the user's batch of one."""
        twin = copy.copy(self)
        twin._by_row = True
        return JaxModel.clipper(twin, clip_norm)

    def measure(self, result: Forward, y: Tree) -> Tree:
        return summed(self._native.objective.statistics(result.losses, result.predictions, y))

    def initialize_metrics_state(self) -> Tree:
        return jax.tree.map(jnp.asarray, self._native.no_metrics)

    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        self.program(training=True)
        if optimizers.is_optax(optimizer):
            return super().train(start, session, optimizer, correction)
        optimizers.require_no_state(correction)
        corrected = correction.pull is not None or correction.offset is not None
        schedule = Schedule(optimizer, self._native.replicas.new())
        steps = session.batches()[0].size if schedule.form.interval else 0
        period = jnp.maximum(session.data.size, 1) if schedule.form.interval == "epoch" else 1
        # PyTorch steps the scheduler after the last step too, and it may fail then.
        table = update_rules.table_for(schedule, session.round, steps // period + 1)
        rule = update_rules.as_optax(schedule, table, () if corrected else self._unused, period)
        outcome = super().train(start, session, rule, correction)
        if schedule.is_constant:
            return outcome
        last = jnp.asarray(table).at[steps // period].get(mode="fill")
        loss = poisoned(outcome.metrics["loss"], ~jnp.isnan(last).any())
        return outcome._replace(metrics=outcome.metrics | {"loss": loss})

    def as_optax(self, optimizer: Optimizer, round_number: Array) -> Optimizer:
        """For private steps, which have no other engine to fall back on."""
        if optimizers.is_optax(optimizer):
            return optimizer
        schedule = Schedule(optimizer, self._native.replicas.new())
        if schedule.form.interval:
            raise NotCompiled("the optimiser has a scheduler")
        table = update_rules.table_for(schedule, round_number, 1, strict=True)
        return update_rules.as_optax(schedule, table)

    def _checked(self, training: bool) -> Program:
        if not private.CAN_INTERCEPT:
            raise NotCompiled(f"covey cannot read the operators of PyTorch {torch.__version__}")
        if row_type_of(self.input_spec) is None:
            raise NotCompiled("its batches differ in more than their number of rows")
        if self._native.draws_outside:
            raise NotCompiled("it draws random numbers outside PyTorch")
        batch = trial_batch(self.input_spec)
        expected = {TRIAL_ROWS: self._in_pytorch(batch, TRIAL_ROWS, training)}
        # torch.export assumes two rows or more.
        with contextlib.suppress(ValueError, TypeError, RuntimeError, IndexError):
            expected[1] = self._in_pytorch(batch, 1, training)
        replica, results = self._replica(training), []
        module, objective = replica.module, replica.objective
        columns, structure = jax.tree.flatten(roles(tensors(batch, self.input_spec)))

        def run(*columns: torch.Tensor) -> list[torch.Tensor]:
            found = objective.results(module, jax.tree.unflatten(structure, columns))
            leaves, shape = jax.tree.flatten(objective.needed(found))
            results.append(shape)
            return leaves

        read = graph.read(module, run, columns, self._native.buffer_names)
        program = Program(read, results[0], least_rows=min(min(expected), 2))
        with on_cpu(self.x64 or program.graph.wide):
            in_jax = self._in_jax(program, training)
            for rows, wanted in expected.items():
                if difference := _difference(in_jax(batch, rows), wanted):
                    # Rounding may put a value on the other side of a kink, such as ReLU's, and so
                    # change the gradient. A fault shows on other batches too.
                    others = (trial_batch(self.input_spec, seed) for seed in _OTHER_TRIALS)
                    pairs = ((in_jax(b, rows), self._in_pytorch(b, rows, training)) for b in others)
                    if not difference.startswith("gradient") or all(starmap(_difference, pairs)):
                        raise NotCompiled(f"on a trial batch of {rows}, {difference}")
        return program

    def _replica(self, training: bool) -> Replica:
        replica = self._native.replicas.new()
        replica.set_mode(training)
        replica.load(self.split(self.initial_weights))
        return replica

    def _in_pytorch(self, batch: Batch, rows: int, training: bool) -> dict[str, Tree]:
        """The trial's results. What an exported graph would leave out is refused here."""
        replica = self._replica(training)
        code = replica.module, replica.objective
        watch, before, state = Watch(code), _attributes(replica.module), python_state(code)
        skipping = _watch_encoders(replica.module)
        given = tensors(_first_rows(batch, self.input_spec, rows, rows), self.input_spec)
        with torch.set_grad_enabled(training), _FixedDraws():
            loss, _, statistics = replica.objective(replica.module, given)
            for node in backward_nodes(loss):
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    raise NotCompiled(f"it has a backward pass of its own, {type(node).__name__}")
            if loss.requires_grad:
                loss.backward()
        if skipping():
            raise NotCompiled("in evaluation a TransformerEncoder gives zeros at padded positions")
        after = _attributes(replica.module)
        replaced = any(before.get(key) is not value for key, value in after.items())
        if watch.drew() or replaced or python_state(code) != state:
            raise NotCompiled("it changes attributes or draws random numbers outside PyTorch")
        if any(private.gradient_hooks(each)[0] for each in replica.parameters.values()):
            raise NotCompiled("a parameter has a hook")
        parts = self.split(self.initial_weights)
        found = {"metrics": summed(statistics), "buffers": replica.read(parts.buffers)}
        if training:
            self._unused = [name for name, p in replica.parameters.items() if p.grad is None]
            found["gradient"] = {
                n: to_numpy(optimizers.gradient_of(p)) for n, p in replica.parameters.items()
            }
        return found

    def _in_jax(self, program: Program, training: bool) -> Callable[[Batch, int], Tree]:
        """The trial, as a function of a batch and the number of its rows to take."""

        def trial(parts: Parts, fields: Batch) -> Tree:
            def loss(trainable: Tree) -> tuple[jax.Array, Tree]:
                examples = roles(fields)
                result = _forward(program, parts._replace(trainable=trainable), examples, None)
                found = {"metrics": self.measure(result, examples.y), "buffers": result.buffers}
                return result.losses.mean(), found

            if not training:
                return loss(parts.trainable)[1]
            gradient, found = jax.grad(loss, has_aux=True)(parts.trainable)
            return found | {"gradient": gradient}

        parts = self.split(self.initial_weights)
        padded = masked(trial, parts, self.input_spec)
        compiled = trial_jit(padded or (lambda _, *rest: trial(*rest)))

        def run(batch: Batch, rows: int) -> Tree:
            width = TRIAL_ROWS if padded else rows
            return compiled(np.int32(rows), parts, _first_rows(batch, self.input_spec, rows, width))

        return run


def _forward(program: Program, parts: Parts, batch: Examples, key: jax.Array | None) -> Forward:
    if program.graph.wide and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise Needs64Bits
    leaves, after = program.graph.run(by_name(parts), jax.tree.leaves(batch), Draws(key))
    results = jax.tree.unflatten(program.results, leaves)
    if program.least_rows > 1:
        enough = jnp.asarray(rows_in(batch.x)) >= program.least_rows
        results = results._replace(loss=poisoned(results.loss, enough))
    buffers = {name: after[name] for name in parts.buffers}
    return Forward(row_losses(results.loss, batch), results, buffers, share=results.divisor)


def _first_rows(batch: Batch, type_: Type, rows: int, width: int) -> Batch:
    padded = np.minimum(np.arange(width), rows - 1)
    return structs.build((column[padded] for column in structs.leaves_of(batch, type_)), type_)


def _attributes(module: torch.nn.Module) -> dict[tuple[int, str], Any]:
    return {
        (id(layer), name): value
        for layer in module.modules()
        for name, value in vars(layer).items()
        if not name.startswith("_flat_weight")  # a recurrent layer's cache
    }


def _watch_encoders(module: torch.nn.Module) -> Callable[[], bool]:
    """Gives a function that ends the watch, and says whether an encoder in evaluation mode got a
    padding mask. It then leaves the padding out, which its exported graph does not."""
    masks = []

    def note(encoder: Any, args: Any, kwargs: Any) -> None:
        if not encoder.training and getattr(encoder, "use_nested_tensor", True):
            masks.append(args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask"))

    encoders = (each for each in module.modules() if isinstance(each, torch.nn.TransformerEncoder))
    hooks = [encoder.register_forward_pre_hook(note, with_kwargs=True) for encoder in encoders]

    def finish() -> bool:
        for hook in hooks:
            hook.remove()
        return any(mask is not None for mask in masks)

    return finish


def _difference(found: Tree, expected: Tree) -> str | None:
    for part, wanted in expected.items():
        pairs = zip(jax.tree.leaves_with_path(wanted), jax.tree.leaves(found[part]), strict=True)
        arrays = [(path, np.float64(a), np.float64(b)) for (path, a), b in pairs]
        largest = max((np.abs(np.nan_to_num(a)).max(initial=0) for _, a, _ in arrays), default=0)
        for path, theirs, ours in arrays:
            allowed = 1e-3 * np.abs(theirs).max(initial=0) + 1e-5 * largest + 1e-7
            if theirs.shape != ours.shape or not np.all(np.abs(ours - theirs) <= allowed):
                hint = _IN_PLACE if part == "buffers" else ""
                name = f"{part}{jax.tree_util.keystr(path)}"
                return f"{name} is not finite, or differs from PyTorch's{hint}"
    return None


class _FixedDraws(private.Interceptor):
    """PyTorch's side of `Draws(None)`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "bernoulli_":
            return args[0].fill_(1)
        if name == "native_dropout":
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        if name in ("rand_like", "randn_like"):
            return torch.full_like(args[0], 0.5)
        with torch.random.fork_rng([], enabled=torch.Tag.nondeterministic_seeded in func.tags):
            return func(*args, **kwargs or {})
