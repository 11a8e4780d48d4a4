"""Unequal clients: local work, the simulated clock, and asynchronous training."""

import functools

import numpy as np
import optax
import pytest
from program.runs import batched, chain, evaluation, linear, rows

import covey
from covey import learning, program
from covey.program import Devices

IDS = [f"c{i}" for i in range(8)]  # client i has 5 + i rows
INSTANT = {"download": np.inf, "upload": np.inf}
SLOW = Devices(speed=dict.fromkeys(IDS, 1.0), **INSTANT)


def local_sgd(w, client, steps):
    """In NumPy. `w` is the three weights and the bias."""
    columns = rows().dataset(client).columns()
    x, y = np.c_[columns["x"], np.ones(len(columns["y"]))], columns["y"]
    for step in range(steps):
        batch = slice(at := 4 * (step % -(-len(y) // 4)), at + 4)
        w = w - 0.05 * 2 * x[batch].T @ (x[batch] @ w - y[batch]) / len(y[batch])
    return w


def flat(weights):
    return np.append(weights["w"], weights["b"])


def work(client, number):
    return 1 + (int(client[1]) + number) % 4


@functools.cache
def fed_buff(**options):
    return learning.build_fed_buff(linear(), optax.sgd(0.05), steps=work, **options)


@functools.cache
def fed_avg():
    return learning.build_fed_avg(linear(), optax.sgd(0.05), epochs=2)


@pytest.mark.parametrize("unit", ["steps", "epochs"])
def test_local_work_differs_by_client_and_round(unit):
    process = learning.build_fed_avg(linear(), optax.sgd(0.05), weighting="uniform", **{unit: work})
    w = np.zeros(4)
    for number in range(3):
        length = {c: 1 if unit == "steps" else len(batched().dataset(c)) for c in IDS}
        w = np.mean([local_sgd(w, c, work(c, number) * length[c]) for c in IDS], axis=0)
    np.testing.assert_allclose(flat(program.train(process, batched(), rounds=3).weights), w, 1e-5)


def test_an_algorithm_that_keeps_state_takes_unequal_work_too():
    build = functools.partial(learning.build_scaffold, linear(), 0.05, num_clients=8)
    runs = [program.train(build(steps=n), batched(), rounds=2) for n in (3, lambda *_: 3)]
    np.testing.assert_allclose(*(flat(run.weights) for run in runs), 1e-6)


def test_bad_local_work_is_refused_and_an_edit_of_it_is_noticed(tmp_path):
    def train(steps, rounds):
        process = learning.build_fed_avg(linear(), optax.sgd(0.05), steps=steps)
        program.train(process, batched(), rounds=rounds, directory=tmp_path)

    with pytest.raises(ValueError, match="steps for 'c0' must be from 1"):
        train(lambda client, number: 0, 1)
    train(work, 1)
    with pytest.raises(program.RunError, match="local work changed"):
        train(lambda client, number: 2, 2)


def test_a_round_lasts_as_long_as_its_slowest_client_and_trains_as_without_a_clock():
    devices = Devices(speed=dict.fromkeys(IDS, 4.0), download=10, upload=5, spread=0)
    options = {"rounds": 3, "cohorts": [["c0", "c3"], ["c7"], ["c1", "c2"]]}
    run = program.train(fed_avg(), batched(), devices=devices, **options)
    down, up = 16 + 4, 16 + 4 * 6  # the weights and the round; the change and six tallies
    seconds = np.cumsum([2 * size / 4 + down / 10 + up / 5 for size in (8, 12, 7)])
    assert [r["clock"]["bytes"] for r in run.history] == [n * (down + up) for n in (2, 3, 5)]
    np.testing.assert_allclose([r["clock"]["seconds"] for r in run.history], seconds)
    plain = program.train(fed_avg(), batched(), **options)
    assert np.array_equal(flat(run.weights), flat(plain.weights))


def test_the_clock_charges_what_an_algorithm_really_goes_through():
    noise = {"noise_multiplier": 1, "clip_norm": 1, "sampling_rate": 0.5, "steps": 3}
    private = learning.build_dp_sgd(linear(), optax.sgd(0.1), **noise)
    for process, seconds in (private, 18), (learning.build_mime_lite(linear(), optax.sgd(0.1)), 24):
        run = program.train(process, batched(), rounds=1, devices=SLOW)
        assert run.history[0]["clock"]["seconds"] == seconds


def names(rounds=6, **options):
    run = program.train(chain(), batched(), rounds=rounds, **options)
    return [record.get("names", "").split() for record in run.history], run.history


def test_a_deadline_loses_the_slow_and_over_selection_takes_the_first():
    cohorts, history = names(devices=SLOW, deadline=7.5)
    assert cohorts == [IDS[:3]] * 6
    assert (history[1]["dropped"], history[1]["clock"]["seconds"]) == (5, 15)
    invited, _ = names(clients_per_round=6)
    assert names(clients_per_round=6, devices=SLOW)[0] == invited
    cohorts, history = names(clients_per_round=4, over_selection=1.5, devices=SLOW)
    assert list(map(sorted, cohorts)) == [sorted(each)[:4] for each in invited]
    assert history[-1]["clock"]["seconds"] == sum(5 + int(max(each)[1]) for each in cohorts)


def test_speeds_are_log_normal_and_follow_the_seed():
    data = covey.data.ClientData.from_function(map(str, range(600)), lambda _: [np.ones(1)])

    def logs(seed):
        devices, cohorts = Devices(speed=0.1, spread=0.7, **INSTANT), [[c] for c in data.client_ids]
        run = program.train(chain(), data, rounds=600, cohorts=cohorts, devices=devices, seed=seed)
        return np.log(np.diff([r["clock"]["seconds"] for r in run.history], prepend=0))

    assert np.array_equal(found := logs(1), logs(1)) and not np.allclose(found, logs(2))
    assert (found.mean(), found.std()) == pytest.approx((np.log(10), 0.7), abs=0.08)


def test_a_client_takes_part_only_within_its_stretch_of_each_period():
    devices = Devices(speed=SLOW.speed, availability=0.2, period=200, **INSTANT)
    cohorts, history = names(400, devices=devices, clients_per_round=1)
    assert any(record["dropped"] for record in history)
    for client in IDS:
        ends = [r["clock"]["seconds"] for c, r in zip(cohorts, history, strict=True) if client in c]
        times = np.sort(np.append(ends, np.subtract(ends, 5 + int(client[1]))) % 200)
        assert np.diff(times, append=times[0] + 200).max() >= 160 - 1e-6


def test_fed_buff_equals_an_event_simulation_in_numpy():
    """All clients are always at work, but for those in the buffer, so nothing is drawn."""
    speed = {client: 1 + 0.37 * ((3 * i) % 8) ** 1.5 for i, client in enumerate(IDS)}
    now, running, versions, clock, most = 0.0, {}, [np.zeros(4)], [], 0
    for number in range(25):
        for client in set(IDS) - running.keys():
            sizes = [len(batch["y"]) for batch in batched().dataset(client)] * 2
            running[client] = now + sum(sizes[: work(client, number)]) / speed[client], number
        changes = []
        for client in sorted(running, key=running.get)[:2]:
            now, began = running.pop(client)
            change = local_sgd(versions[began], client, work(client, began)) - versions[began]
            changes += [change / np.sqrt(1 + number - began)] * (number - began <= 6)
            most = max(most, number - began)
        versions.append(versions[-1] + (np.mean(changes, axis=0) if changes else 0))
        clock.append(now)
    options = {"devices": Devices(speed=speed, **INSTANT), "concurrency": 8, "clients_per_round": 2}
    run = program.train(fed_buff(max_staleness=6), batched(), rounds=25, **options)
    np.testing.assert_allclose([r["clock"]["seconds"] for r in run.history], clock)
    assert max(r["staleness"]["max"] for r in run.history) == most > 6
    assert any(r["rejected"] for r in run.history)
    np.testing.assert_allclose(flat(run.weights), versions[-1], 1e-4, 1e-6)


def test_a_skipped_round_does_not_shift_the_past_weights():
    process, data = fed_buff(max_staleness=6), batched()
    states = [process.initialize()]
    for cohort, staleness in (["c1"], 0), (["c2"], 9), (["c3"], 0), (["c4"], 2):
        states.append(process.next(states[-1], data.datasets(cohort), staleness=[staleness])[0])
    w = [flat(process.get_model_weights(state)) for state in states]
    change = local_sgd(w[1], "c4", work("c4", 3)) - w[1]
    np.testing.assert_allclose(w[4], w[3] + change / np.sqrt(3), 1e-5)


def test_an_asynchronous_run_resumes_and_is_reported_against_time(tmp_path):
    options = {"devices": Devices(availability=0.5, period=3), "deadline": 0.2, "dropout": 0.2}
    options |= {"concurrency": 4, "clients_per_round": 2}
    options |= {"evaluate": evaluation(), "eval_data": batched()}
    train = functools.partial(program.train, fed_buff(max_staleness=6), batched(), **options)
    train(rounds=5, directory=tmp_path)
    assert train(rounds=12, directory=tmp_path).history == train(rounds=12).history
    with pytest.raises(program.RunError, match="devices/concurrency was 4 and is now 5"):
        train(rounds=13, directory=tmp_path, concurrency=5)
    assert "simulated seconds" in program.report(tmp_path).read_text("utf-8")


@pytest.mark.parametrize(
    ("asynchronous", "options", "message"),
    [
        (False, {"deadline": 3}, "need a clock"),
        (False, {"devices": SLOW, "concurrency": 3}, "build_fed_buff"),
        (True, {"devices": SLOW}, "concurrency="),
        (True, {"devices": SLOW, "concurrency": 3}, "give clients_per_round"),
        (False, {"devices": SLOW, "over_selection": 0.3, "clients_per_round": 2}, r"\[1, inf\)"),
        (False, {"devices": Devices(speed={"c0": 1})}, "no figure for 'c1'"),
        (True, {"devices": SLOW, "concurrency": 2, "clients_per_round": 2, "deadline": 1}, "lost"),
    ],
)
def test_what_cannot_be_simulated_is_refused(asynchronous, options, message):
    process = fed_buff(max_staleness=6) if asynchronous else fed_avg()
    with pytest.raises(ValueError, match=message):
        program.train(process, batched(), rounds=1, **options)


def test_a_private_run_refuses_cohorts_that_depend_on_other_clients():
    mean = covey.aggregators.private_mean(noise_multiplier=1, clip_norm=1, clients_per_round=2)
    process = learning.build_fed_avg(linear(), optax.sgd(0.05), aggregator=mean)
    with pytest.raises(ValueError, match="no privacy bound"):
        program.train(process, batched(), rounds=1, devices=Devices(availability=0.5))
