"""Federated k-means: Lloyd's algorithm (1982), or Sculley's "Web-Scale K-Means Clustering" (2010)
with a cohort as the mini-batch.

Each client assigns its points to the nearest centroids, and sends a count and a sum for each. The
server moves every centroid to the mean of its points.
"""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey import (
    CLIENTS,
    SERVER,
    Dataset,
    FederatedType,
    FederatedTypeError,
    InputError,
    SequenceType,
    StructType,
    TensorType,
    federated_broadcast,
    federated_computation,
    federated_map,
    federated_sum,
    federated_value,
    to_type,
)
from covey.learning.kit import LearningProcess


class RoundOutput(NamedTuple):
    state: Any
    metrics: Any


class Clusters(NamedTuple):
    """`counts` are the numbers of points that the centroids are the means of."""

    centroids: Any
    counts: Any


def build_fed_kmeans(
    initial_centroids: Any, *, input_spec: Any = None, running_mean: bool = False
) -> LearningProcess:
    """Builds k-means from a k-by-d array, whose rows are the process's weights.

    A batch is `float32[?,d]`, or else an `input_spec` that has those points as its field `x`. A
    centroid becomes the mean of its points in this round, or with `running_mean` in all rounds so
    far, which suits small cohorts. One without points stays. The loss is the mean squared distance
    to the nearest centroid, before the round.
    """
    first = _start(initial_centroids)
    points = TensorType(np.float32, (None, first.centroids.shape[1]))
    batch_type = points if input_spec is None else to_type(input_spec)
    named = isinstance(batch_type, StructType) and "x" in batch_type.names
    if (batch_type["x"] if isinstance(batch_type, StructType) and named else batch_type) != points:
        raise FederatedTypeError(
            f"These centroids need batches that are {points} or have it as x, not {batch_type}."
        )

    def assign(centroids: jax.Array, data: Dataset) -> Any:
        def add_batch(totals: Any, batch: Any, mask: jax.Array) -> Any:
            x = batch["x"] if named else batch
            distances = jnp.square(x[:, None] - centroids).sum(-1)
            member = (distances.argmin(1)[:, None] == jnp.arange(len(centroids))) & mask[:, None]
            # Sums of offsets, since sums of points far from the origin would lose their digits.
            offsets = member.T.astype(x.dtype) @ (x - centroids[distances.argmin(1)])
            found = member.sum(0, dtype=jnp.int32), offsets, distances.min(1).sum(where=mask)
            return jax.tree.map(jnp.add, totals, found)

        nothing = jnp.zeros(len(centroids), jnp.int32), jnp.zeros_like(centroids), jnp.float32(0)
        totals = data.reduce_padded(nothing, add_batch)
        finite = jnp.isfinite(totals[1]).all() & jnp.isfinite(totals[2])
        return *jax.lax.cond(finite, lambda: totals, lambda: nothing), (~finite).astype(jnp.int32)

    def move(
        old: Clusters, sizes: jax.Array, offsets: jax.Array, squares: jax.Array, rejected: jax.Array
    ) -> Any:
        counts = sizes + (old.counts if running_mean else jnp.zeros_like(old.counts))
        new = Clusters(old.centroids + offsets / jnp.maximum(counts, 1)[:, None], counts)
        examples = sizes.sum()
        train = {"loss": squares / examples, "num_examples": examples}
        metrics = {"train": train, "rejected": rejected, "skipped": examples == 0}
        return jax.lax.cond(examples > 0, lambda: new, lambda: old), metrics

    initialize = federated_computation(lambda: federated_value(first, SERVER))
    data_type = FederatedType(SequenceType(batch_type), CLIENTS)

    @federated_computation(initialize.type_signature.result, data_type)
    def fed_kmeans(state: Any, data: Any) -> RoundOutput:
        totals = federated_sum(federated_map(assign, (federated_broadcast(state.centroids), data)))
        return RoundOutput(*federated_map(move, (state, *totals)))

    def with_centroids(state: Clusters, centroids: Any) -> Clusters:
        if np.shape(centroids) != state.centroids.shape:
            shapes = f"{state.centroids.shape}, not {np.shape(centroids)}"
            raise InputError(f"Expected centroids of shape {shapes}.")
        return _start(centroids)

    return LearningProcess(
        initialize,
        fed_kmeans,
        weights_of=lambda state: state.centroids,
        with_weights=with_centroids,
        describe=lambda: {
            "algorithm": "fed_kmeans",
            "batch": str(batch_type),
            "initial weights": f"{zlib.crc32(first.centroids.tobytes()):08x}",
            "running mean": running_mean,
        },
        unprotected=["the number and the sum of the points in each cluster, and the loss"],
    )


def _start(centroids: Any) -> Clusters:
    array = np.array(centroids, np.float32)
    if array.ndim != 2 or not array.size or not np.isfinite(array).all():
        raise InputError(
            "The centroids must be finite numbers with one row for each cluster, but their shape "
            f"is {array.shape}."
        )
    return Clusters(array, np.zeros(len(array), np.float32))
