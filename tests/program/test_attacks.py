import functools
from statistics import NormalDist

import numpy as np
import optax
import pytest
from program.runs import batched, chain, linear

import covey
from covey import learning, program
from covey.program import attacks

BAD = ["c1", "c4", "c6"]
IS_BAD = np.isin([f"c{i}" for i in range(8)], BAD)


@functools.cache
def process():
    return learning.build_fed_avg(linear(), optax.sgd(0.05), client_results=True)


def flat(weights):
    return np.append(weights["w"], weights["b"])


@functools.cache
def honest_updates():
    _, metrics = process().next(process().initialize(), batched().datasets())
    return np.array([flat(each["update"]) for each in metrics["clients"]], float)


def little(updates, z):
    return updates[~IS_BAD].mean(0) - z * updates[~IS_BAD].std(0)


@pytest.mark.parametrize(
    ("attack", "forged"),
    [
        (attacks.scale_update(BAD), lambda updates: -updates),
        (attacks.little_is_enough(BAD, z=1.5), lambda updates: little(updates, 1.5)),
        # Of eight clients five are a majority, so two of the five honest must lie farther out.
        (attacks.little_is_enough(BAD), lambda updates: little(updates, NormalDist().inv_cdf(0.6))),
    ],
)
def test_a_forged_update_reaches_the_aggregator(attack, forged):
    updates, sizes = honest_updates(), np.arange(5, 13)
    sent = np.average(np.where(IS_BAD[:, None], forged(updates), updates), 0, sizes)
    run = program.train(process(), batched(), rounds=1, attack=attack)
    np.testing.assert_allclose(flat(run.weights), sent, 1e-4, 1e-6)
    honest = np.average(updates, 0, sizes * ~IS_BAD)
    shift = np.linalg.norm(sent - honest) / np.linalg.norm(honest)
    assert run.history[0]["attack"]["shift"] == pytest.approx(shift, 1e-3)
    assert run.history[0]["attackers"] == 3


def test_noise_has_its_deviation_and_differs_by_round_and_attacker():
    frozen = learning.build_fed_avg(linear(), optax.sgd(0.0), weighting="uniform")
    seen = []
    attack, evaluate = attacks.add_noise(0.5, 2.0), lambda w: seen.append(flat(w)) or {}
    program.train(frozen, batched(), rounds=150, attack=attack, evaluate=evaluate)
    assert np.diff(seen, axis=0).std(axis=0) == pytest.approx([2 * np.sqrt(4) / 8] * 4, rel=0.2)


def test_an_attack_works_where_clients_keep_state_and_resumes(tmp_path):
    scaffold = learning.build_scaffold(linear(), 0.05, num_clients=8, steps=lambda c, r: 2)
    train = functools.partial(program.train, scaffold, batched(), clients_per_round=4)
    attack = attacks.add_noise(0.25, 0.1)
    train(rounds=2, attack=attack, directory=tmp_path)
    run = train(rounds=4, attack=attack, directory=tmp_path)
    assert run.history == train(rounds=4, attack=attack).history
    with pytest.raises(program.RunError, match="attack was"):
        train(rounds=5, directory=tmp_path)


def test_a_private_run_keeps_its_guarantee_unless_attackers_see_the_others():
    mean = covey.aggregators.private_mean(noise_multiplier=1, clip_norm=1, clients_per_round=8)
    private = learning.build_fed_avg(linear(), optax.sgd(0.05), aggregator=mean)
    train = functools.partial(program.train, private, batched(), rounds=1, delta=1e-5)
    assert train(attack=attacks.scale_update(BAD)).privacy.epsilon == train().privacy.epsilon
    with pytest.raises(ValueError, match="no privacy guarantee"):
        train(attack=attacks.little_is_enough(BAD))


def digits(change=lambda x, y: {"x": x, "y": y}):
    """The label is the largest of the first three inputs. The fourth is zero."""
    x = np.random.default_rng(0).normal(size=(8, 50, 4)).astype("f4") * np.float32([1, 1, 1, 0])
    columns = {f"c{i}": change(x[i], x[i, :, :3].argmax(1).astype("i4")) for i in range(8)}
    return covey.data.FromTensorSlicesClientData(columns).preprocess(lambda rows: rows.batch(7))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"y": y, "x": x},
        lambda x, y: (x, y.astype("f4")),
        lambda x, y: {"pixels": x, "label": y, "sample_weight": x[:, 0]},
        lambda x, y: {"x": x, "y": np.eye(3, dtype="f4")[y]},
    ],
)
@pytest.mark.parametrize(("labels", "new"), [(3, [2, 1, 0]), ({0: 1}, [1, 1, 2])])
def test_only_the_attackers_labels_are_flipped(form, labels, new):
    seen, spy = [], chain()
    spy.next = lambda state, cohort: (seen.extend(cohort), (state, {}))[1]
    program.train(spy, digits(form), rounds=1, attack=attacks.flip_labels(["c1"], labels))
    flipped = digits(lambda x, y: form(x, np.int32(new)[y]))
    np.testing.assert_equal(list(seen[0]), list(digits(form).dataset("c0")))
    np.testing.assert_equal(list(seen[1]), list(flipped.dataset("c1")))


def test_a_bad_trigger_and_a_label_beyond_the_data_are_refused():
    with pytest.raises(ValueError, match="must return the batch"):
        attacks.backdoor(BAD, lambda x: None, 1).poison(digits().dataset("c0"))
    for attack in attacks.flip_labels(BAD, 10), attacks.backdoor(BAD, lambda x: x, 3):
        with pytest.raises(ValueError, match="all clients' labels are lower"):
            program.train(chain(), digits(), rounds=1, attack=attack)


def test_a_backdoor_is_learnt_and_its_success_is_measured_and_reported(tmp_path):
    model = learning.FunctionalModel(
        initial_weights=np.zeros((4, 3), "f4"),
        predict_on_batch=lambda w, x, training: x @ w,
        loss=optax.softmax_cross_entropy_with_integer_labels,
        metrics={"accuracy": lambda output, label: output.argmax(-1) == label},
        input_spec="<x=float32[?,4],y=int32[?]>",
    )

    def mark(x):
        x[:, 3] = 1
        return x

    run = program.train(
        learning.build_fed_avg(model, optax.sgd(0.5)),
        digits(),
        rounds=8,
        attack=attacks.backdoor(BAD, mark, 2, boost=2),
        evaluate=learning.build_federated_evaluation(model),
        eval_data=digits(),
        directory=tmp_path,
    )
    rows, last = digits().pooled().unbatch().columns(), run.history[-1]
    success = ((mark(rows["x"][rows["y"] != 2]) @ run.weights).argmax(1) == 2).mean()
    assert last["backdoor"]["accuracy"] == pytest.approx(success) and success > 0.6
    assert last["eval"]["accuracy"] > 0.9
    assert f"{success:.1%}" in program.report(tmp_path).read_text("utf-8")


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda: attacks.scale_update("c1"), "a list of ids"),
        (lambda: attacks.scale_update(1), "share of the clients"),
        (lambda: attacks.scale_update(0.01), "no attacker"),
        (lambda: attacks.scale_update(["nobody"]), "nobody"),
        (lambda: attacks.flip_labels(0.5, 10), "whole numbers"),
        (lambda: attacks.Attack("a", 0.5, forge=lambda _, known: known.mean), "informed=True"),
        (lambda: attacks.Attack("a", 0.5, forge=lambda u, _: u["w"]), "must keep the form"),
    ],
)
def test_a_bad_attack_is_refused(attack, message):
    with pytest.raises(covey.CoveyError, match=message):
        program.train(process(), batched(), rounds=1, attack=attack())


def test_updates_are_forged_only_in_a_round_of_the_kit():
    with pytest.raises(TypeError, match="build_algorithm"):
        program.train(chain(), batched(), rounds=1, attack=attacks.scale_update(BAD))
