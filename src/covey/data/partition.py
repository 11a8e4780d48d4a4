"""Partitions one dataset among simulated clients. Every row goes to exactly one."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.core.checks import check_instance, check_integer, check_number
from covey.core.datasets import from_pytorch
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, InputTypeError
from covey.core.representation import structs
from covey.data.client_data import ClientData
from covey.data.in_memory import InMemory, rows_of


def partition_iid(data: Any, num_clients: int, *, seed: int = 0) -> ClientData:
    """Random shares whose sizes differ by at most one.

    `data` is a `Dataset` of rows, columns as `Dataset.from_tensor_slices` takes them, or
    PyTorch's `Dataset`, which stays lazy; the label of its pairs is `label=1`. In all
    partitions the clients are called "0", "1" and so on, and their rows are shuffled.
    """
    rows, rng = _prepare(data, num_clients, 1, seed)
    return _deal(rows, rng.permutation(len(rows)) % num_clients, rng)


def partition_skewed(
    data: Any, num_clients: int, *, sigma: float = 1.0, min_size: int = 1, seed: int = 0
) -> ClientData:
    """Random shares of `min_size` rows plus a log-normal number, all equal if `sigma` is 0."""
    sigma = check_number("sigma", sigma, "[0, inf)")
    rows, rng = _prepare(data, num_clients, min_size, seed)
    weights = _normalised(sigma * rng.standard_normal(num_clients))
    sizes = min_size + _apportion(len(rows) - min_size * num_clients, weights, rng)
    return _deal(rows, rng.permutation(np.repeat(np.arange(num_clients), sizes)), rng)


def partition_dirichlet(
    data: Any, num_clients: int, *, label: str | int, alpha: float, min_size: int = 1, seed: int = 0
) -> ClientData:
    """Splits each label's rows among the clients in proportions drawn from Dirichlet(`alpha`).

    A small `alpha` gives each label to few clients. A client left below `min_size` then takes
    rows from the largest holding of one label by one client, which keeps its labels few. Drawing
    again until all are large enough, as is often done, never ends for a small `alpha`.
    """
    alpha = check_number("alpha", alpha)
    rows, rng = _prepare(data, num_clients, min_size, seed)
    labels = _label_numbers(rows, label)
    totals = np.bincount(labels)
    counts = np.stack([_apportion(n, _dirichlet(alpha, num_clients, rng), rng) for n in totals], 1)
    _fill_up(counts, min_size)
    owners = np.repeat(np.tile(np.arange(num_clients), len(totals)), counts.T.ravel())
    return _deal(rows, _by_label(labels, owners, rng), rng)


def partition_shards(
    data: Any, num_clients: int, *, label: str | int, shards_per_client: int = 2, seed: int = 0
) -> ClientData:
    """Sorts the rows by label, cuts them into equal shards, and gives each client some at random.

    This is the pathological split of McMahan et al. (2017).
    """
    each = check_integer("The number of shards per client", shards_per_client, least=1)
    rows, rng = _prepare(data, num_clients, each, seed)
    shards = np.arange(len(rows)) * (num_clients * each) // len(rows)
    owners = (rng.permutation(num_clients * each) // each)[shards]
    return _deal(rows, _by_label(_label_numbers(rows, label), owners, rng), rng)


def partition_like(
    data: Any, clients: ClientData, *, label: str | int | None = None, seed: int = 0
) -> ClientData:
    """Deals other rows, such as a test set, to the same `clients`: each gets the share of each
    `label` that it has already, or without a label, the share of all rows.

    A label that no client has is dealt out by the clients' sizes. A client may get no row.
    """
    rows, rng = _prepare(data, 1, 1, seed)
    check_instance("clients", clients, ClientData, "a ClientData, such as a partition")
    own = [each if each.batch_size is None else each.unbatch() for each in clients.datasets()]
    if not (sizes := np.array([len(each) for each in own])).any():
        raise InputError("These clients have no rows, so they have no shares to copy.")
    labels, counts = np.zeros(len(rows), np.intp), sizes[None]
    if label is not None:
        theirs = [_labels(each, label) for each in own if len(each)]
        mine = _labels(rows, label)
        if (mine.dtype.kind in "biuf") != (theirs[0].dtype.kind in "biuf"):
            raise InputError(
                f"{label!r} is text on one side and a number on the other. Convert one."
            )
        numbers = np.unique(np.concatenate([mine, *theirs]), return_inverse=True)[1]
        labels, counts = numbers[: len(rows)], np.zeros((numbers.max() + 1, len(own)), np.intp)
        np.add.at(counts, (numbers[len(rows) :], np.repeat(np.arange(len(own)), sizes)), 1)
    shares = [each / each.sum() if each.any() else sizes / sizes.sum() for each in counts]
    dealt = [_apportion(n, each, rng) for n, each in zip(np.bincount(labels), shares, strict=False)]
    owners = np.concatenate([np.repeat(np.arange(len(own)), each) for each in dealt])
    return _deal(rows, _by_label(labels, owners, rng), rng, clients.client_ids)


def _prepare(
    data: Any, num_clients: int, min_size: int, seed: int
) -> tuple[Dataset, np.random.Generator]:
    check_integer("The number of clients", num_clients, least=1)
    check_integer("The minimum size", min_size, least=1)
    if isinstance(data, ClientData):
        raise InputTypeError(
            "This data already has clients. To deal it out anew, pass data.pooled()."
        )
    rows = rows_of(data)
    if len(rows) < num_clients * min_size:
        raise InputError(
            f"{num_clients:,} clients with at least {min_size:,} rows each need "
            f"{num_clients * min_size:,} rows, but there are {len(rows):,}. Ask for fewer."
        )
    return rows, np.random.default_rng(check_integer("The seed", seed))


def _deal(
    rows: Dataset, owners: np.ndarray, rng: np.random.Generator, ids: Sequence[str] = ()
) -> ClientData:
    sizes = np.bincount(owners, minlength=len(ids))
    ids, order = ids or list(map(str, range(len(sizes)))), _grouped(owners, rng)
    if not rows.is_lazy:
        return InMemory.of_rows(ids, rows._table, rows._start + order, sizes)
    shares = dict(zip(ids, np.split(order, np.cumsum(sizes)[:-1]), strict=True))
    return ClientData.from_function(ids, lambda client_id: rows._select(shares[client_id]))


def _grouped(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The positions of the rows, sorted by group and shuffled within each."""
    shuffled = rng.permutation(len(groups))
    return shuffled[np.argsort(groups[shuffled], kind="stable")]


def _by_label(labels: np.ndarray, owners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's owner, given the owners of the rows as sorted by label."""
    result = np.empty_like(owners)
    result[_grouped(labels, rng)] = owners
    return result


def _label_numbers(rows: Dataset, label: str | int) -> np.ndarray:
    return np.unique(_labels(rows, label), return_inverse=True)[1]


def _labels(rows: Dataset, label: str | int) -> np.ndarray:
    names = structs.paths(rows.element_type)
    if str(label) not in names:
        raise InputError(f"There is no field {label!r} in {rows.element_type}.")
    at = names.index(str(label))
    leaf = rows.element_type.tensors[at]
    if leaf.shape not in ((), (1,)):
        raise InputError(f"A label is one value for each row, but {label!r} is {leaf}.")
    if isinstance(rows, from_pytorch.Rows):
        values = rows.column(at).reshape(-1)
    else:
        values = np.asarray(rows._table.columns[at][rows._start : rows._stop]).reshape(-1)
    if values.dtype.kind == "f" and not np.array_equal(values, np.round(values)):
        raise InputError(f"{label!r} has fractions or NaN, so it is no class. Bin it first.")
    return values


def _dirichlet(alpha: float, size: int, rng: np.random.Generator) -> np.ndarray:
    # Gamma(a) is Gamma(a + 1) * U ** (1 / a). For a small a, only its logarithm does not underflow.
    logs = np.log(rng.standard_gamma(alpha + 1, size))
    return _normalised(logs - rng.standard_exponential(size) / max(alpha, 1e-300))


def _normalised(logs: np.ndarray) -> np.ndarray:
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()


def _apportion(total: int, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whole numbers that add up to `total`, each its exact share rounded up or down at random."""
    ends = np.minimum(np.floor(np.cumsum(weights) * total + rng.random()), total).astype(np.int64)
    ends[np.flatnonzero(weights)[-1] :] = total
    return np.diff(ends, prepend=0)


def _fill_up(counts: np.ndarray, min_size: int) -> None:
    """Moves rows until each client has `min_size`. `counts` is by client, then label."""
    sizes = counts.sum(axis=1)
    givers, labels = np.nonzero(counts * (sizes > min_size)[:, None])
    holdings = [(-counts[at], *at) for at in zip(givers, labels, strict=True)]
    heapq.heapify(holdings)
    for taker in np.flatnonzero(sizes < min_size):
        while sizes[taker] < min_size:
            _, giver, label = heapq.heappop(holdings)
            moved = min(min_size - sizes[taker], sizes[giver] - min_size, counts[giver, label])
            for client, change in ((giver, -moved), (taker, moved)):
                counts[client, label] += change
                sizes[client] += change
            if counts[giver, label] and sizes[giver] > min_size:
                heapq.heappush(holdings, (-counts[giver, label], giver, label))
