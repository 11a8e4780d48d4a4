"""Gradient boosting on summed histograms, a layer at a time.

A round is one sum over the clients: of the gradients in each bin of each column, for each node of
the newest layer. The server splits those nodes, and the new leaves correct the prediction at once,
so each layer is a step of boosting (Ponomareva et al., "Compact multi-class boosted trees", 2017).
Gradients are rounded to integers, so that any division of the rows gives the very same trees.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import covey
from covey import CLIENTS, SERVER, FederatedType, SequenceType, TensorType
from covey.core.checks import check_integer
from covey.core.errors import InputError, option
from covey.queries import MOST_NUMBERS, Routine, check_size

Trees = dict[str, np.ndarray]

BINS, MOST_DEPTH = 128, 10  # the first bin of a column is for what is missing
TYPE = {
    "start": "float32[?]",
    "depth": "int32",
    "column": "int32[?]",
    "right": f"uint8[?,{BINS // 8}]",
    "value": "float32[?,2,?]",
    "gain": "float32[?]",
}
_BLOCK = 1 << 16  # so many rows' gradients and curvatures add up within the halves of an int64
_UNIT = {True: 2**14, False: 2**10}  # what stands for 1, for classes and for numbers
_RIDGE, _CATEGORY_RIDGE = 2.0, 10.0
_LEAF = {True: 5, False: 20}  # rows of the greatest curvature, for classes and for numbers


def output(trees: Trees, x: np.ndarray, classes: bool) -> np.ndarray:
    """A logit for each class, or the standardised number, for rows of bins."""
    sums = _Descent(x, trees).advanced(trees).sums.T
    return np.hstack([0 * sums, sums]) if classes and sums.shape[1] == 1 else sums


class _Descent:
    """Rows on their way through the layers: the `node` that each is in, and its values' `sums`."""

    def __init__(self, x: np.ndarray, trees: Trees) -> None:
        self.columns, self.seen = np.ascontiguousarray(x.T), trees
        self.sums = np.repeat(trees["start"][:, None], len(x), 1)
        self.node, self.done, self.width = np.zeros(len(x), np.intp), 0, 1

    def leads_to(self, trees: Trees) -> bool:
        first = {"start": None, "column": self.done, "right": self.done, "value": self.done}
        same = (self.seen[k][:n].tobytes() == trees[k][:n].tobytes() for k, n in first.items())
        return trees["depth"] == self.seen["depth"] and all(same)

    def advanced(self, trees: Trees) -> "_Descent":
        count, cells = len(self.node), self.columns.ravel()
        while self.done < len(trees["column"]):
            layer = slice(self.done, self.done + self.width)
            starts = trees["column"][layer].astype(np.intp) * count
            right = np.unpackbits(trees["right"][layer], bitorder="little")
            values = trees["value"][layer].reshape(2 * self.width, -1).T
            for first in range(0, count, _BLOCK):
                node = self.node[first : first + _BLOCK]
                bins = cells.take(starts.take(node) + np.arange(first, first + len(node)))
                node += node + right.take(node * BINS + bins)
                self.sums[:, first : first + _BLOCK] += values.take(node, 1)
            self.done, self.width = layer.stop, 2 * self.width
            if self.width == 1 << int(trees["depth"]):
                self.node[:], self.width = 0, 1
        self.seen = {name: np.array(array) for name, array in trees.items()}
        return self


@dataclass(frozen=True)
class Gradients(Routine):
    """A round of boosting, which a plan lets run so many `times` for trees of at most this
    `depth`."""

    sends = "Sums of the loss's derivatives in each bin of each column, for each node of a tree"
    learned = ("element", "classes", "nodes", "bins")
    times: int
    depth: int
    element: str = ""
    classes: int = 0
    nodes: int = 1
    bins: int = 1

    def __post_init__(self) -> None:
        check_integer("nodes", self.nodes, 1, 2 ** (min(self.depth, MOST_DEPTH) - 1))
        check_integer("bins", self.bins, 1, BINS)

    @property
    def most_asks(self) -> int:
        return self.times

    def define(self) -> covey.Computation:
        return _histograms(self.element, self.classes, self.nodes, self.bins)


_built = functools.lru_cache(maxsize=32)(Gradients.build)


def _histograms(element: str, classes: int, nodes: int, bins: int) -> covey.Computation:
    row, unit = covey.to_type(element), _UNIT[bool(classes)]
    outputs = classes if check_integer("classes", classes) > 2 else 1
    shape = (outputs, *row.tensors[0].dims, nodes, bins)
    check_size(2, *shape)

    gives = {"sums": TensorType("int64", (2, *shape)), "loss": TensorType("float64", (2,))}

    @covey.python_computation(returns=gives, additive=True)
    def histograms(trees: Trees, rows: covey.Dataset) -> dict[str, np.ndarray]:
        # Otherwise each round would go through all earlier ones. Popping keeps it to one thread.
        memo, cells = rows.memo(), rows.columns()
        descent = memo.pop("trees", None)
        if descent is None or not descent.leads_to(trees):
            descent = _Descent(cells["x"], trees)
        descent.advanced(trees)
        total, loss = np.zeros((2, *shape[:2], nodes * bins), np.int64), 0.0
        for first in range(0, len(rows), _BLOCK):
            block = slice(first, first + _BLOCK)
            slope, curve, losses = _derivatives(descent.sums[:, block], cells["y"][block], classes)
            packed = np.rint(slope * unit).astype(np.int64) << 32
            packed += np.ceil(curve * unit).astype(np.int64)
            sums, starts = np.zeros_like(total[0]), descent.node[block] * bins
            places = np.empty_like(starts)
            for at, column in enumerate(descent.columns[:, block]):
                np.add(starts, column, out=places)
                for totals, terms in zip(sums[:, at], packed, strict=True):
                    np.add.at(totals, places, terms)
            total[0] += sums >> 32
            total[1] += sums & 0xFFFFFFFF
            loss += losses
        memo["trees"] = descent
        return {"sums": total.reshape(2, *shape), "loss": np.array([loss, len(rows)])}

    def boosting_round(trees: Any, data: Any) -> Any:
        sent = covey.federated_broadcast(trees)
        return covey.federated_sum(covey.federated_map(histograms, (sent, data)))

    takes = FederatedType(covey.to_type(TYPE), SERVER), FederatedType(SequenceType(row), CLIENTS)
    return covey.federated_computation(boosting_round, *takes)


def _derivatives(sums: np.ndarray, y: np.ndarray, classes: int) -> tuple[np.ndarray, Any, float]:
    """The loss's first and second derivatives for each output and row, and its total."""
    if not classes:
        errors = sums - y
        return errors.clip(-31, 31), np.float32(1), float(np.square(errors).sum(dtype=float)) / 2
    if classes == 2:
        chance, truth = 0.5 + 0.5 * np.tanh(0.5 * sums), y == 1
        given = np.abs(chance[0] - ~truth)
    else:
        chance, truth = np.exp(sums - sums.max(0)), y == np.arange(classes)[:, None]
        chance /= chance.sum(0)
        given = (chance * truth).sum(0)
    known, loss = y >= 0, -float(np.log(np.maximum(given, 1e-7)).sum(dtype=float))
    return (chance - truth) * known, chance * (1 - chance) * known, loss


@dataclass(frozen=True)
class Boosting:
    """The process. `widths` has each column's number of bins, and `unordered` the positions of
    those that hold categories. No leaf rests on fewer than `least` rows."""

    element: str
    classes: int
    start: Sequence[float]
    widths: Sequence[int]
    unordered: Sequence[int]
    depth: int
    learning_rate: float
    least: int
    gradients = Gradients(times=1, depth=MOST_DEPTH)

    def asking(self, gradients: Gradients) -> "Boosting":
        """With the routine that a plan allows. It is no field, which a resumed run must repeat."""
        vars(self)["gradients"] = gradients
        return self

    def __post_init__(self) -> None:
        if len(self.start) * len(self.widths) * max(self.widths) << self.depth > MOST_NUMBERS:
            raise InputError(
                f"The trees' histograms would have more than {MOST_NUMBERS:,} numbers. Lower "
                f"{option('depth')}, or choose fewer columns with {option('select')}."
            )

    @property
    def settings(self) -> dict[str, Any]:
        return {"algorithm": "boosting", "depth": self.depth, "learning_rate": self.learning_rate}

    def initialize(self) -> Trees:
        return {
            "start": np.array(self.start, np.float32),
            "depth": np.array(self.depth, np.int32),
            "column": np.zeros(0, np.int32),
            "right": np.zeros((0, BINS // 8), np.uint8),
            "value": np.zeros((0, 2, len(self.start)), np.float32),
            "gain": np.zeros(0, np.float32),
        }

    def next(self, trees: Trees, cohort: Any) -> tuple[Trees, dict[str, Any]]:
        nodes = len(trees["column"]) % (2**self.depth - 1) + 1
        learned: Any = {"element": self.element, "classes": self.classes, "bins": max(self.widths)}
        answer = _built(replace(self.gradients, nodes=nodes, **learned))(trees, cohort)
        layer = self._layer(answer["sums"].astype(np.float32) / _UNIT[bool(self.classes)])
        grown = {
            k: np.concatenate([trees[k], new], dtype=trees[k].dtype, casting="same_kind")
            for k, new in layer.items()
        }
        loss, rows = answer["loss"].tolist()
        return trees | grown, {"train": {"loss": loss / rows, "num_examples": int(rows)}}

    def _layer(self, sums: np.ndarray) -> Trees:
        """The best split of each node, from sums by derivative, output, column, node and bin."""
        *_, columns, nodes, bins = sums.shape
        order = np.broadcast_to(np.arange(bins), sums.shape[2:]).copy()
        if kinds := list(self.unordered):  # the best split of categories is a cut in this order
            pull = sums[0][:, kinds] / (sums[1][:, kinds] + _CATEGORY_RIDGE)
            output = (pull * sums[0][:, kinds]).sum(-1, keepdims=True).argmax(0)
            order[kinds] = np.take_along_axis(pull, output[None], 0)[0].argsort(kind="stable")
            sums[:, :, kinds] = np.take_along_axis(sums[:, :, kinds], order[None, None, kinds], -1)
        below = sums.cumsum(-1)
        total, gaps = below[..., -1:], np.flatnonzero(sums[1, ..., 0].any((0, 2)))
        # Where a column has missing values, they may also go right.
        left = np.concatenate([below, below[:, :, gaps] - below[:, :, gaps, :, :1]], 2)
        right = np.concatenate([total, total[:, :, gaps]], 2) - left
        gain = (left[0] ** 2 / (left[1] + _RIDGE) + right[0] ** 2 / (right[1] + _RIDGE)).sum(0)
        most = 0.25 if self.classes == 2 else 1  # the curvature of one row
        lightest = max(self.least, _LEAF[bool(self.classes)]) * most
        gain *= np.minimum(left[1].sum(0), right[1].sum(0)) >= lightest
        way, cut = np.divmod(gain.swapaxes(0, 1).reshape(nodes, -1).argmax(1), bins)
        each, column = np.arange(nodes), np.append(np.arange(columns), gaps)[way]
        whole = total[:, :, 0, :, 0]
        gained = gain[way, each, cut] - (whole[0] ** 2 / (whole[1] + _RIDGE)).sum(0)
        split = gained > 0
        sides = np.stack([left[:, :, way, each, cut], right[:, :, way, each, cut]], -1)
        slope, curve = np.where(split[:, None], sides, whole[..., None])
        goes = np.zeros((nodes, BINS), bool)
        np.put_along_axis(goes, order[column, each], np.arange(bins) > cut[:, None], 1)
        goes[way >= columns, order[column, each, 0][way >= columns]] = True
        # What no training row of the node lacked goes the way of most rows.
        unseen = (sums[1][:, column, each, order[column, each].argmin(1)] == 0).all(0)
        goes[unseen, 0] = (curve[..., 1].sum(0) > curve[..., 0].sum(0))[unseen]
        value = -self.learning_rate * slope / (curve + _RIDGE)
        return {
            "column": column * split,
            "right": np.packbits(goes & split[:, None], 1, bitorder="little"),
            "value": (value * (curve.sum(0) >= lightest)).transpose(1, 2, 0),
            "gain": gained * split,
        }
