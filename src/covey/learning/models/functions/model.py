"""A model that is two functions of the user's: one trains a client, and one evaluates it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from covey.core.checks import check_integer
from covey.core.computation import Computation, Function, decorator
from covey.core.datasets.from_pytorch import to_numpy
from covey.core.datasets.opaque import OPAQUE
from covey.core.entropy import site_words
from covey.core.errors import InputError, InputTypeError, add_context
from covey.core.kernel import Kernel
from covey.core.representation.tensors import kind_of
from covey.core.types import StructType
from covey.core.user_code.draws import SeededDraws, generators_in, pytorchs_generator
from covey.core.user_code.edits import Edits
from covey.learning.metrics.conventions import Order
from covey.learning.metrics.sums import MetricSet
from covey.learning.models.base import Model, Outcome, Parts, counted
from covey.learning.models.functions import metrics
from covey.learning.models.functions.data import for_own_code, generators_of
from covey.learning.models.in_python import is_trial, python_kernel
from covey.learning.models.local_work import Correction, LocalWork, Session, id_of
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Array, Tree, Weights

Settings = Mapping[str, Any] | Callable[[int], Mapping[str, Any]]
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")


@dataclass(frozen=True)
class ClientInfo:
    """The `round` counts from 0, and is None in an evaluation. The `seed` differs by client and
    round, and follows from the algorithm's."""

    id: str
    round: int | None
    seed: int
    settings: Mapping[str, Any]


def from_functions(
    initial_weights: Mapping[str, Any] | Sequence[Any],
    *,
    fit: Callable[..., Any],
    evaluate: Callable[..., Any] | None = None,
    settings: Settings | None = None,
) -> "FunctionsModel":
    """A model whose clients run your own code, in any framework.

    `fit(weights, data, info)` returns `(weights, num_examples, metrics)`, and
    `evaluate(weights, data, info)` returns `(num_examples, metrics)`. The weights are NumPy arrays
    in a dict or a list, like `initial_weights`. `data` is whatever the client's loader gave.
    `info` has the client's `id`, the `round`, a `seed` and the `settings`: a dict, or for `fit` a
    function of the round that gives one. Metrics come back as means weighted by examples.

    The clients of one process take turns, each with the global generators of Python, NumPy and
    PyTorch seeded, at a real site from a secret. So the functions may share one module.

    >>> import covey
    >>> def fit(weights, data, info):
    ...     return {"mean": np.mean(data)}, len(data), {"largest": max(data)}
    >>> process = covey.learning.build_fed_avg(from_functions({"mean": 0.0}, fit=fit))
    >>> state, reported = process.next(process.initialize(), [[1, 2, 3], [6]])
    >>> float(process.get_model_weights(state)["mean"]), float(reported["train"]["largest"])
    (3.0, 3.75)
    """
    for name, function in (("fit", fit), ("evaluate", fit if evaluate is None else evaluate)):
        if not callable(function):
            raise InputTypeError(
                f"{name} is a function of (weights, data, info), not {function!r}."
            )
    if not (settings is None or callable(settings) or isinstance(settings, Mapping)):
        raise InputTypeError(f"settings is a dict, or a function of the round, not {settings!r}.")
    return FunctionsModel(initial_weights, fit, evaluate, settings or {})


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise InputTypeError(
        "This algorithm needs gradients or the module, but a model from from_functions or "
        "from_flower has only `fit`. Use build_fed_avg or build_fed_per, or from_torch."
    )


class FunctionsModel(Model):
    """Integers and BatchNorm's statistics are buffers, and all other weights are trainable."""

    has_own_optimizer = runs_python = True
    gradient = clipper = batch_losses = lend = _refuse
    readable = staticmethod(metrics.with_means)

    def __init__(self, weights: Any, fit: Any, evaluate: Any, settings: Settings) -> None:
        self._is_list = isinstance(weights, list | tuple)
        if not (self._is_list or isinstance(weights, Mapping)) or not weights:
            raise InputTypeError(
                "The initial weights are a dict of arrays by name, such as module.state_dict(), "
                f"or a list of arrays, but got {weights!r:.200}."
            )
        self._first = {name: _array(name, x).copy() for name, x in self._named(weights).items()}
        self._buffers = [name for name, x in self._first.items() if _is_buffer(name, x)]
        self.initial_weights = self.join(Parts(self._first, {}))
        assert isinstance(OPAQUE, StructType)
        self.input_spec, self.loss = OPAQUE, None
        self.metric_set = MetricSet({}, False, Order())
        self._fit, self._evaluate, self._settings = fit, evaluate, settings
        self._generators, _ = generators_in((fit, evaluate))
        self.edits = Edits(objects={"settings": settings} if isinstance(settings, dict) else {})
        self._keep("_fit", "_evaluate", "_settings", leave=_is_frameworks)

    def split(self, weights: Weights) -> Parts:
        named = self._named(weights)
        buffers = {name: named.pop(name) for name in self._buffers}
        return Parts(named, buffers)

    def join(self, parts: Parts) -> Weights:
        named = {**parts.trainable, **parts.buffers}
        ordered = {name: named[name] for name in self._first}
        return list(ordered.values()) if self._is_list else ordered

    def local_computation(self, function: Callable[..., Tree], *known: Tree) -> Callable[..., Tree]:
        return decorator(self._builder(*known), [function])

    def counted_evaluation(self, stepwise: bool) -> Computation:
        def evaluate_locally(weights: Weights, data: Any) -> Tree:
            sums = self.evaluate(self.split(weights), data)
            return counted(sums, sums.num_examples)

        return decorator(self._builder(), self.evaluation_types)(evaluate_locally)

    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        corrects = correction.pull, correction.offset, correction.optimizer_state, optimizer
        if any(each is not None for each in corrects):
            raise InputTypeError(
                "`fit` takes its own steps, so covey cannot give it an optimiser or change its "
                "gradients. Call build_fed_avg(model), with the server's as server_optimizer=."
            )
        if session.work != LocalWork(seed=session.work.seed):
            raise InputError(
                "`fit` decides its own epochs, steps and shuffling. Pass them as `settings`."
            )
        if is_trial():
            trained, examples, reported = self._like_first(self.join(start), "0"), 0, {}
        else:
            number = int(session.round)
            settings = self._settings(number) if callable(self._settings) else self._settings
            trained, examples, reported = self._call(self._fitted, start, session, number, settings)
        after = self.split(trained)
        change = {name: after.trainable[name] - old for name, old in start.trainable.items()}
        sums = _sums("fit", examples, reported)
        return Outcome(change, after.buffers, sums, sums.num_examples, np.int32(1))

    def evaluate(self, parts: Parts, data: Any) -> metrics.NamedSums:
        if self._evaluate is None:
            raise InputTypeError("This model cannot be evaluated. Give from_functions `evaluate`.")
        if is_trial():
            return metrics.sums_of({}, 0)
        settings = {} if callable(self._settings) else self._settings
        session = Session(LocalWork(), data, np.int32(0))
        output = self._call(self._evaluate, parts, session, None, settings)
        if isinstance(output, tuple | list) and len(output) == 3 and isinstance(output[2], Mapping):
            output = output[1], {**output[2], "loss": output[0]}  # as in Flower
        return _sums("evaluate", *_returned("evaluate", output, "num_examples, metrics"))

    def mean_loss(self, parts: Parts, data: Any) -> Array:
        means = metrics.means_of(self.evaluate(parts, data))
        if means["num_examples"] and "loss" not in means:
            raise InputError('client.loss() needs a metric "loss" from `evaluate`. Report one.')
        return np.float32(means.get("loss", np.nan))

    def finalize_metrics(self, state: Tree) -> Tree:
        return state  # `readable` takes the means, as it knows their names

    def probe_loss(self) -> float:
        return 0.0

    def untraced_code(self) -> list[Any]:
        """What a resumed run compares."""
        return [self._fit, self._evaluate, self._settings]

    def _builder(self, *known: Tree) -> Callable[[Function], Kernel]:
        return lambda typed: self.python_kernel(typed, known)

    def python_kernel(self, typed: Function, known: tuple[Tree, ...]) -> Kernel:
        return python_kernel(typed, known, any(x.dtype == np.float64 for x in self._first.values()))

    def _call(
        self, function: Any, parts: Parts, session: Session, number: int | None, settings: Any
    ) -> Any:
        words, data = session.seeds(np), session.data
        seed = int(np.random.SeedSequence(words).generate_state(1)[0] >> 1)
        info = ClientInfo(id_of(data), number, seed, _copied(dict(settings)))
        copies = {name: np.array(x) for name, x in (parts.trainable | parts.buffers).items()}
        weights = self.join(Parts(copies, {}))
        value = for_own_code(data.value)  # type: ignore[attr-defined]
        generators = [*pytorchs_generator(), *self._generators, *generators_of(value)]
        with SeededDraws([*words, *site_words()], generators):
            return function(weights, value, info)

    def _fitted(self, weights: Weights, data: Any, info: ClientInfo) -> tuple[Weights, Any, Any]:
        """Copies the result within the turn, since the next client may write to the same module."""
        output = self._fit(weights, data, info)
        trained, examples, reported = _returned("fit", output, "weights, num_examples, metrics")
        return self._like_first(trained, info.id), examples, reported

    def _named(self, weights: Any) -> dict[str, Any]:
        return {str(i): x for i, x in enumerate(weights)} if self._is_list else dict(weights)

    def _like_first(self, weights: Any, client_id: str) -> Weights:
        """Copies of what `fit` returned, in the dtypes of the initial weights."""
        source, kind = f"`fit` of client {client_id!r}", "list" if self._is_list else "dict"
        if not isinstance(weights, list | tuple if self._is_list else Mapping):
            raise InputTypeError(
                f"{source} returned a {type(weights).__name__} as its weights. Return a {kind} "
                "like the one that it got."
            )
        named = self._named(weights)
        unmatched = named.keys() ^ self._first.keys()
        if unmatched:
            name = min(unmatched, key=str)
            problem = "returned the unknown" if name in named else "did not return the"
            raise InputError(f"{source} {problem} weight {name!r}. Return those that it got.")
        for name, first in self._first.items():
            array = _array(name, named[name])
            if array.shape != first.shape:
                raise InputError(
                    f"{source} returned the weight {name!r} with the shape {list(array.shape)}, "
                    f"but it has {list(first.shape)}. Return it in the shape in which it came."
                )
            if kind_of(first.dtype) != "f" and not np.array_equal(array, np.round(array)):
                raise InputError(
                    f"{source} returned fractions or NaN for the weight {name!r}, which began as "
                    f"{first.dtype}. To train it, begin with floats, such as 0.0."
                )
            named[name] = array.astype(first.dtype)
        return self.join(Parts(named, {}))


def _copied(settings: Any) -> Any:
    """So that what one client does to a dict or a list in them does not reach the next."""
    if type(settings) is dict:
        return {name: _copied(value) for name, value in settings.items()}
    return list(map(_copied, settings)) if type(settings) is list else settings


def _array(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = to_numpy(value)
    array = np.asarray(value, np.float32 if type(value) is float else None)
    if kind_of(array.dtype) not in "biuf":
        raise InputTypeError(
            f"The weight {name!r} must be an array of numbers, not {value!r:.200}."
        )
    return array


def _is_buffer(name: str, array: np.ndarray) -> bool:
    return kind_of(array.dtype) != "f" or name.endswith(_STATISTICS)


def _is_frameworks(value: Any) -> bool:
    """Libraries change a module or a tensor in ways that no copy would follow."""
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(value, torch.nn.Module | torch.Tensor)
    homes = (kind.__module__ for kind in type(value).__mro__)
    return is_torch or any(home.startswith("flax.") for home in homes)


def _returned(name: str, output: Any, form: str) -> Sequence[Any]:
    fits = isinstance(output, tuple | list) and len(output) == form.count(",") + 1
    if not fits or not isinstance(output[-1], Mapping):
        raise InputTypeError(
            f"`{name}` returns ({form}), with the metrics in a dict, but gave {output!r:.200}."
        )
    return output


def _sums(name: str, examples: Any, reported: Mapping[str, Any]) -> metrics.NamedSums:
    try:
        return metrics.sums_of(reported, check_integer("num_examples", examples, 0, 2**31 - 1))
    except (InputError, InputTypeError) as error:
        add_context(error, f"  in the result of `{name}`")
        raise
