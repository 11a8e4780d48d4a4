import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import covey
from covey import learning
from covey.learning import BatchOutput, build_federated_evaluation
from covey.templates import MeasuredProcess, MeasuredProcessOutput

SPEC = "<x=float32[?],y=float32[?]>"
ONE = np.float32(1)


def line(**more):
    """Predicts `w * x`; with `w = 1` it is right where x equals y."""
    if "finalize_metrics" not in more:
        more.setdefault("metrics", {"accuracy": lambda output, label: output == label})
    defaults = {
        "initial_weights": ONE,
        "predict_on_batch": lambda w, x, training: w * x,
        "loss": lambda output, label: (output - label) ** 2,
        "input_spec": SPEC,
    }
    return learning.FunctionalModel(**defaults | more)


class Line(learning.VariableModel):
    input_spec = SPEC

    def __init__(self):
        self.weights = ONE
        self.right = self.seen = self.largest = 0

    def forward_pass(self, batch, training=True):
        assert not training
        output = self.weights * batch["x"]
        self.right += int((output == batch["y"]).sum())
        self.seen += len(output)
        self.largest = max(self.largest, len(output))
        return BatchOutput(np.mean((output - batch["y"]) ** 2), output)

    def report_local_unfinalized_metrics(self):
        return {"accuracy": [self.right, self.seen], "largest": self.largest}

    def metric_finalizers(self):
        return {"accuracy": lambda sums: sums[0] / sums[1], "largest": lambda total: total}


def client(x, y, size=4):
    columns = {"x": np.array(x, np.float32), "y": np.array(y, np.float32)}
    return covey.Dataset.from_tensor_slices(columns).batch(size)


def cohort(size=4):
    """One of one right, and three of nine. The six mistakes have a squared error of 4 each."""
    return [client([1], [1], size), client([1] * 9, [1] * 3 + [3] * 6, size)]


def assert_standard(metrics):
    assert metrics["accuracy"] == pytest.approx(0.4)
    assert metrics["loss"] == pytest.approx(2.4)
    assert metrics["num_examples"] == 10


@pytest.mark.parametrize("model_fn", [line(), Line], ids=["functional", "variable"])
def test_examples_weigh_the_same_at_every_batch_size(model_fn):
    evaluate = build_federated_evaluation(model_fn)
    for size in [*range(1, 11), 1000]:
        assert_standard(evaluate(ONE, cohort(size))["eval"])


@pytest.mark.parametrize("model_fn", [line(), Line], ids=["functional", "variable"])
def test_the_stepwise_loop_and_the_secure_sum_change_nothing(model_fn):
    evaluate = build_federated_evaluation(model_fn, None, learning.secure_sum_then_finalize, True)
    assert_standard(evaluate(ONE, [*cohort(), client([], [])])["eval"])
    assert "to federated_sum" not in covey.explain(evaluate)


def test_it_is_one_stage_on_the_fast_path():
    for aggregator in (None, learning.secure_sum_then_finalize, learning.finalize_per_client):
        text = covey.explain(build_federated_evaluation(line(), metrics_aggregator=aggregator))
        assert "stage 1 of 1" in text
        assert "slow path" not in text


@pytest.mark.parametrize("model_fn", [line(), Line], ids=["functional", "variable"])
def test_each_clients_own_metrics(model_fn):
    evaluate = build_federated_evaluation(model_fn, None, learning.finalize_per_client)
    result = evaluate(ONE, [*cohort(), client([], [])])["eval"]
    assert_standard(result["overall"])
    np.testing.assert_allclose([c["accuracy"] for c in result["clients"]], [1, 1 / 3, np.nan], 1e-6)
    assert [c["num_examples"] for c in result["clients"]] == [1, 9, 0]


@pytest.mark.parametrize("aggregator", [None, learning.finalize_per_client])
@pytest.mark.parametrize("model_fn", [line(), Line], ids=["functional", "variable"])
def test_no_examples_is_an_error(model_fn, aggregator):
    evaluate = build_federated_evaluation(model_fn, metrics_aggregator=aggregator)
    for nobody in ([], [client([], [])] * 2):
        with pytest.raises(ValueError, match="no examples to evaluate on"):
            evaluate(ONE, nobody)


@pytest.mark.slow
def test_the_secure_sum_takes_any_sign_and_clips_nothing():
    model = line(metrics={"x": lambda output, label: output, "n": lambda o, y: -jnp.int32(y)})
    evaluate = build_federated_evaluation(model, None, learning.secure_sum_then_finalize)

    def mean_of(*values):
        return evaluate(ONE, [client([x], [x if abs(x) > 1e9 else 2]) for x in values])["eval"]

    assert mean_of(-1.25, 0.5)["x"] == -0.375
    assert mean_of(-1.25, 0.5)["n"] == -2
    assert mean_of(3e6, 1e6)["x"] == 2e6
    assert mean_of(1e-6, 3e-6)["x"] == pytest.approx(2e-6, rel=1e-4)
    assert np.isnan(mean_of(np.nan, 1)["x"])
    with pytest.raises(ValueError, match="takes inputs in"):
        mean_of(1e30)


def test_a_variable_models_state_lasts_for_a_client_and_no_longer():
    assert build_federated_evaluation(Line)(ONE, cohort(4))["eval"]["largest"] == 1 + 4


def test_a_given_number_of_examples_is_used():
    class Tokens(Line):
        def forward_pass(self, batch, training=True):
            return super().forward_pass(batch, training)._replace(num_examples=7)

    assert learning.build_local_evaluation(Tokens)(ONE, cohort(4)[1])["num_examples"] == 21
    assert learning.build_local_evaluation(Line)(ONE, cohort(4)[1])["num_examples"] == 9


@pytest.mark.parametrize("wrong", [None, 3, Line(), lambda: 3, lambda x: Line()])
def test_anything_else_is_no_model(wrong):
    with pytest.raises(TypeError, match="model_fn must be"):
        build_federated_evaluation(wrong)


def test_a_variable_model_must_be_new_and_finalise_every_metric():
    shared = Line()
    with pytest.raises(ValueError, match="same VariableModel twice"):
        build_federated_evaluation(lambda: shared)
    with pytest.raises(ValueError, match="one finalizer for each"):
        build_federated_evaluation(type("Few", (Line,), {"metric_finalizers": lambda self: {}}))


def test_the_local_halves_work_alone():
    model, data = line(), cohort()[1]
    state = learning.build_functional_local_evaluation(model, "float32", SPEC)(ONE, data)
    assert state == {"accuracy": 3, "loss": 24, "num_examples": 9}
    assert model.finalize_metrics(state)["accuracy"] == pytest.approx(1 / 3)
    local = learning.build_local_evaluation(model)
    assert local(ONE, data) == {"local_outputs": state, "num_examples": 9}
    assert "@" not in str(local.type_signature)
    with pytest.raises(TypeError, match="The model takes float32, not int32"):
        learning.build_local_evaluation(model, "int32")


def test_the_metric_functions_can_be_driven_by_hand():
    model = line()
    state = model.initialize_metrics_state()
    for batch in (batch for data in cohort() for batch in data):
        output = model.predict_on_batch(ONE, batch["x"], False)
        loss = model.loss(output, batch["y"]).mean()
        state = model.update_metrics_state(state, batch["y"], BatchOutput(loss, output))
    assert_standard(model.finalize_metrics(state))


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.slow
def test_a_metric_state_of_ones_own_sees_exact_batches(stepwise):
    def update(state, labels, output):
        return {
            "loss": state["loss"] + output.loss * output.num_examples,
            "labels": state["labels"] + labels.sum(),
            "squares": state["squares"] + len(output.predictions) ** 2,
        }

    model = line(
        initialize_metrics_state=lambda: {"loss": 0.0, "labels": 0.0, "squares": 0},
        update_metrics_state=update,
        finalize_metrics=lambda state: state | {"loss": state["loss"] / 10},
    )
    result = build_federated_evaluation(model, None, None, stepwise)(ONE, cohort(4))["eval"]
    assert result == {"loss": pytest.approx(2.4), "labels": 22, "squares": 1 + 16 + 16 + 1}
    if not stepwise:
        process = learning.build_fed_avg(model, optax.sgd(0.0))
        assert process.next(process.initialize(), cohort(4))[1]["train"] == pytest.approx(result)
    with pytest.raises(TypeError, match="three functions"):
        line(finalize_metrics=lambda state: state)


def test_pairs_and_model_weights():
    weights = learning.ModelWeights(trainable=np.float32(0.5), non_trainable=np.float32(2))
    model = line(
        initial_weights=weights,
        predict_on_batch=lambda w, x, training: w.trainable * w.non_trainable * x,
        input_spec=("float32[?]", "float32[?]"),
    )
    pairs = [data.map(lambda batch: (batch["x"], batch["y"])) for data in cohort()]
    assert_standard(build_federated_evaluation(model)(weights, pairs)["eval"])


def doubling(state):
    initialize = covey.federated_computation(lambda: covey.federated_value(state, covey.SERVER))

    @covey.federated_computation(initialize.type_signature.result, "float32@SERVER")
    def send(state, weights):
        sent = covey.federated_broadcast(covey.federated_map(lambda w: 2 * w, weights))
        return MeasuredProcessOutput(state, sent, covey.federated_value(3.0, covey.SERVER))

    return MeasuredProcess(initialize, send)


def test_a_broadcast_process_is_used_and_measured():
    result = build_federated_evaluation(line(), doubling(()))(ONE / 2, cohort())
    assert_standard(result["eval"])
    assert result["broadcast"] == 3
    for wrong in (doubling(0), covey.federated_broadcast):
        with pytest.raises(ValueError, match="state is empty"):
            build_federated_evaluation(line(), wrong)


def test_the_quantised_broadcast_rounds_to_even_levels():
    weights = {
        "w": np.array([-1, -0.2, 0.9, 2], np.float32),
        "same": np.full(3, 7, np.float32),
        "count": np.array([1, 2, 1000], np.int32),
    }
    model = line(
        initial_weights=weights,
        predict_on_batch=lambda w, x, _: x * (w["w"] ** 2).sum() + w["same"][0] + w["count"][2],
        metrics={"output": lambda output, label: output},
    )
    evaluate = build_federated_evaluation(model, learning.quantized_broadcast(weights, bits=2))
    result = evaluate(weights, cohort())
    assert result["eval"]["output"] == (1 + 0 + 1 + 4) + 7 + 1000
    assert result["broadcast"] == {"bytes": 12 + 11 + 12, "max_error": pytest.approx(0.2)}
    assert "uint8[4]" in covey.explain(evaluate)
    with pytest.raises(ValueError, match="at most 16"):
        learning.quantized_broadcast(weights, bits=17)


@pytest.mark.slow
def test_any_tree_of_merges_gives_the_same_metrics():
    evaluate = build_federated_evaluation(line())

    @covey.federated_computation(*evaluate.type_signature.parameter)
    def as_round(weights, data):
        return weights, evaluate(weights, data)

    form = covey.compiler.to_map_reduce_form(as_round)
    sent, rng = form.prepare(ONE), np.random.default_rng(0)
    uploads = [form.work(data, sent) for data in [*cohort(), client([], [])] * 3]
    for _ in range(5):
        totals = [form.accumulate(form.zero(), upload) for upload in uploads]
        while len(totals) > 1:
            at = rng.integers(len(totals) - 1)
            totals[at : at + 2] = [form.merge(*totals[at : at + 2])]
        result = form.update(ONE, form.report(totals[0]))[1]["eval"]
        assert result == pytest.approx({"loss": 2.4, "accuracy": 0.4, "num_examples": 30})


@pytest.mark.slow
def test_the_workload_matches_tensorflow_federated(shared, workload):
    def predict(w, x, training):
        return jax.nn.relu(jax.nn.relu(x @ w[0] + w[1]) @ w[2] + w[3]) @ w[4] + w[5]

    model = learning.FunctionalModel(
        initial_weights=workload.initial_weights("mlp"),
        predict_on_batch=predict,
        loss=optax.softmax_cross_entropy_with_integer_labels,
        metrics={"accuracy": learning.metrics.accuracy()},
        input_spec="<x=float32[?,784],y=int32[?]>",
    )
    clients = covey.data.FromTensorSlicesClientData(workload.clients())
    batched = clients.preprocess(lambda data: data.batch(workload.BATCH_SIZE))
    result = build_federated_evaluation(model)(
        model.initial_weights, batched.datasets(clients.client_ids)
    )
    expected = json.loads((shared / "reference/tff_training.json").read_text())["eval"]
    assert result["eval"] == pytest.approx(expected, abs=1e-4)
