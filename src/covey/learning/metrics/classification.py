"""Accuracy, precision, recall, AUC and the confusion matrix, all from tables of counts."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.checks import check_integer
from covey.core.errors import FederatedTypeError, InputError
from covey.learning.metrics.sums import BuiltinMetric, LogitMetric, Metric, Tally, namespace

_WIDEST_LOG_ODDS = 100.0


def confusion_matrix(*, probabilities: bool = False) -> Metric:
    """Counts, with a row for each true class and a column for each predicted one."""

    def finalize(counts: jax.Array) -> Any:
        return jnp.where(counts[-1] > 0, -1, _square(counts))

    return _kind(probabilities)(_confusion(probabilities), finalize)


def accuracy(*, probabilities: bool = False, multi_label: bool | None = None) -> Metric:
    """The share of labels that are predicted. With several tags for each example, the share of all
    the decisions on a tag that are right."""

    def statistics(output: Any, label: Any) -> Tally:
        predicted, label, _ = _decided(output, label, probabilities)
        return Tally(namespace(label).where(label < 0, -1, predicted == label), 2)

    metric = Metric(statistics, lambda counts: _if_valid(counts, counts[1] / counts.sum()))
    return _or_by_tag(metric, metric, None, probabilities, multi_label)


def precision(
    *, positive: int | None = None, probabilities: bool = False, multi_label: bool | None = None
) -> Metric:
    """Of the predictions of a class, the share that are right, or 0 if there are none.

    The class is `positive`, by default 1 of two. With more classes and no `positive`, the result
    is the mean over those that occur as a label or as a prediction.
    """
    return _shares(0, positive, probabilities, multi_label)


def recall(
    *, positive: int | None = None, probabilities: bool = False, multi_label: bool | None = None
) -> Metric:
    """Of the examples of a class, the share that are found. See `precision` for the class."""
    return _shares(1, positive, probabilities, multi_label)


def auc(
    *,
    positive: int | None = None,
    probabilities: bool = False,
    bins: int = 2048,
    multi_label: bool | None = None,
) -> Metric:
    """The area under the ROC curve of `positive` against the rest, by default 1 of two.

    With more classes and no `positive`, it is the mean over those that occur. Scores are counted
    in `bins` ranges of log-odds, finest around even odds, and those in one range count as tied.
    With only one class among the labels it is NaN.
    """
    bins = check_integer("The number of bins", bins, least=2)
    by_class, by_tag = _auc(positive, probabilities, bins), _auc(None, probabilities, bins)
    return _or_by_tag(by_class, by_tag, positive, probabilities, multi_label)


def _auc(positive: int | None, probabilities: bool, bins: int) -> Metric:
    def statistics(output: Any, label: Any) -> Tally:
        scores, label = _scored(output, label, probabilities)
        xp = namespace(scores)
        classes = _chosen(positive, scores.shape[-1])
        odds = _log_odds(scores, probabilities)[..., classes]
        place = xp.arcsinh(xp.nan_to_num(odds)) / math.asinh(_WIDEST_LOG_ODDS)
        bin_ = xp.clip(xp.floor((place + 1) * (bins / 2)), 0, bins - 1).astype(np.int32)
        count = odds.shape[-1]
        position = xp.arange(count, dtype=np.int32)
        cells = (2 * position + (label[..., None] == position + classes.start)) * bins + bin_
        return Tally(xp.where((label[..., None] < 0) | xp.isnan(odds), -1, cells), count * 2 * bins)

    def finalize(counts: jax.Array) -> Any:
        others, own = counts[:-1].reshape(-1, 2, bins).swapaxes(0, 1).astype(jnp.float32)
        beaten = jnp.cumsum(others, -1) - others / 2
        areas = (own * beaten).sum(-1) / (own.sum(-1) * others.sum(-1))
        return _if_valid(counts, jnp.nanmean(areas))

    return Metric(statistics, finalize)


def _or_by_tag(
    by_class: Metric, by_tag: Metric, positive: int | None, probabilities: bool, multi: bool | None
) -> Metric:
    """`by_class`, or where examples have any number of tags, the mean of `by_tag` over the tags.

    Labels that are one-hot at one client may not be at the next, so unless `multi` says which it
    is, both are counted and the sums decide.
    """

    def statistics(output: Any, label: Any) -> dict[str, Any]:
        if multi is False or label.shape != output.shape or output.shape[1:] in ((), (1,)):
            if multi and label.size != output.size:
                raise FederatedTypeError("With multi_label, labels need the shape of the output.")
            return {"class": by_class.statistics(output, label)}
        tags = range(output.shape[-1])[
            slice(None) if positive is None else _chosen(positive, output.shape[-1])
        ]
        each = [by_tag.statistics(output[..., tag, None], label[..., tag]) for tag in tags]
        size = each[0].size + 1  # each tag's table ends with its cell for what is unusable
        cells = [
            n * size + namespace(output).maximum(t.cells, -1) % size for n, t in enumerate(each)
        ]
        found = {"tags": Tally(namespace(output).stack(cells, -1), size * len(tags))}
        found["count"] = Tally(0 * cells[0], len(tags))  # its size tells `finalize` how many
        if multi:
            return found
        several = Tally(((label > 0.5).sum(-1) != 1).astype(np.int32), 2)
        return found | {"class": by_class.statistics(output, label), "several": several}

    def finalize(sums: dict[str, jax.Array]) -> jax.Array:
        if "tags" not in sums:
            return by_class.finalize(sums["class"])
        tables = sums["tags"][:-1].reshape(len(sums["count"]) - 1, -1)
        mean = jnp.where(
            tables[:, -1].any(), jnp.nan, jnp.nanmean(jax.vmap(by_tag.finalize)(tables))
        )
        return (
            mean
            if multi
            else jnp.where(sums["several"][1] > 0, mean, by_class.finalize(sums["class"]))
        )

    return _kind(probabilities)(statistics, finalize)


def _kind(probabilities: bool) -> type[Metric]:
    return BuiltinMetric if probabilities else LogitMetric


def _shares(axis: int, positive: int | None, probabilities: bool, multi: bool | None) -> Metric:
    """Precision or recall, by class or by tag."""
    by_class, by_tag = _share(axis, positive, probabilities), _share(axis, None, probabilities)
    return _or_by_tag(by_class, by_tag, positive, probabilities, multi)


def _share(axis: int, positive: int | None, probabilities: bool) -> Metric:
    def finalize(counts: jax.Array) -> Any:
        matrix = _square(counts)
        classes = _chosen(positive, len(matrix))
        shares = (jnp.diagonal(matrix) / jnp.maximum(matrix.sum(axis), 1))[classes]
        occurs = (matrix.sum(0) + matrix.sum(1) > 0)[classes]
        return _if_valid(counts, shares.sum() / jnp.maximum(occurs.sum(), 1))

    return Metric(_confusion(probabilities), finalize)


def _confusion(probabilities: bool) -> Callable[[Any, Any], Tally]:
    def statistics(output: Any, label: Any) -> Tally:
        predicted, label, classes = _decided(output, label, probabilities)
        return Tally(label * classes + predicted, classes**2)

    return statistics


def _decided(output: Any, label: Any, probabilities: bool) -> tuple[Any, Any, int]:
    scores, label = _scored(output, label, probabilities)
    return scores.argmax(-1).astype(np.int32), label, scores.shape[-1]


def _scored(output: Any, label: Any, probabilities: bool) -> tuple[Any, Any]:
    """A score for each class, and the labels as class numbers: -1 where either is unusable."""
    xp = namespace(output)
    scores = output.astype(jnp.promote_types(output.dtype, np.float32))
    scores = scores[:, None] if scores.ndim == 1 else scores
    if label.shape == (*scores.shape[:-1], 1):
        label = label[..., 0]
    elif label.shape == scores.shape:
        label = xp.where((label > 0.5).sum(-1) == 1, label.argmax(-1), -1)
    if label.shape != scores.shape[:-1]:
        raise FederatedTypeError(
            f"Labels of shape {list(label.shape)} do not fit an output of shape "
            f"{list(output.shape)}. Put the classes along the output's last axis."
        )
    if scores.shape[-1] == 1:
        scores = xp.concatenate(
            [1 - scores if probabilities else xp.zeros_like(scores), scores], -1
        )
    number = label.astype(np.int32)
    usable = (number == label) & (number >= 0) & (number < scores.shape[-1])
    return scores, xp.where(usable & ~xp.isnan(scores).any(-1), number, -1)


def _log_odds(scores: Any, probabilities: bool) -> Any:
    """Of each class against the rest, without rounding a confident score up to certainty."""
    xp = namespace(scores)
    with np.errstate(all="ignore"):
        if probabilities:
            return xp.log(scores) - xp.log1p(-scores)
        shifted = scores - scores.max(-1, keepdims=True)
        is_best = xp.arange(scores.shape[-1]) == scores.argmax(-1)[..., None]
        rest = xp.where(is_best, 0, xp.exp(shifted))
        return shifted - xp.log(rest.sum(-1, keepdims=True) - rest + ~is_best)


def _chosen(positive: int | None, classes: int) -> slice:
    if positive is None:
        return slice(1 if classes == 2 else 0, classes)
    if check_integer("The positive class", positive) >= classes:
        raise InputError(f"The positive class is {positive}, but the output has {classes} classes.")
    return slice(positive, positive + 1)


def _square(counts: jax.Array) -> Any:
    return counts[:-1].reshape(math.isqrt(len(counts) - 1), -1)


def _if_valid(counts: jax.Array, value: Any) -> Any:
    return jnp.where((counts[-1] == 0) & counts.any(), value, jnp.nan)
