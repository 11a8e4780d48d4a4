"""Keeps clients that run side by side out of PyTorch's global state: the default random
generators, and its number of threads."""

import contextlib
import contextvars
import enum
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from covey.core.user_code.draws import TURNS, SeededDraws, in_a_turn
from covey.learning.models.pytorch import private

_this_thread = threading.local()
_SHARED = "covey-pytorch"
_shared_thread = ThreadPoolExecutor(1, _SHARED)


def use_one_thread() -> None:
    """Makes PyTorch single-threaded on a runtime's worker, since the workers fill the cores."""
    if vars(_this_thread) or not threading.current_thread().name.startswith("covey-worker"):
        return
    with TURNS:
        default = torch.get_num_threads()
        torch.set_num_threads(1)
        # That also set the default for threads to come, which another thread can put back.
        other = threading.Thread(target=torch.set_num_threads, args=(default,))
        other.start()
        other.join()
    _this_thread.is_set = True


def in_turn(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it on the one thread that large models share, with all of PyTorch's threads. Side by
    side, each worker would hold a step's activations, and its allocator would keep that memory."""
    if threading.current_thread().name.startswith(_SHARED):
        return function(*arguments)
    return _shared_thread.submit(contextvars.copy_context().run, function, *arguments).result()


class Draws(enum.Enum):
    """Where a model draws random numbers."""

    NEVER = enum.auto()
    FORWARD = enum.auto()
    THIS_THREAD = enum.auto()  # a user's own training code
    ANYWHERE = enum.auto()  # activation checkpoints rewind the default generator, and draw again


class Stream:
    """One client's random numbers. Training runs in `step`, and each forward pass also in
    `forward`. Only a model that draws outside its forward pass makes the workers take turns.

    `outside` says that the code also draws from Python's or NumPy's global generator, or from
    those that it lists.
    """

    def __init__(
        self, draws: Draws, words: Any, device: str = "cpu", outside: list[Any] | None = None
    ) -> None:
        self._on_gpu = device != "cpu"
        takes_turns = self._on_gpu or not (private.CAN_INTERCEPT or draws is Draws.NEVER)
        self._draws = Draws.ANYWHERE if takes_turns else draws
        self._outside = contextlib.nullcontext() if outside is None else SeededDraws(words, outside)
        if self._draws is not Draws.NEVER:
            seed = np.random.SeedSequence(words).generate_state(1, np.uint64)
            self._generator = torch.Generator().manual_seed(int(seed[0]))

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if self._draws in (Draws.NEVER, Draws.FORWARD):
            yield
            return
        seeded: Any = _as_default if self._draws is Draws.ANYWHERE else _DrawingFrom
        with self._outside, (_on_gpu if self._on_gpu else seeded)(self._generator):
            yield

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with self._outside:
            if self._draws is not Draws.FORWARD:
                yield
            elif TURNS.acquire(blocking=False):  # the same numbers, without Python at each operator
                try:
                    with _as_default(self._generator):
                        yield
                finally:
                    TURNS.release()
            else:
                with _DrawingFrom(self._generator):
                    yield


class _DrawingFrom(private.Interceptor):
    """Gives `generator` to the random operators on this thread that have none of their own."""

    def __init__(self, generator: Any) -> None:
        super().__init__()
        self.generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_seeded = kwargs.get("generator") or in_a_turn()
        if is_seeded or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        arguments = private.schema(func).arguments
        if any(each.name == "generator" and each.kwarg_only for each in arguments):
            return func(*args, **kwargs | {"generator": self.generator})
        with _as_default(self.generator):
            return func(*args, **kwargs)


@contextlib.contextmanager
def _on_gpu(generator: Any) -> Iterator[None]:
    """By its defaults, cuDNN would round float32 to TF32, and add in any order."""
    with (
        _as_default(generator),
        torch.random.fork_rng([torch.cuda.current_device()]),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        torch.cuda.manual_seed(generator.initial_seed())
        yield


@contextlib.contextmanager
def _as_default(generator: Any) -> Iterator[None]:
    with TURNS:
        before = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(before)
