"""The Python state of a module and its loss: plain attributes, and what those hold."""

import collections
import copy
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from covey.core.user_code.draws import is_generator
from covey.core.user_code.freezing import can_copy
from covey.core.user_code.reach import ARRAY_BYTES, ATOMS, Reach, checksum

_CONTAINERS = (dict, list, set, collections.deque)


class Attributes:
    """What `root` holds now, but for the `weights`, so that each client can start from it."""

    def __init__(self, root: Any, weights: Collection[torch.Tensor]) -> None:
        objects = list(Reach(root, _is_state).objects.values())
        held = [each for each in objects if isinstance(each, _CONTAINERS)]
        held += [vars(each) for each in objects if _is_state(each) and hasattr(each, "__dict__")]
        self._containers = [(each, _items(each)) for each in held]
        loaded = set(map(id, weights))
        arrays = (each for each in objects if _is_plain_array(each) and id(each) not in loaded)
        self._arrays = [(each, copy.deepcopy(each)) for each in arrays]
        self.generators = list(filter(is_generator, objects))

    def restore(self) -> None:
        for container, saved in self._containers:
            if (container or saved) and not _holds(container, saved):
                container.clear()
                if isinstance(container, dict):
                    for key, value in saved.items():
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(saved)
        for array, saved in self._arrays:
            if torch.is_tensor(array):
                if not torch.equal(array, saved):
                    array.data = saved.clone()
            elif array.flags.writeable:
                array[...] = saved


def python_state(code: tuple[torch.nn.Module, Any]) -> dict[Any, Any]:
    """The numbers, texts, lengths and arrays that a module and its objective reach, to see whether
    they change any."""
    state = {}
    module, _ = code
    buffers = {id(vars(layer)["_buffers"]) for layer in module.modules()}  # compared by value
    for holder, name, part in Reach(code, can_copy).links:
        if type(part) in ATOMS or isinstance(part, np.generic):
            state[id(holder), name] = repr(part)
        elif isinstance(part, _CONTAINERS):
            state[id(holder), name] = str(len(part))
        elif type(part) is np.ndarray:
            state[id(holder), name] = str(checksum(part, whole=part.nbytes <= ARRAY_BYTES))
        elif type(part) is torch.Tensor and id(holder) not in buffers:
            state[id(holder), name] = str(id(part))  # an exported graph shows only writes in place
    return state


def watched_parts(module: torch.nn.Module, loss: Any) -> dict[str, Any]:
    """The objects in which a user may edit a setting, by name."""
    parts: dict[str, Any] = dict(module.named_modules(prefix="module"))
    parts |= module.named_parameters(prefix="module")
    if isinstance(loss, torch.nn.Module):
        parts |= loss.named_modules(prefix="loss")
    elif hasattr(loss, "__dict__"):
        parts["loss"] = loss
    return parts


def _is_state(value: Any) -> bool:
    """Functions and classes are shared by all copies, so their variables are no client's."""
    if isinstance(value, (torch.nn.Module, tuple, *_CONTAINERS)):
        return True
    is_code = isinstance(value, type) or type(value).__module__ == "builtins"
    return can_copy(value) and not is_code


def _is_plain_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not value.requires_grad
    return type(value) is np.ndarray


def _items(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _holds(container: Any, saved: Any) -> bool:
    if len(container) != len(saved):
        return False
    if isinstance(container, dict) and not _are_same(container.values(), saved.values()):
        return False
    return _are_same(container, saved)


def _are_same(items: Iterable[Any], saved: Iterable[Any]) -> bool:
    return all(map(operator.is_, items, saved))
