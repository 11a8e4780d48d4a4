"""A PyTorch module as a model: each local computation gets the compiled engine or the native."""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, Self

from covey.backends.jax.traced_dataset import TracedDataset
from covey.backends.jax.values import EagerDataset
from covey.core.computation import Computation, Function, decorator
from covey.core.errors import InputError
from covey.core.kernel import Kernel
from covey.core.types import FunctionType
from covey.learning.models.base import Clipper, Outcome, Parts, counted
from covey.learning.models.batches import count_rows
from covey.learning.models.local_work import Correction, Session
from covey.learning.models.pytorch import private
from covey.learning.models.pytorch.compiled.graph import NotCompiled
from covey.learning.models.pytorch.compiled.kernel import CompiledKernel
from covey.learning.models.pytorch.compiled.model import CompiledModel
from covey.learning.models.pytorch.native import NativeModel
from covey.learning.optimizers import Optimizer
from covey.learning.trees import Array, Tree, Weights

_WORTHWHILE = 1.1  # the least estimated speed-up that repays the wait for the compiler


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Reading a module loads much of PyTorch, and makes many objects that last. Python would search
    all of them for cycles several times over, which takes about a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class TorchModel(NativeModel):
    @_without_garbage_collection()
    def __init__(self, engine: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.engine, self._compiled = engine, CompiledModel(self)
        if engine == "compiled":
            for training in (True, False):
                self._choose(functools.partial(self._compiled.program, training), lambda: None)

    def for_building(self) -> Self:
        if (twin := super().for_building()) is not self:
            twin._compiled = CompiledModel(twin)
        return twin

    def local_computation(self, function: Callable[..., Tree], *known: Tree) -> Callable[..., Tree]:
        return decorator(self._builder(*known), [function])

    def counted_evaluation(self, stepwise: bool) -> Computation:
        def evaluate_locally(weights: Weights, data: Any) -> Tree:
            return counted(self.evaluate(self.split(weights), data), count_rows(data))

        typed = decorator(self._builder(self.initial_weights), self.evaluation_types)
        return typed(evaluate_locally)

    def train(
        self, start: Parts, session: Session, optimizer: Optimizer, correction: Correction
    ) -> Outcome:
        return self._for(session.data).train(start, session, optimizer, correction)

    def gradient(self, parts: Parts, session: Session) -> tuple[Weights, Outcome]:
        return self._for(session.data).gradient(parts, session)

    def evaluate(self, parts: Parts, data: Any) -> Tree:
        return self._for(data).evaluate(parts, data)

    def clipper(self, clip_norm: float) -> Clipper:
        """Only compiled rows run side by side, which outweighs any kernel's speed."""
        if self.engine != "native":
            with contextlib.suppress(Exception):  # a fault of the user's is raised again below
                return self._compiled.clipper(clip_norm)
        return super().clipper(clip_norm)

    def as_optax(self, optimizer: Optimizer, round_number: Array) -> Optimizer:
        try:
            return self._compiled.as_optax(optimizer, round_number)
        except NotCompiled as reason:
            raise InputError(f"Private steps need an Optax optimiser here, as {reason}.") from None

    def lend(self, start: Parts, session: Session, function: Callable[..., object]) -> Outcome:
        if self._for(session.data) is self._compiled:
            raise NotCompiled("the client's step borrows the module")
        return super().lend(start, session, function)

    def _builder(self, *known: Tree) -> Callable[[Function], Kernel]:
        def build(typed: Function) -> Kernel:
            kernel = self._choose(
                functools.partial(self._in_jax, typed, known),
                lambda: self.python_kernel(typed, known),
            )
            if self.engine == "auto" and self._better_native():
                kernel.for_gpu = functools.partial(self._twin, typed, known, kernel.type)
                kernel.engine += "; on a GPU it is compiled if it can be"
            return kernel

        return build

    def _twin(self, typed: Function, known: tuple[Tree, ...], type_: FunctionType) -> Kernel | None:
        """Only compiled clients run side by side, which on a GPU outweighs any kernel's speed."""
        with contextlib.suppress(Exception):  # the native engine has run this code already
            kernel = self._in_jax(typed, known)
            return kernel if kernel.type == type_ else None
        return None

    def _for(self, data: Any) -> Any:
        """JAX code has datasets of its own kinds."""
        return self._compiled if isinstance(data, TracedDataset | EagerDataset) else super()

    @_without_garbage_collection()
    def _in_jax(self, typed: Function, known: tuple[Tree, ...]) -> Kernel:
        native = functools.partial(self.python_kernel, typed, known)
        kernel = CompiledKernel(copy.copy(typed), native)
        if kernel.obstacle:
            raise NotCompiled(kernel.obstacle)
        kernel.engine = "compiled, as its exported graph runs in JAX and agrees with PyTorch"
        return kernel

    def _choose(self, compiled: Callable[[], Any], native: Callable[[], Any]) -> Any:
        if not (reason := self._better_native()):
            try:
                return compiled()
            except Exception as error:  # a fault of the user's is raised again by the other engine
                said = str(error).partition("\n")[0]
                reason = said if isinstance(error, NotCompiled) else f"JAX cannot trace it: {said}"
        kernel = native()
        if self.engine == "compiled":
            raise InputError(
                f'This cannot be compiled, as {reason}. Pass engine="auto" or "native".'
            )
        kernel.engine = f"native, as {reason}"
        return kernel

    def _better_native(self) -> str | None:
        if self.engine != "auto":
            return "that was asked for" if self.engine == "native" else None
        census = self.census[True]
        if private.CAN_INTERCEPT and census.speed_up() < _WORTHWHILE:
            return f"its time goes to {census.largest()}, which compiling would not speed up"
        return None
