"""Finds out what a PyTorch module does, by running a copy of it on a made-up batch."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

from covey.core.errors import InputError
from covey.core.types import Type
from covey.core.user_code.draws import SeededDraws, generators_in, global_position
from covey.learning.metrics.sums import summed
from covey.learning.models.base import (
    ModelWeights,
    Parts,
)
from covey.learning.models.batches import TRIAL_ROWS, example_batch, trial_batch
from covey.learning.models.pytorch import borrowing
from covey.learning.models.pytorch.attributes import Attributes
from covey.learning.models.pytorch.costs import Census
from covey.learning.models.pytorch.isolation import Draws, Stream
from covey.learning.models.pytorch.objective import (
    Objective,
    backward_nodes,
    require_own_weights,
)
from covey.learning.models.pytorch.replicas import (
    Replica,
    Replicas,
    tensors,
    tensors_of,
    to_numpy,
)
from covey.learning.trees import Tree


class Trial:
    """Has the module's `weights`, the names of its buffers, and metrics of zero. For training and
    for evaluation, it has where the module `draws` random numbers and a `census` of its operators.
    `generators` are those outside PyTorch that it may draw from, or None if it draws from none.

    The tensors in `base` are read in place."""

    def __init__(
        self,
        module: torch.nn.Module,
        objective: Objective,
        input_spec: Type,
        base: Mapping[str, torch.Tensor],
        originals: list[torch.nn.Parameter],
    ) -> None:
        self._input_spec, self._originals = input_spec, originals
        self.weights = weights = ModelWeights({}, {})
        for name, tensor in tensors_of(module).items():
            array = to_numpy(tensor)
            part = weights.trainable if tensor.requires_grad else weights.non_trainable
            part[name] = array if name in base else array.copy()
        rest = {name: x for name, x in weights.non_trainable.items() if name not in base}
        parts = Parts(weights.trainable, rest, {name: weights.non_trainable[name] for name in base})
        replica = Replicas(module, objective, shared=base).new()
        generators, names_random = generators_in((module, objective))
        own = set(map(id, Attributes((module, objective.loss), ()).generators))
        generators = [generator for generator in generators if id(generator) not in own]
        self.generators = generators if generators or names_random else None
        self.draws: dict[bool, Draws] = {}
        self.draws_outside, self.census = False, dict[bool, Census]()
        self.convolves = any(isinstance(each, torch.nn.Conv2d) for each in module.modules())
        with borrowing.ReadOnly(base.values()) if base else contextlib.nullcontext():
            self._try_once(replica, parts, False)
            first = self._try_once(replica, parts, True)
            versions = replica.versions()
            again = self._try_once(replica, parts, True, versions)
        if not np.allclose(first["loss"], again["loss"], rtol=1e-5, equal_nan=True):
            raise InputError(
                "The same batch gave another loss the second time, so the module or the loss has a "
                "state that all clients would share: a global, a class's attribute, a closure's "
                "variable, or a generator without a seed. Make it an attribute of the module or of "
                "a loss object, which starts anew for each client, or a buffer, which lasts."
            )
        self.no_metrics = jax.tree.map(np.zeros_like, first)
        self.buffer_names = replica.changed(weights.non_trainable, versions)
        for name in self.buffer_names & base.keys():
            weights.non_trainable[name] = weights.non_trainable[name].copy()

    def _try_once(
        self, replica: Replica, parts: Parts, training: bool, versions: dict[str, Any] | None = None
    ) -> Tree:
        """Gives the batch's metrics, and fills in the `versions` that the weights had before."""
        replica.set_mode(training)
        replica.load(parts)
        replica.reseed([0])
        if versions is not None:
            versions.update(replica.versions())
        batch = tensors(example_batch(self._input_spec), self._input_spec)
        seeded = SeededDraws([0], [torch.default_generator, *(self.generators or ())])
        census = self.census[training] = Census(TRIAL_ROWS)
        with torch.set_grad_enabled(training), seeded, census.counting():
            position, first = global_position(), torch.get_rng_state()
            loss, _, statistics = replica.objective(replica.module, batch)
            second, drawn = torch.get_rng_state(), census.draws
            draws = Draws.NEVER if torch.equal(first, second) else Draws.FORWARD
            if loss.requires_grad:
                require_own_weights(loss, self._originals)
                kinds = {type(node).__name__ for node in backward_nodes(loss)}
                self.convolves |= "ConvolutionBackward0" in kinds
                loss.backward()
                replica.forget_gradients()
            # An activation checkpoint puts the generator back after its own draws.
            recomputes = draws is Draws.FORWARD and census.draws > drawn
            drew_again = recomputes or not torch.equal(second, torch.get_rng_state())
            self.draws[training] = Draws.ANYWHERE if drew_again else draws
            if global_position() != position:
                self.generators, self.draws_outside = self.generators or [], True
        return summed(statistics)

    def suits_channels_last(self, replicas: Replicas, parts: Parts) -> bool:
        """A layout shows only to code that takes a `view`, which fails, or that reads strides."""
        if not self.convolves:
            return False
        batch, losses = tensors(trial_batch(self._input_spec), self._input_spec), []
        for channels_last, training in itertools.product((False, True), repeat=2):
            replica = replicas.new(channels_last)
            replica.set_mode(training)
            replica.load(parts)
            replica.reseed([0])
            stream = Stream(Draws.ANYWHERE, [0], outside=self.generators)
            try:
                with torch.set_grad_enabled(training), stream.step():
                    loss = replica.objective(replica.module, batch).loss
                    if loss.requires_grad:
                        loss.backward()
                    else:
                        losses.append(loss.item())
            except (RuntimeError, ValueError, IndexError):
                return False
        return bool(np.allclose(losses[: len(losses) // 2], losses[len(losses) // 2 :], 1e-4))
