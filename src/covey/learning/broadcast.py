"""A broadcast that sends fewer bytes."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from covey.core.checks import check_integer
from covey.core.errors import InputError
from covey.core.operators import federated_broadcast, federated_map, federated_value, federated_zip
from covey.core.representation import structs
from covey.core.representation.values import type_of
from covey.core.tracing import Value, federated_computation
from covey.core.types import SERVER, FederatedType, unplaced
from covey.templates import MeasuredProcess, MeasuredProcessOutput


def quantized_broadcast(weights: Any, *, bits: int = 8) -> MeasuredProcess:
    """A `broadcast_process` for values shaped like `weights`.

    It rounds each float tensor to `2**bits` even levels between its least and greatest value, in
    one byte for each, or two above 8 bits. It measures the "bytes" that a client receives, and
    the "max_error" of any weight.
    """
    if check_integer("The number of bits", bits, least=1) > 16:
        raise InputError(f"The number of bits must be at most 16, not {bits}.")
    type_, top = type_of(weights), 2**bits - 1

    def quantize(leaf: Any) -> tuple[Any, ...]:
        if not jnp.issubdtype(leaf.dtype, jnp.floating) or leaf.size <= 2:
            return (leaf,)
        wide = leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32))
        least, step = wide.min(), (wide.max() - wide.min()) / top
        levels = jnp.round((wide - least) / jnp.where(step > 0, step, 1))
        return jnp.clip(levels, 0, top).astype(np.min_scalar_type(top)), least, step

    def restore(codes: Any) -> Any:
        values = (code[0] * code[2] + code[1] if code[1:] else code[0] for code in codes)
        pairs = zip(values, type_.tensors, strict=True)
        return structs.build((value.astype(tensor.dtype) for value, tensor in pairs), type_)

    def compress(weights: Any) -> Any:
        exact = structs.leaves_of(weights, type_)
        codes = [quantize(leaf) for leaf in exact]
        pairs = zip(exact, structs.leaves_of(restore(codes), type_), codes, strict=True)
        errors = [jnp.abs(a - b).max() for a, b, code in pairs if code[1:]]
        return codes, jnp.array(errors, jnp.float32).max(initial=0)

    @federated_computation
    def initialize() -> Value:
        return federated_value((), SERVER)

    @federated_computation(initialize.type_signature.result, FederatedType(type_, SERVER))
    def send(state: Value, weights: Value) -> MeasuredProcessOutput:
        codes, error = federated_map(compress, weights)
        size = federated_value(np.int64(unplaced(codes.type_signature).nbytes or 0), SERVER)
        received = federated_map(restore, federated_broadcast(codes))
        measurements = federated_zip({"bytes": size, "max_error": error})
        return MeasuredProcessOutput(state, received, measurements)

    return MeasuredProcess(initialize, send)
