"""Estimates which engine takes a step sooner, from the operators of a trial step.

The choice follows from the module alone, and never from a timing, so a run repeats anywhere.
"""

import collections
import contextlib
import math
from typing import Any

import jax
import torch

from covey.learning.models.pytorch import private

_ROWS = 32  # in a usual batch

# Nanoseconds on one of two busy cores, natively and compiled, for each unit of a kind of work.
# Compiling saves the calls, and the Python around each step. PyTorch has the better kernels for
# LSTMs, and for convolutions with many channels, with groups, or with strides.
_COSTS = {
    "steps": (2_000_000, 0),
    "calls": (45_000, 3_000),
    "elements": (0.7, 0.6),
    "products": (0.04, 0.04),
    "convolutions": (0.025, 0.022),
    "convolutions of many channels": (0.018, 0.027),
    "strided convolutions": (0.025, 0.08),
    "convolutions of few channels": (0.12, 0.13),
    "grouped convolutions": (0.7, 1.8),
    "LSTM products": (0.033, 0.041),
    "attention": (0.06, 0.1),
}
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # the position of the left operand


class Census(private.Interceptor):
    """Counts the `work` of the operators within `counting`, on a batch of `rows`, and the random
    `draws` among them. The unit of the products and convolutions is a multiplication."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.work, self.draws, self._rows = collections.Counter(steps=1), 0, rows

    def counting(self) -> Any:
        return self if private.CAN_INTERCEPT else contextlib.nullcontext()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        self.draws += torch.Tag.nondeterministic_seeded in func.tags
        self.work["calls"] += 1
        outputs = [each for each in jax.tree.leaves(result) if torch.is_tensor(each)]
        if outputs and not func.is_view:
            kind, amount = _arithmetic(name, args, outputs)
            self.work[kind] += amount * _ROWS // self._rows
        return result

    def speed_up(self) -> float:
        """The native engine's time for a step, over the compiled engine's."""
        native, compiled = (
            sum(amount * _COSTS[kind][engine] for kind, amount in self.work.items())
            for engine in (0, 1)
        )
        return native / compiled if compiled else 1.0

    def largest(self) -> str:
        """The kind of work that would take the compiled engine the longest."""
        return max(_COSTS, key=lambda kind: self.work[kind] * _COSTS[kind][1])


def _arithmetic(name: str, args: Any, outputs: list[torch.Tensor]) -> tuple[str, int]:
    if name in _PRODUCTS:
        return "products", outputs[0].numel() * args[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        return _convolution(outputs[0], args[0], args[1], args[3], args[6], args[8])
    if name == "convolution_backward":
        kind, amount = _convolution(args[0], args[1], args[2], args[4], args[7], args[9])
        return kind, amount * sum(args[10][:2])
    if name.startswith("mkldnn_rnn_layer"):
        each_step = args[1].numel() + args[2].numel()
        passes = 2 if name.endswith("backward") else 1
        return "LSTM products", passes * each_step * math.prod(args[0].shape[:-1])
    if name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("backward")
        query, key = args[1:3] if is_backward else args[:2]
        return "attention", (5 if is_backward else 2) * query.numel() * key.shape[-2]
    if name.startswith("embedding_dense_backward"):  # its result is as large as the table
        return "elements", args[0].numel()
    return "elements", outputs[0].numel()


def _convolution(
    output: Any, x: Any, weight: Any, strides: list[int], transposed: bool, groups: int
) -> tuple[str, int]:
    if groups > 1:
        kind = "grouped convolutions"
    elif min(weight.shape[:2]) < 16:
        kind = "convolutions of few channels"
    elif max(strides) > 1:
        kind = "strided convolutions"
    else:
        kind = "convolutions" if min(weight.shape[:2]) < 128 else "convolutions of many channels"
    return kind, (x if transposed else output).numel() * math.prod(weight.shape[1:])
