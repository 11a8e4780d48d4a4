import jax.numpy as jnp
import numpy as np
import pytest

import covey
from covey import learning
from covey.learning import metrics
from covey.learning.metrics.sums import summed


def measure(scores, labels, **chosen):
    """Evaluates a model that outputs its input, over uneven clients with short batches."""
    columns = {"x": np.asarray(scores, np.float32), "y": np.asarray(labels)}
    rows = covey.Dataset.from_tensor_slices(columns)
    cohort = [part.batch(16) for part in (rows.take(1), rows.skip(1).take(37), rows.skip(38))]
    model = learning.FunctionalModel(
        initial_weights=np.float32(0),
        predict_on_batch=lambda weights, x, training: x,
        loss=lambda output, label: output if output.ndim == 1 else output[:, 0],
        metrics=chosen,
        input_spec=cohort[0].element_type,
    )
    evaluate = learning.build_federated_evaluation(model)
    return evaluate(0.0, cohort)["eval"]


def every_metric(**options):
    return {name: getattr(metrics, name)(**options) for name in metrics.__all__}


def pairwise_auc(scores, positive):
    gaps = scores[positive][:, None] - scores[~positive]
    return np.mean((gaps > 0) + (gaps == 0) / 2)


@pytest.mark.parametrize("form", ["logit", "probability", "two columns"])
def test_two_classes(form):
    rng = np.random.default_rng(0)
    y = rng.random(300) < 0.3
    logit = rng.normal(y * 2.0 - 1, 2)
    scores = {
        "logit": logit,
        "probability": 1 / (1 + np.exp(-logit[:, None])),
        "two columns": np.stack([5 - logit / 2, 5 + logit / 2], 1),
    }[form]
    found = measure(scores, y.astype(np.int32), **every_metric(probabilities=form == "probability"))
    said = logit > 0
    matrix = [[np.sum((y == a) & (said == b)) for b in (0, 1)] for a in (0, 1)]
    assert found["confusion_matrix"].tolist() == matrix
    assert found["accuracy"] == pytest.approx(np.mean(said == y))
    assert found["precision"] == pytest.approx(y[said].mean())
    assert found["recall"] == pytest.approx(said[y].mean())
    assert found["auc"] == pytest.approx(pairwise_auc(logit, y), abs=3e-4)


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.slow
def test_many_classes_match_scikit_learn(need, one_hot):
    sk = need("sklearn.metrics")
    rng = np.random.default_rng(1)
    y = rng.integers(0, 4, 400).astype(np.int32)
    logits = rng.normal(np.eye(5)[y], 1.5) - [0, 0, 0, 0, 50]  # the last class never occurs
    found = measure(
        logits,
        np.eye(5, dtype=np.float32)[y] if one_hot else y,
        **every_metric(),
        third=metrics.recall(positive=2),
        third_auc=metrics.auc(positive=2),
    )
    said = logits.argmax(1)
    shares = np.exp(logits[:, :4]) / np.exp(logits[:, :4]).sum(1, keepdims=True)
    assert (found["confusion_matrix"] == sk.confusion_matrix(y, said, labels=range(5))).all()
    assert found["precision"] == pytest.approx(sk.precision_score(y, said, average="macro"))
    assert found["recall"] == pytest.approx(sk.recall_score(y, said, average="macro"))
    assert found["third"] == pytest.approx(sk.recall_score(y, said, average=None)[2])
    assert found["auc"] == pytest.approx(sk.roc_auc_score(y, shares, multi_class="ovr"), abs=3e-4)
    assert found["third_auc"] == pytest.approx(sk.roc_auc_score(y == 2, shares[:, 2]), abs=3e-4)


def test_auc_tells_confident_scores_apart_and_halves_ties():
    assert measure([30, 40, 50, 60], np.int32([0, 0, 1, 1]), auc=metrics.auc())["auc"] == 1
    assert measure([1, 1, 1, 2], np.int32([0, 0, 1, 1]), auc=metrics.auc())["auc"] == 0.75
    assert np.isnan(measure([1, 2], np.int32([1, 1]), auc=metrics.auc())["auc"])


@pytest.mark.parametrize(("score", "label"), [(1, 2), (1, -1), (1, 0.5), (np.nan, 1)])
@pytest.mark.slow
def test_what_is_no_class_or_no_score_is_not_dropped_silently(score, label):
    found = measure([-1, 1, score], np.float32([0, 1, label]), **every_metric())
    assert (found.pop("confusion_matrix") == -1).all()
    assert all(np.isnan(found[name]) for name in ("accuracy", "auc", "precision", "recall"))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="do not fit an output"):
        measure(np.ones((2, 3)), np.ones((2, 2), np.int32), accuracy=metrics.accuracy())
    with pytest.raises(ValueError, match="has 2 classes"):
        measure([1, 2], np.int32([0, 1]), recall=metrics.recall(positive=2))


@pytest.mark.parametrize("multi_label", [None, True])
def test_several_tags_for_each_example(need, multi_label):
    sklearn, rng = need("sklearn.metrics"), np.random.default_rng(0)
    tags = np.float32(np.r_[np.eye(3), rng.random((60, 3)) < 0.4])  # one client's are one-hot
    logits = np.float32(rng.normal(size=tags.shape) + tags)
    names = ("auc", "accuracy", "precision", "recall")
    chosen = {name: getattr(learning.metrics, name)(multi_label=multi_label) for name in names}
    model = learning.FunctionalModel(
        initial_weights=1.0,
        predict_on_batch=lambda w, x, training: w * x,
        loss=lambda output, label: output[:, 0],
        metrics=chosen | {"first": learning.metrics.auc(positive=0)},
        input_spec=("float32[?,3]", "float32[?,3]"),
    )
    cohort = [[(logits[:3], tags[:3])], [(logits[3:], tags[3:])]]
    found = learning.build_federated_evaluation(model)(1.0, cohort)["eval"]
    expected = {
        "auc": sklearn.roc_auc_score(tags, logits),
        "first": sklearn.roc_auc_score(tags[:, 0], logits[:, 0]),
        "accuracy": 1 - sklearn.hamming_loss(tags, logits > 0),
        "precision": sklearn.precision_score(tags, logits > 0, average="macro"),
        "recall": sklearn.recall_score(tags, logits > 0, average="macro"),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=2e-3)


def measured(metric, output, label):
    return float(metric.finalize(summed(metric.statistics(output, label))))


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("name", ["dice", "iou"])
def test_dice_and_iou_are_scikit_learns_on_the_pooled_pixels(need, name, xp):
    reference = getattr(need("sklearn.metrics"), {"dice": "f1_score", "iou": "jaccard_score"}[name])
    make, rng = getattr(learning.metrics, name), np.random.default_rng(0)
    scores, label = rng.normal(size=(4, 3, 5, 6)), rng.integers(0, 3, (4, 5, 6))
    predicted, seen = scores.argmax(1), label != 2
    by_class = reference(label.ravel(), predicted.ravel(), average=None)
    masks = np.moveaxis(np.eye(3)[label], -1, 1)
    by_mask = [reference(masks[:, c].ravel(), scores[:, c].ravel() > 0) for c in range(3)]
    for options, output, given, expected in [
        ({}, scores, label, by_class.mean()),
        ({"positive": 2}, np.moveaxis(scores, 1, -1), label, by_class[2]),
        ({"ignore": 2, "positive": 1}, scores, label, reference(label[seen], predicted[seen] == 1)),
        (
            {"ignore": 2},
            scores,
            label,
            reference(label[seen], predicted[seen], labels=[0, 1], average="macro"),
        ),
        ({"class_axis": 1}, scores, masks, np.mean(by_mask)),
        ({}, scores[:, :1], masks[:, :1], by_mask[0]),
        ({}, scores[:, 0], masks[:, 0], by_mask[0]),
    ]:
        found = measured(make(**options), xp.asarray(output), xp.asarray(given))
        assert found == pytest.approx(expected, rel=1e-5)
    assert np.isnan(measured(make(), scores, label + 1))
    with pytest.raises(TypeError, match="class_axis"):
        measured(make(), scores, masks)
