"""Copies of a PyTorch module, one for each busy worker, which share its frozen weights."""

import contextlib
import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import torch

from covey.core.datasets.from_pytorch import to_numpy
from covey.core.datasets.table import aligned
from covey.core.errors import InputError
from covey.core.kernel import PLATFORM
from covey.core.representation import structs
from covey.core.types import Type
from covey.core.user_code.draws import reseed
from covey.core.user_code.freezing import Holder
from covey.learning.models.base import Parts
from covey.learning.models.pytorch import private
from covey.learning.models.pytorch.attributes import Attributes
from covey.learning.trees import Batch

_SMALL = 1 << 14  # bytes. Aligning a smaller array costs more than copying it.


class Replica:
    """A copy of the module, and of the `objective` if its loss is an object."""

    def __init__(self, module: Any, device: str = "cpu", objective: Any = None) -> None:
        self.module, self.device = module if device == "cpu" else module.to(device), device
        self.objective = objective
        self._frozen: dict[str, torch.Tensor] = {}  # what it points at, or has copied to a GPU
        self.parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._modes = [(layer, layer.training) for layer in module.modules()]
        # A layer may replace a buffer, so tensors are looked up where they live.
        places = {name: name.rpartition(".") for name in tensors_of(module)}
        self._homes = {n: (module.get_submodule(at[0]), at[2]) for n, at in places.items()}
        self._attributes: Attributes | None = None

    def __getitem__(self, name: str) -> Any:
        return getattr(*self._homes[name])

    def set_mode(self, training: bool) -> None:
        """Also undoes what the last client did to plain attributes, such as a counter."""
        if self._attributes:
            self._attributes.restore()
        if training != self.module.training:
            self.module.train(training)
            for layer, was_training in self._modes if training else ():
                layer.training = was_training
            self._attributes = None
        if self._attributes is None:
            state = self.module, self.objective and self.objective.loss
            self._attributes = Attributes(state, tensors_of(self.module).values())

    def restore(self) -> None:
        """Undoes what training code commonly leaves behind."""
        for parameter in self.module.parameters():
            parameter.requires_grad, parameter.grad = False, None
        for parameter in self.parameters.values():
            parameter.requires_grad = True

    def load(self, parts: Parts) -> None:
        for name, array in (*parts.trainable.items(), *parts.buffers.items()):
            self.write(name, array)
        for name, array in parts.frozen.items():
            tensor, known = to_torch(array), self._frozen.get(name)
            if known is None or known.data_ptr() != tensor.data_ptr() or self.device == "cpu":
                self[name].data, self._frozen[name] = tensor.to(self.device), tensor

    def write(self, name: str, array: Any) -> None:
        """Copies go through NumPy, since each of PyTorch's calls hands the GIL to another
        worker."""
        if self.device == "cpu":
            to_numpy(self[name])[...] = array
        else:
            self[name].detach().copy_(to_torch(array))

    def reseed(self, words: Any) -> None:
        """Seeds the generators that the module holds, which are the same in every copy."""
        for number, generator in enumerate(self._attributes.generators if self._attributes else ()):
            reseed(generator, [*words, number])

    def forget_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def changes(self, start: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _final(np.subtract, to_numpy(self[name]), x) for name, x in start.items()}

    def read(self, names: Collection[str]) -> dict[str, Any]:
        return {name: _final(_copy, to_numpy(self[name])) for name in names}

    def versions(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """Marks that differ once a tensor is replaced or written to."""
        chosen = self._homes if names is None else names
        return {name: (id(self[name]), private.version(self[name])) for name in chosen}

    def changed(self, before: Mapping[str, Any], versions: Mapping[str, Any]) -> set[str]:
        """The names of the tensors that changed, and of the other buffers in their layers."""
        found = {
            name
            for name, version in self.versions(before).items()
            if version != versions[name] or not _same(to_numpy(self[name]), before[name])
        }
        layers = {self._homes[name][0] for name in found}
        buffers = (name for name in before if not isinstance(self[name], torch.nn.Parameter))
        return found | {name for name in buffers if self._homes[name][0] in layers}


class Replicas(Holder):
    """The tensors named in `shared` are not copied: each use points them at the given arrays."""

    channels_last = False

    def __init__(self, module: Any, objective: Any, shared: Collection[str]) -> None:
        self._objective = objective
        hollow = {id(t): _hollow(t) for name, t in tensors_of(module).items() if name in shared}
        self._pattern = _copied(module, hollow)
        self._pattern.zero_grad()
        _start_training(self._pattern)
        self._idle: dict[str, list[Replica]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": {}}

    def new(self, channels_last: bool = False, device: str = "cpu") -> Replica:
        module = _copied(self._pattern, {})
        for layer in module.modules() if channels_last else ():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_pre_hook(_channels_last)
            elif isinstance(layer, torch.nn.MaxPool2d | torch.nn.AvgPool2d):
                layer.register_forward_hook(_gradient_channels_last)
        return Replica(module, device, self._objective.for_one_worker())

    @contextlib.contextmanager
    def loaded(self, parts: Parts, training: bool) -> Iterator[Replica]:
        idle = self._idle.setdefault(device := _device(), [])
        try:
            replica = idle.pop()
        except IndexError:
            replica = self.new(self.channels_last, device)
        replica.set_mode(training)
        replica.load(parts)
        before = replica.versions(parts.frozen)
        yield replica
        if moved := [n for n, now in replica.versions(parts.frozen).items() if now != before[n]]:
            raise RuntimeError(
                f"The module changed {moved}, which it left alone on a trial batch and which "
                "therefore count as frozen. Write to a buffer in every training step, and let a "
                "weight that is to be trained require a gradient before from_torch."
            )
        idle.append(replica)


def _device() -> str:
    if PLATFORM.get() == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        raise InputError('PyTorch finds no GPU here. Install its CUDA build, or use device="cpu".')
    return "cuda"


def _channels_last(layer: torch.nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The layout in which a CPU convolves fastest. Later layers keep it, and the weights stay as
    they are, since users' code may take flat views of those. So each call converts the weights,
    which does not pay where they outnumber the inputs."""
    if not given or given[0].ndim != 4:
        return given
    weights = layer.in_channels * layer.out_channels * math.prod(layer.kernel_size) // layer.groups
    if given[0].numel() <= weights:
        return given[0].contiguous(), *given[1:]
    return given[0].to(memory_format=torch.channels_last), *given[1:]


def _gradient_channels_last(_: torch.nn.Module, given: object, result: Any) -> None:
    """A `flatten` sends its gradient back in the usual layout. Pooling would then convert its own,
    which is larger, there and back."""
    last = torch.channels_last
    if (
        torch.is_tensor(result)
        and result.requires_grad
        and result.is_contiguous(memory_format=last)
    ):
        result.register_hook(
            lambda found: found if found is None else found.contiguous(memory_format=last)
        )


def tensors_of(module: Any) -> dict[str, Any]:
    """Parameters and buffers by name. A tied one appears once."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def to_torch(array: Any) -> Any:
    """A tensor on the same memory. If that is read-only, the caller must not write to it."""
    array = np.asarray(array)
    if array.dtype == ml_dtypes.bfloat16:
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    if min(array.strides, default=0) < 0:
        array = array.copy()
    if not array.flags.writeable:  # PyTorch has no read-only tensors, and would warn
        layout = array.__array_interface__
        layout["data"] = (layout["data"][0], False)
        array = np.asarray(SimpleNamespace(__array_interface__=layout, owner=array))
    return torch.from_numpy(array)


def tensors(batch: Batch, type_: Type, device: str = "cpu") -> Batch:
    """A copy that the module may write to. PyTorch wants its labels and indices in 64 bits."""
    wide = (
        x.astype(np.int64 if x.dtype == np.int32 else x.dtype)
        for x in structs.leaves_of(batch, type_)
    )
    columns = map(to_torch, wide)
    return structs.build(columns if device == "cpu" else (x.to(device) for x in columns), type_)


def _final(operation: Callable[..., object], first: np.ndarray, *others: Any) -> np.ndarray:
    """The operation's result, read-only and aligned so that the runtime need not copy it."""
    result = (np.empty if first.nbytes < _SMALL else aligned)(first.shape, first.dtype)
    operation(first, *others, out=result)
    result.flags.writeable = False
    return result


def _copy(array: np.ndarray, out: np.ndarray) -> None:
    out[...] = array


def _copied(module: torch.nn.Module, replaced: dict[int, Any]) -> torch.nn.Module:
    """A deep copy, with what `deepcopy` refuses or drops: the weights that `weight_norm` and
    pruning compute, and the hooks on parameters."""
    held = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(t): t.detach().clone() for t in held if torch.is_tensor(t) and not t.is_leaf}
    twin = copy.deepcopy(module, replaced | computed)
    for old, new in zip(module.parameters(), twin.parameters(), strict=True):
        before, after = private.gradient_hooks(old)
        for hook in before if new.requires_grad else ():
            new.register_hook(hook)
        if after:
            raise InputError(
                "A parameter has a post-accumulate hook, which would act on the original module. "
                "Use register_hook, or do that work in the optimiser."
            )
    return twin


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.ctypes.data == other.ctypes.data or one.tobytes() == other.tobytes()


def _start_training(module: torch.nn.Module) -> None:
    """`module.train()`, but for what the user has put in evaluation mode on purpose: single layers,
    and frozen blocks. A pretrained model is in that mode only because it was loaded so."""
    if not module.training:
        module.train()
        return
    for block in module.modules():
        layers = list(block.modules())
        if block.training or len(layers) == 1 or isinstance(block, torch.nn.MultiheadAttention):
            continue
        is_pretrained = hasattr(block, "from_pretrained") and hasattr(block, "config")
        is_whole = not any(layer.training for layer in layers)
        trains = any(parameter.requires_grad for parameter in block.parameters())
        if is_pretrained or (is_whole and trains and not hasattr(block, "parametrizations")):
            block.train()


def _hollow(tensor: Any) -> Any:
    empty = torch.empty(0, dtype=tensor.dtype)
    return torch.nn.Parameter(empty, False) if isinstance(tensor, torch.nn.Parameter) else empty
