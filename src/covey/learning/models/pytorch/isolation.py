"""Keeps clients that run side by side out of PyTorch's global state: its default random
generator, and its number of threads."""

import contextlib
import enum
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from covey.learning.models.pytorch import private

_GLOBALS = threading.RLock()
_this_thread = threading.local()


def use_one_thread() -> None:
    """Makes PyTorch single-threaded on a runtime's worker, since the workers fill the cores."""
    if vars(_this_thread) or not threading.current_thread().name.startswith("covey-worker"):
        return
    with _GLOBALS:
        default = torch.get_num_threads()
        torch.set_num_threads(1)
        # That also set the default for threads to come, which another thread can put back.
        other = threading.Thread(target=torch.set_num_threads, args=(default,))
        other.start()
        other.join()
    _this_thread.is_set = True


class Draws(enum.Enum):
    """Where a model draws random numbers."""

    NEVER = enum.auto()
    FORWARD = enum.auto()
    THIS_THREAD = enum.auto()  # a user's own training code
    ANYWHERE = enum.auto()  # activation checkpoints rewind the default generator, and draw again


class Stream:
    """One client's random numbers. Training runs in `step`, and each forward pass also in
    `forward`. Only a model that draws outside its forward pass makes the workers take turns."""

    def __init__(self, draws: Draws, words: Any, device: str = "cpu") -> None:
        self._on_gpu = device != "cpu"
        takes_turns = self._on_gpu or not (private.CAN_INTERCEPT or draws is Draws.NEVER)
        self._draws = Draws.ANYWHERE if takes_turns else draws
        if self._draws is not Draws.NEVER:
            seed = np.random.SeedSequence(words).generate_state(1, np.uint64)
            self._generator = torch.Generator().manual_seed(int(seed[0]))
            self._seen = self._generator.get_state()

    def step(self) -> Any:
        if self._on_gpu:
            return _on_gpu(self._generator)
        if self._draws is Draws.ANYWHERE:
            return _as_default(self._generator)
        own = self._draws is Draws.THIS_THREAD
        return _DrawingFrom(self._generator) if own else contextlib.nullcontext()

    def forward(self) -> Any:
        forward = self._draws is Draws.FORWARD
        return _DrawingFrom(self._generator) if forward else contextlib.nullcontext()

    def advanced(self) -> bool:
        """Whether anything was drawn since the last call."""
        before, self._seen = self._seen, self._generator.get_state()
        return not torch.equal(before, self._seen)


class _DrawingFrom(private.Interceptor):
    """Gives `generator` to the random operators on this thread that have none of their own."""

    def __init__(self, generator: Any) -> None:
        super().__init__()
        self.generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator"):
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
    with _GLOBALS:
        before = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(before)
