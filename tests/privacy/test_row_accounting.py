"""What a run of DP-SGD reports, against dp-accounting."""

import dataclasses
import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from privacy.rows import clients, dp_sgd, linear

import covey
from covey import privacy
from covey.privacy.guarantees import spent_on_rows
from covey.privacy.mechanisms import RowNoise
from covey.program import RunError, open_run, train

SETTINGS = {"noise_multiplier": 1.1, "sampling_rate": 0.05, "steps": 3}


@pytest.fixture(scope="module")
def expected(need):
    dp = need("dp_accounting")

    def epsilon(steps, *more):
        accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
        for noise, rate, count in ((1.1, 0.05, steps), *more):
            accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), count)
        return pytest.approx(accountant.get_epsilon(1e-5), rel=3e-3)

    return epsilon


@pytest.fixture(scope="module")
def process():
    return dp_sgd(linear(2), **SETTINGS)


def test_epsilon_counts_the_steps_of_the_client_that_took_most(process, expected):
    run = train(process, clients(3), rounds=4, delta=1e-5)
    assert [run.history[n]["epsilon"] for n in (0, 3)] == [expected(3), expected(12)]
    assert "12 steps" in run.privacy.bound and "one row" in run.privacy.neighbours
    assert "the number of each client's rows" in run.privacy.unprotected
    cohorts = [["c0"], ["c1"], ["c2", "c0"], []]
    assert train(process, clients(3), rounds=4, cohorts=cohorts).privacy.epsilon == expected(6)


@pytest.mark.parametrize("cohorts", [{"clients_per_round": 2}, {"sampling_rate": 0.2}])
def test_random_cohorts_count_as_they_were_drawn_also_after_a_resume(cohorts, expected, tmp_path):
    process, joined, most = dp_sgd(linear(2), client_results=True, **SETTINGS), Counter(), []

    def count(record):
        joined.update(record.get("client_ids", ()))
        most.append(max(joined.values(), default=0))

    for rounds in (3, 8):
        options = {"seed": 1, "directory": tmp_path, "callback": count, **cohorts}
        run = train(process, clients(10), rounds=rounds, **options)
    assert 1 < most[-1] < 8
    assert run.history[4]["epsilon"] == expected(3 * most[4])
    assert run.privacy.epsilon == open_run(tmp_path).privacy.epsilon == expected(3 * most[-1])


def test_the_noise_for_an_epsilon_lasts_exactly_its_rounds(expected):
    noise = privacy.noise_for(privacy.Poisson(0.05), epsilon=1.0, delta=1e-5, rounds=5 * 3)
    process = dp_sgd(linear(2), **SETTINGS | {"noise_multiplier": noise})
    run = train(process, clients(2), rounds=9, epsilon=1.0, delta=1e-5)
    assert (len(run.history), run.stopped) == (5, "privacy budget")
    assert 0.999 < run.privacy.epsilon <= 1


def test_epsilon_survives_a_resume_and_counts_rounds_that_were_lost(process, expected, tmp_path):
    folder, data = tmp_path / "run", clients(2)
    train(process, data, rounds=2, directory=folder)
    shutil.copytree(folder, tmp_path / "early")
    again = dp_sgd(linear(2), **SETTINGS)
    assert train(again, data, rounds=4, directory=folder).privacy.epsilon == expected(12)
    assert open_run(folder).privacy.epsilon == expected(12)

    shutil.copy(folder / "metrics.jsonl", tmp_path / "early")  # as if it died before a checkpoint
    run = train(process, data, rounds=4, directory=tmp_path / "early")
    assert run.privacy.epsilon == run.history[-1]["epsilon"] == expected(18)

    stored = json.loads((folder / "run.json").read_text())
    assert "privacy for each row" in json.dumps(stored)
    with pytest.raises(RunError, match="noise_multiplier"):
        less = dp_sgd(linear(2), **SETTINGS | {"noise_multiplier": 0.5})
        train(less, data, rounds=5, directory=folder)


def test_steps_of_different_noise_compose(expected):
    uses = RowNoise(1.1, 0.05, 20), RowNoise(3.0, 0.2, 50), RowNoise(1.1, 0.05, 10)
    assert spent_on_rows(uses, 1e-5).epsilon == expected(30, (3.0, 0.2, 50))
    assert spent_on_rows([*uses, RowNoise(0.0, 0.1, 1)], 1e-5).epsilon == np.inf
    assert spent_on_rows([], 1e-5).epsilon == 0


def wrapped(process, function):
    round_ = covey.federated_computation(function, *process.round.type_signature.parameter)
    return dataclasses.replace(process, round=round_)


def test_a_round_that_trains_twice_pays_twice(process, expected):
    twice = wrapped(process, lambda state, data: process.round(process.round(state, data)[0], data))
    assert train(twice, clients(2), rounds=2).privacy.epsilon == expected(12)


def test_a_round_that_uses_the_rows_otherwise_has_no_guarantee(process):
    doubled = covey.python_computation(lambda rows: rows.repeat(2), returns=lambda rows: rows)

    def measured(state, data):
        total = covey.federated_map(lambda d: d.reduce(0.0, lambda s, b: s + b["x"].sum()), data)
        return process.round(state, data)[0], covey.federated_sum(total)

    def changed(state, data):
        return process.round(state, covey.federated_map(doubled, data))

    for function in (measured, changed):
        with pytest.raises(ValueError, match="also uses the rows outside"):
            train(wrapped(process, function), clients(2), rounds=1, delta=1e-5)


def doubled(batch):
    return {name: np.concatenate([column, column]) for name, column in batch.items()}


@pytest.mark.parametrize(
    "copy",
    [
        lambda rows: rows.repeat(3),
        lambda rows: rows.repeat(2, reshuffle=1).unbatch().shuffle().take(4).batch(2),
        lambda rows: rows.repeat(2).take(1).map(lambda batch: batch).filter(lambda batch: True),
        lambda rows: rows.map(doubled).take(1),
        lambda rows: rows.unbatch().take(2).flat_map(lambda row: [row, row]).batch(5),
        lambda rows: covey.Dataset.from_tensor_slices(doubled(rows.columns())).batch(5),
        lambda rows: pickle.loads(pickle.dumps(rows.repeat(2).take(1))),
    ],
)
def test_rows_that_were_copied_are_refused(process, copy):
    copied = clients(2).preprocess(copy)
    stored = {name: copied.dataset(name).unbatch() for name in copied.client_ids}
    again = covey.data.FromTensorSlicesClientData(stored).preprocess(lambda rows: rows.batch(5))
    for data in (copied, again):
        with pytest.raises(covey.InputError, match="each row once"):
            process.next(process.initialize(), data.datasets())


def test_rows_that_are_only_dealt_anew_are_taken(process):
    def dealt(rows):
        rows = rows.repeat(1, reshuffle=3).unbatch().flat_map(lambda row: [row])
        return rows.shuffle().batch(4).map(lambda batch: batch)

    _, metrics = process.next(process.initialize(), clients(2).preprocess(dealt).datasets())
    assert metrics["train"]["num_examples"] == 12


def test_a_table_model_refuses_copied_rows_too():
    with pytest.raises(covey.InputError, match="each row once"):
        data = clients(2).preprocess(lambda rows: rows.unbatch().repeat(2))
        covey.tabular.train(data, label="y", epsilon=1.0, protect="rows")


def test_a_sweep_does_not_hand_its_own_seeds_to_the_noise(expected):
    def trial(seed):
        return {"process": dp_sgd(linear(2), seed=seed, **SETTINGS), "data": clients(2)}

    with pytest.raises(covey.InputError, match="anyone can guess"):
        covey.program.sweep(trial, {}, rounds=1)
    assert len(covey.program.sweep(trial, {}, seeds=[7], rounds=1).directories) == 1
