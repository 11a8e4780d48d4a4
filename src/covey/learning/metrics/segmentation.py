"""Dice and IoU, from counts of all pixels of all examples."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.checks import check_integer
from covey.core.errors import FederatedTypeError, InputError
from covey.learning.metrics.sums import BuiltinMetric, LogitMetric, Metric, namespace


def dice(
    *,
    class_axis: int | None = None,
    positive: int | None = None,
    ignore: int | None = None,
    probabilities: bool = False,
) -> Metric:
    """Twice the overlap of prediction and label, over the sum of their sizes, in the pooled pixels.

    Labels are class numbers, or masks of 0 and 1 in the output's shape, each channel of which is
    judged on its own. `class_axis` is 1 for PyTorch's layout and -1 for Keras's; it is needed only
    where the shapes allow both. Pixels with the label `ignore` do not count, nor does that class.

    The class is `positive`, by default 1 of two. With more classes or several masks, the result is
    the mean over those that occur as a label or as a prediction.
    """
    options = class_axis, positive, ignore, probabilities
    return _overlap(lambda both, sizes: 2 * both / sizes, *options)


def iou(
    *,
    class_axis: int | None = None,
    positive: int | None = None,
    ignore: int | None = None,
    probabilities: bool = False,
) -> Metric:
    """The overlap of prediction and label, over their union. See `dice` for the options."""
    options = class_axis, positive, ignore, probabilities
    return _overlap(lambda both, sizes: both / (sizes - both), *options)


def _overlap(
    score: Callable[[Any, Any], Any],
    class_axis: int | None,
    positive: int | None,
    ignore: int | None,
    probabilities: bool,
) -> Metric:
    def statistics(output: Any, label: Any) -> dict[str, Any]:
        xp = namespace(output)
        output, label = _classes_last(output, label, class_axis)
        is_counted = xp.ones_like(label, bool) if ignore is None else label != ignore
        if label.shape == output.shape:
            predicted, actual = output > (0.5 if probabilities else 0), label == 1
            known = actual | (label == 0)
        else:
            classes = xp.arange(output.shape[-1])
            predicted, actual = output.argmax(-1)[..., None] == classes, label == classes
            known = actual.any(-1, keepdims=True)
            if ignore is not None:  # an ignored class would otherwise score 0 in the mean
                predicted = predicted & (classes != ignore)
        unusable = is_counted & (~known | xp.isnan(output))
        chosen = _chosen(positive, output.shape[-1], are_masks=label.shape == output.shape)
        predicted = (predicted & is_counted)[..., chosen]
        actual = (actual & is_counted)[..., chosen]

        def pixels(mask: Any) -> Any:  # in floats, since int32 holds only 8,000 large images
            return mask.sum(tuple(range(1, mask.ndim - 1)), dtype=np.int32).astype(np.float32)

        sizes = pixels(predicted) + pixels(actual)
        return {"both": pixels(predicted & actual), "sizes": sizes, "unusable": pixels(unusable)}

    def finalize(sums: dict[str, jax.Array]) -> jax.Array:
        mean = jnp.nanmean(score(jnp.asarray(sums["both"]), sums["sizes"]))
        return jnp.where(jnp.any(sums["unusable"] > 0), jnp.nan, mean)

    return (BuiltinMetric if probabilities else LogitMetric)(statistics, finalize)


def _classes_last(output: Any, label: Any, class_axis: int | None) -> tuple[Any, Any]:
    """Both with a last axis for the classes, which for class numbers has the size 1."""
    xp = namespace(output)
    if label.shape == output.shape and output.ndim < 4 and class_axis is None:
        return output[..., None], label[..., None]

    def fits(axis: int) -> bool:
        before, after = output.shape[:axis], output.shape[axis + 1 :]
        return label.shape in (output.shape, before + after, (*before, 1, *after))

    wanted = {1, output.ndim - 1} if class_axis is None else {class_axis % output.ndim}
    axes = [axis for axis in wanted if fits(axis)]
    if len(axes) > 1 and label.shape == output.shape:
        axes = [axis for axis in axes if output.shape[axis] == 1][:1] or axes
    if len(axes) != 1:
        raise FederatedTypeError(
            f"Labels of shape {list(label.shape)} do not show which axis of the output, of shape "
            f"{list(output.shape)}, has the classes. Check the shapes, and pass class_axis=."
        )
    label = label if label.ndim == output.ndim else xp.expand_dims(label, axes[0])
    return xp.moveaxis(output, axes[0], -1), xp.moveaxis(label, axes[0], -1)


def _chosen(positive: int | None, classes: int, are_masks: bool) -> slice:
    if positive is None or (classes, positive) == (1, 1):
        return slice(1 if classes == 2 and not are_masks else 0, classes)
    if check_integer("The positive class", positive) >= classes or classes == 1:
        raise InputError(
            f"The positive class is {positive}, but the output has {classes} channels."
        )
    return slice(positive, positive + 1)
