"""A large frozen base is read where the user's module has it, since a copy would double it."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import torch

from covey.core.errors import InputError
from covey.core.user_code.reach import ARRAY_BYTES, checksum
from covey.learning.models.pytorch import private
from covey.learning.models.pytorch.replicas import to_numpy


def base_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The frozen parameters, if they are worth borrowing."""
    frozen = {name: p for name, p in module.named_parameters() if not p.requires_grad}
    is_large = sum(parameter.nbytes for parameter in frozen.values()) > ARRAY_BYTES
    return frozen if is_large and private.CAN_INTERCEPT else {}


class Written(Exception):
    """The module writes to a frozen parameter, as a moving average of the weights does."""


class ReadOnly(private.Interceptor):
    """Raises `Written` in place of a write to one of these tensors."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._spans = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, argument in enumerate(private.schema(func).arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[position] if position < len(args) else kwargs.get(argument.name)
                if any(map(self._is_borrowed, jax.tree.leaves(given))):
                    raise Written
        return func(*args, **kwargs)

    def _is_borrowed(self, tensor: torch.Tensor) -> bool:
        is_dense = tensor.layout == torch.strided
        return is_dense and any(start <= tensor.data_ptr() < stop for start, stop in self._spans)


class Unchanged:
    """Called before each round, it refuses a base that the user has written to since."""

    def __init__(self, base: Mapping[str, torch.Tensor]) -> None:
        self._base = {name: tensor.detach() for name, tensor in base.items()}
        self._marks = self._current()

    def __call__(self) -> None:
        marks = self._current()
        if changed := [name for name, mark in marks.items() if mark != self._marks[name]]:
            raise InputError(
                f"The module's frozen weight {changed[0]} was changed after from_torch, which "
                "reads a large base in place. Call from_torch again, and merge adapters into a "
                "copy of the module."
            )

    def _current(self) -> dict[str, tuple[int, int]]:
        """A write through `.data` shows only in the values, of which this reads a sample."""
        return {
            name: (private.version(tensor), checksum(to_numpy(tensor), whole=False))
            for name, tensor in self._base.items()
        }
