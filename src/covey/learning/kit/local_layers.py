"""Layers that each client keeps to itself, as in FedPer and FedBN."""

from fnmatch import fnmatchcase
from typing import NamedTuple

import jax

from covey.core.errors import InputError
from covey.core.representation import structs
from covey.learning.kit.client import ClientResult
from covey.learning.kit.screening import require_shapes
from covey.learning.models.base import Model, Parts
from covey.learning.trees import Array, Tree, Weights, select


class Personal(NamedTuple):
    """A client's own layers, by name. Until it has `trained`, it uses the server's."""

    trained: bool | Array
    trainable: dict[str, Array]
    buffers: dict[str, Array]


class LocalLayers:
    """Divides a model's weights. To the server, its copy of the local layers is frozen."""

    def __init__(self, model: Model, patterns: list[str]) -> None:
        self._model = model
        parts = model.split(model.initial_weights)
        self._trainable = _Division(parts.trainable, patterns)
        self._buffers = _Division(parts.buffers, patterns)
        names = self._trainable.names + self._buffers.names
        for pattern in patterns or [""]:
            if not any(_matches(name, pattern) for name in names):
                raise InputError(f"`local` names {pattern!r}, but the weights are {names}.")
        if len(self._trainable.local) == len(self._trainable.names):
            raise InputError("`local` names every trainable weight. Leave some to be shared.")

    def split(self, weights: Weights) -> Parts:
        """The model's weights as the server holds them."""
        parts = self._model.split(weights)
        trainable, own_trainable = self._trainable.split(parts.trainable)
        buffers, own_buffers = self._buffers.split(parts.buffers)
        own = Personal(False, own_trainable, own_buffers)
        return Parts(trainable, buffers, (own, parts.frozen))

    def join(self, server: Parts) -> Weights:
        return self._model.join(self.whole(server, server.frozen[0]))

    def whole(self, server: Parts, kept: Personal) -> Parts:
        """The model's parts at a client that has `kept`."""
        own, first = kept, server.frozen[0]
        if isinstance(kept.trained, jax.core.Tracer):
            own = select(kept.trained, kept, first)
        elif not kept.trained:
            own = first
        trainable = self._trainable.join(server.trainable, own.trainable)
        return Parts(trainable, self._buffers.join(server.buffers, own.buffers), server.frozen[1])

    def withhold(self, result: ClientResult) -> tuple[Tree, Tree, Personal]:
        """The update and the buffers without the local layers, and those layers to keep."""
        require_shapes("With `local`, a client's update", result.update, result.change)
        buffers, own_buffers = self._buffers.split(result.buffers)
        own = Personal(True, self._trainable.split(result.weights)[1], own_buffers)
        return self._trainable.split(result.update)[0], buffers, own


class _Division:
    """Divides trees like `example` into two dicts by path: the shared leaves and the local."""

    def __init__(self, example: Tree, patterns: list[str]) -> None:
        self.outline = structs.outline(example)
        self.names = structs.paths(self.outline)
        self.local = {name for name in self.names if any(_matches(name, p) for p in patterns)}
        if len(set(self.names)) < len(self.names):
            raise InputError(f"Two weights have the same path among {self.names}. Rename one.")

    def split(self, tree: Tree) -> tuple[dict[str, Array], dict[str, Array]]:
        named = list(zip(self.names, structs.leaves_of(tree, self.outline), strict=True))
        shared = {name: leaf for name, leaf in named if name not in self.local}
        return shared, {name: leaf for name, leaf in named if name in self.local}

    def join(self, shared: dict[str, Array], local: dict[str, Array]) -> Tree:
        return structs.build(map((shared | local).get, self.names), self.outline)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[./]*")
