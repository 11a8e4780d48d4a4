"""All that covey takes from PyTorch's private names. One that is renamed costs only a feature."""

import importlib
from typing import Any

import torch

from covey.core.errors import warn


def _dispatch_module() -> Any:
    try:
        module = importlib.import_module("torch.utils._python_dispatch")
    except ImportError:
        return None
    has_modes = all(hasattr(module, n) for n in ("TorchDispatchMode", "_push_mode", "_pop_mode"))
    return module if has_modes and hasattr(torch.ops.aten.add.Tensor, "_schema") else None


_dispatch = _dispatch_module()
_TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
_HAS_TENSOR_HOOKS = all(hasattr(torch.Tensor, name) for name in _TENSOR_HOOKS)

# Without it nothing is compiled, and clients that draw random numbers take turns.
CAN_INTERCEPT = _dispatch is not None
_Mode: Any = _dispatch.TorchDispatchMode if CAN_INTERCEPT else object


class Interceptor(_Mode):
    """Within it, this thread's operators go to `__torch_dispatch__`. Needs `CAN_INTERCEPT`."""

    # The inherited pair also saves and restores global flags, which threads would mix up.
    def __enter__(self) -> None:
        _dispatch._push_mode(self)

    def __exit__(self, *_: Any) -> None:
        _dispatch._pop_mode()


def schema(operator: Any) -> Any:
    """An ATen operator's arguments and results, or None for anything else."""
    return getattr(operator, "_schema", None)


def version(tensor: torch.Tensor) -> int:
    """A number that grows with each write. Where it stays 0, only the contents show a change."""
    return getattr(tensor, "_version", 0)


def gradient_hooks(parameter: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks that run before a gradient is accumulated, and those that run after."""
    if not _HAS_TENSOR_HOOKS:
        warn(f"covey cannot copy hooks on parameters in PyTorch {torch.__version__}. None run.")
        return [], []
    before, after = (getattr(parameter, name) or {} for name in _TENSOR_HOOKS)
    return list(before.values()), list(after.values())


def only_counts(step: Any) -> bool:
    """Whether an optimiser's `step` is its class's, in the wrapper that a scheduler puts on it."""
    is_wrapper = getattr(step, "_wrapped_by_lr_sched", False)
    return is_wrapper and step.__module__.startswith("torch.optim")


def may_have_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(getattr(optimizer, name, True) for name in _STEP_HOOKS)
