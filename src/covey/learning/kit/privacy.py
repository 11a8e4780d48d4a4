"""A model whose training is private for each row: DP-SGD's steps, and nothing else of the rows.

The steps are driven from Python. So a batch has any size that chance gives it, and all randomness
comes from the machine that holds the rows.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey.backends.jax.values import on_cpu
from covey.backends.jax.xla import tuned_jit
from covey.core.checks import check_integer, check_number
from covey.core.computation import Function, decorator
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import row_type_of
from covey.core.errors import InputError, InputTypeError, warn
from covey.core.kernel import Kernel
from covey.core.representation import structs
from covey.learning.models.base import Model, Outcome, Parts, require_model
from covey.learning.models.batches import trial_batch
from covey.learning.models.in_python import MOST_STEPS, python_kernel
from covey.learning.models.local_work import Correction, Session, optax_start, optax_step
from covey.learning.models.row_gradients import sums_like
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Array, Tree, Weights
from covey.privacy import noise
from covey.privacy.mechanisms import RowNoise

# A noisy sum is rounded to so many steps for each deviation. Its low bits could tell the exact one.
_GRID = 1024


def private_rows(
    model: Model,
    *,
    noise_multiplier: float,
    clip_norm: float,
    sampling_rate: float,
    steps: int,
    seed: int | None = None,
) -> Model:
    """`model`, for any algorithm that only calls `client.train`, with privacy for each row.

    A client takes at most `steps` steps in a round, each as in `build_dp_sgd`. Its step can learn
    nothing else of its rows but their number, so there are no training metrics.
    """
    require_model(model)
    mechanism = RowNoise(
        check_number("noise_multiplier", noise_multiplier, "[0, inf)"),
        check_number("sampling_rate", sampling_rate, "(0, 1]"),
        check_integer("steps", steps, least=1),
        seed=None if seed is None else check_integer("seed", seed),
    )
    return PrivateModel(model, mechanism, check_number("clip_norm", clip_norm, "[1e-12, 1e12]"))


class _Sealed:
    """Stands for a client's dataset in its step, and shows only what is public."""

    def __init__(self, data: Dataset, allowance: "itertools.count[int]") -> None:
        if data.is_lazy:
            raise InputTypeError(
                "Privacy for each row draws its own batches from fixed rows, so it cannot use a "
                "DataLoader's order or augmentation. Pass arrays, or a TensorDataset."
            )
        require_original_rows(data)
        self._data, self._taken = data, allowance
        self.num_examples, self.client_seed = data.num_examples, data.client_seed
        self._owner = data._owner

    def __getattr__(self, name: str) -> NoReturn:
        _refuse()


def require_original_rows(data: Dataset) -> None:
    if data._table.multiplied:
        raise InputError(
            "Privacy for each row needs each row once, but these were repeated or split into "
            "several, and each copy would spend the budget again. Leave out `repeat`, and any "
            "step that adds rows. For more training, raise `steps`."
        )


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise InputTypeError(
        "With privacy for each row, only client.train() may use the rows. To evaluate, use the "
        "model that private_rows was given."
    )


class PrivateModel(Model):
    gradient = evaluate = lend = counted_evaluation = _refuse
    probe_loss = batch_losses = clipper = _refuse

    def __init__(self, model: Model, mechanism: RowNoise, clip_norm: float) -> None:
        self._given, self._model = model, (model := model.for_building())
        self._mechanism, self._clip_norm = mechanism, clip_norm
        self.initial_weights, self.input_spec = model.initial_weights, model.input_spec
        self.edits = model.edits
        self.split, self.join = model.split, model.join  # type: ignore[method-assign]
        self.describe_optimizer = model.describe_optimizer  # type: ignore[method-assign]
        with on_cpu(self.x64):
            _require_rows_apart(model)
            self._add_clipped = model.clipper(clip_norm)

    def for_building(self) -> Self:
        if self._given.for_building() is self._model:
            return self
        return type(self)(self._given, self._mechanism, self._clip_norm)

    def local_computation(self, function: Callable[..., Tree], *known: Tree) -> Callable[..., Tree]:
        @functools.wraps(function)
        def sealed(*arguments: Tree) -> Tree:
            taken = itertools.count()

            def seal(leaf: Tree) -> Tree:
                return _Sealed(leaf, taken) if isinstance(leaf, Dataset) else leaf

            return function(*jax.tree.map(seal, arguments))

        def build(typed: Function) -> Kernel:
            kernel = python_kernel(typed, known, self.x64, pure=False)
            vars(kernel).update(row_noise=self._mechanism, obstacle="it draws secret noise")
            return kernel

        return decorator(build, [sealed])

    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        sealed: Any = session.data
        (_, rate, most, seed), size = self._mechanism, sealed.num_examples
        steps = session.work.steps or most * (session.work.epochs or 1)
        if max(itertools.islice(sealed._taken, steps)) >= most:
            raise InputError(
                f"A client would take more than the {most} steps in a round that its privacy is "
                "accounted for. Raise `steps` in private_rows, and count local work in steps."
            )
        draw = noise.source(
            None if seed is None else [seed, session.number, int(session.round), sealed.client_seed]
        )
        columns = structs.leaves_of(sealed._data.columns(), self.input_spec)
        begin, step, subtract = self._compiled(optimizer)
        if correction.pull is None:
            correction = correction._replace(toward=None)
        first, correction = jax.device_put((start, correction))
        state, (*zeros, lost) = begin(session.round, session.seeds(np), first)
        parts, given = first, (session.round, correction, np.float32(rate * size))
        steps = min(steps, MOST_STEPS.get() or steps) if size else 0
        for _ in range(steps):
            rows = noise.each_with_chance(draw, size, rate)
            keys = noise.words(draw, len(rows)).T
            *totals, lost = self._add_clipped((*zeros, lost), parts, columns, rows, keys)
            words = [noise.words(draw, (total.size + 1) // 2) for total in totals]
            weights, state = step(totals, words, state, parts.trainable, *given)
            parts = parts._replace(trainable=weights)
        if lost:  # this stays on the machine that holds the rows, where an error would not
            warn(
                "Some rows added nothing to private training, as the model fails on them or their "
                "gradient is not finite. Look for missing values, and labels out of range."
            )
        change = jax.tree.map(np.asarray, subtract(parts.trainable, first.trainable))
        examples = np.int32(size)
        return Outcome(change, start.buffers, {"num_examples": examples}, examples, np.int32(steps))

    def _compile(self, optimizer: Optimizer) -> list[Callable[..., Any]]:
        deviation = self._mechanism.noise_multiplier * self._clip_norm

        def begin(number: Array, seeds: Array, parts: Parts) -> Tree:
            chosen = self._model.as_optax(optimizer, number)
            zeros = tuple(jnp.zeros_like(x) for x in sums_like(parts))
            return optax_start(chosen, number, seeds, parts.trainable), zeros

        def step(totals: Tree, words: Tree, state: Tree, weights: Weights, *given: Tree) -> Tree:
            (number, correction, expected), (leaves, tree) = given, jax.tree.flatten(weights)

            def mean(total: Array, words: Array, like: Array) -> Array:
                if deviation:
                    normal = noise.normal_of(words, jnp)[: total.size].reshape(total.shape)
                    noisy = total / deviation + normal
                    total = jnp.round(noisy * _GRID) * (deviation / _GRID)
                return (total / expected).astype(like.dtype)

            gradient = jax.tree.unflatten(tree, map(mean, totals, words, leaves))
            chosen = self._model.as_optax(optimizer, number)
            return optax_step(chosen, number, correction, gradient, state, weights)

        return [tuned_jit(begin), tuned_jit(step), tuned_jit(optax.tree_utils.tree_sub)]

    @functools.cached_property
    def _compiled(self) -> Callable[..., list[Callable[..., Any]]]:
        return functools.lru_cache(8)(self._compile)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def finalize_metrics(self, state: Tree) -> Tree:
        return state

    def describe(self) -> dict[str, Any]:
        own = {**self._mechanism._asdict(), "clip_norm": self._clip_norm}
        return self._model.describe() | {"privacy for each row": own}

    def untraced_code(self) -> list[Any]:
        return [self._add_clipped, self._mechanism, self._clip_norm]


def _require_rows_apart(model: Model) -> None:
    """Each row is run alone, so a model that needs a batch would be private, but another model.

    If the loss is a sum over rows, then the effect of changing one row does not depend on another.
    The weights are moved first, since a last layer of zeros would hide all that.
    """
    if row_type_of(spec := model.input_spec) is None:
        raise InputError(
            f"Privacy for each row needs rows of one shape, but a batch is {spec}. Pad all rows to "
            "one length, and state it in input_spec."
        )
    random, parts = np.random.default_rng(0), model.split(model.initial_weights)
    moved = jax.tree.map(
        lambda x: np.asarray(x + random.normal(0, 0.3, x.shape) / x.size**0.25, x.dtype),
        parts.trainable,
    )

    def changed(column: np.ndarray, rows: list[int]) -> np.ndarray:
        other = column.copy()
        other[rows] = 1 - column[rows]
        if column.dtype.kind in "iub" and column.ndim > 1:  # a mask must leave something
            other[:, 0] = column[:, 0]
        return other

    columns = structs.leaves_of(trial_batch(spec), spec)
    batches = [
        structs.build((changed(x, r) for x in columns), spec) for r in ([], [0], [1], [0, 1])
    ]
    found, buffers = model.batch_losses(parts._replace(trainable=moved), batches)
    none, first, second, both = losses = np.array(found, np.float64)
    rounding = 16 * float(jnp.finfo(found[0].dtype).eps) * np.abs(losses).max()
    if (np.abs(both - first - second + none) > rounding).any():
        raise InputError(
            "The rows of a batch affect each other's loss in this model, so no row has a gradient "
            "of its own to clip. Replace BatchNorm by LayerNorm or GroupNorm, and use a loss with "
            'one value for each row: with class weights in PyTorch, pass reduction="none".'
        )
    if not all(map(np.array_equal, *map(jax.tree.leaves, (buffers, parts.buffers)))):
        raise InputError(
            "The model changes buffers as it trains, which would hold its rows without noise. "
            "Remove those layers, or put them in inference mode."
        )
