import csv
import json
import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from program import runs
from program.runs import batched, bits, chain, evaluation, fed_adam, letters, train_fed_adam

import covey
from covey.program import ClientIdDataSource, EarlyStopping, train
from covey.templates import IterativeProcess


def names(run):
    return [record["names"].split() for record in run.history]


def test_it_equals_a_loop_written_by_hand():
    process, data = fed_adam(), batched()
    run = train(process, data, rounds=4, clients_per_round=3, seed=5)
    iterator, state = ClientIdDataSource(data.client_ids, seed=5).iterator(), process.initialize()
    for record in run.history:
        state, metrics = process.next(state, data.datasets(iterator.select(3)))
        assert record["train"] == metrics["train"]
    assert [record["round"] for record in run.history] == [1, 2, 3, 4]
    assert bits(run.state) == bits(state)
    assert bits(run.weights) == bits(process.get_model_weights(state))
    assert (run.stopped, run.weights_round, run.privacy) == ("rounds", 4, None)


def test_it_drives_a_process_of_ones_own(tmp_path):
    initialize = covey.federated_computation(lambda: covey.federated_value(0, covey.SERVER))

    @covey.federated_computation("int32@SERVER", "{int32*}@CLIENTS")
    def add_up(total, data):
        added = covey.federated_sum(covey.sequence_sum(data))
        return covey.federated_map(lambda a, b: a + b, (total, added)), added

    process = IterativeProcess(initialize, add_up)
    train(process, letters(), rounds=1, clients_per_round=2, directory=tmp_path)
    run = train(process, letters(), rounds=3, clients_per_round=2, directory=tmp_path)
    assert run.state == run.weights == 18
    assert run.history[2] == {"round": 3, "cohort_size": 2, "value": 6}


def test_a_state_of_two_parts_is_not_taken_for_state_and_metrics():
    initialize = covey.federated_computation(lambda: covey.federated_value((0, 0), covey.SERVER))
    state_type = initialize.type_signature.result
    same = covey.federated_computation(lambda state, data: state, state_type, "{int32*}@CLIENTS")
    with pytest.raises(TypeError, match=r"pair \(state, metrics\)"):
        train(IterativeProcess(initialize, same), letters(), rounds=1)


def test_ways_to_choose_cohorts():
    def cohorts(**options):
        return names(train(chain(), letters(), rounds=2, **options))

    assert cohorts() == cohorts(sampling_rate=1) == [list("abcde")] * 2
    assert cohorts(cohorts=[["b", "a"], []]) == [["b", "a"], []]
    assert cohorts(cohorts=lambda n: {"e", "abc"[n]}) == [["b", "e"], ["c", "e"]]
    assert cohorts(clients_per_round=3) == cohorts(clients_per_round=3, seed=0)
    assert cohorts(clients_per_round=3) != cohorts(clients_per_round=3, seed=1)


def test_dropout_thins_the_same_cohorts():
    options = {"rounds": 300, "sampling_rate": 0.5}
    full = train(chain(), letters(), **options)
    thin = train(chain(), letters(), dropout=0.25, **options)
    for invited, came, record in zip(names(full), names(thin), thin.history, strict=True):
        assert set(came) <= set(invited)
        assert (record["cohort_size"], record["dropped"]) == (len(came), len(invited) - len(came))
    invited, came = (sum(map(len, names(run))) for run in (full, thin))
    assert invited == pytest.approx(750, abs=60)
    assert came / invited == pytest.approx(0.75, abs=0.05)


def test_evaluation_sees_the_weights_after_its_round():
    run = train_fed_adam(6)
    assert [record["round"] for record in run.history if "eval" in record] == [3, 6]
    weights = fed_adam().get_model_weights(run.state)
    assert run.history[5]["eval"] == evaluation()(weights, batched().datasets())["eval"]


@pytest.mark.parametrize(
    ("values", "rule", "best", "last"),
    [
        ([5, 3, 4, 3, 1], {}, 2, 4),
        ([5, 3, 4, 2, 9, 9, 0], {}, 4, 6),
        ([math.nan, 3, math.nan, -math.inf, 0], {}, 2, 4),
        ([math.nan, math.nan, 1], {}, 2, 2),
        ([5, 4.6, 4.5, 0], {"min_delta": 0.5}, 1, 3),
        ([1, 2, 0, 2, 5], {"mode": "max"}, 2, 4),
    ],
)
def test_early_stopping_returns_the_best_weights(tmp_path, values, rule, best, last):
    options = {
        "evaluate": lambda state: {"loss": values[state["round"] - 1]},
        "early_stopping": EarlyStopping(patience=2, **rule),
        "directory": tmp_path,
    }
    for rounds in range(1, len(values) + 1):  # with a restart after every round
        run = train(chain(), letters(), rounds=rounds, **options)
    assert (run.stopped, len(run.history), run.state["round"]) == ("early stopping", last, last)
    assert run.weights["round"] == run.weights_round == best
    assert covey.program.open_run(tmp_path).weights["round"] == best


def odd_metrics(number):
    return {
        "train": {"loss": np.float32("nan" if number == 1 else "inf"), "low": -np.float32(0.5)},
        "=SUM(A1)": "=1+1",
        "matrix": np.eye(2, dtype=ml_dtypes.bfloat16),
        "huge": np.zeros((200, 200)),
        "clients": [{"update": np.ones(3)}] * 5,
        **({"late": np.True_} if number > 1 else {}),
    }


def test_logs_are_strict_json_and_safe_csv(tmp_path):
    seen, paths = [], [tmp_path / "log.jsonl", tmp_path / "new" / "log.csv"]
    run = train(chain(odd_metrics), letters(), rounds=3, log=paths, callback=seen.append)
    lines = paths[0].read_text().splitlines()
    first, second, _ = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert (first["train"], second["train"]["loss"]) == ({"loss": None, "low": -0.5}, "Infinity")
    assert (first["matrix"], first["huge"]) == ([[1, 0], [0, 1]], "float64[200, 200]")
    rows = list(csv.DictReader(paths[1].read_text().splitlines()))
    assert [(row["round"], row["train/loss"], row["late"]) for row in rows] == [
        ("1", "", ""),
        ("2", "inf", "True"),
        ("3", "inf", "True"),
    ]
    assert (rows[0]["'=SUM(A1)"], rows[0]["train/low"]) == ("'=1+1", "-0.5")
    assert "clients" not in first and "clients" not in run.history[0]
    assert (len(seen[0]["clients"]), seen[0]["client_ids"]) == (5, list("abcde"))


def test_odd_metrics_come_back_from_the_folder(tmp_path):
    run = train(chain(odd_metrics), letters(), rounds=2, directory=tmp_path)
    assert covey.program.open_run(tmp_path).history == run.history
    assert math.isnan(run.history[0]["train"]["loss"])


def test_a_log_never_replaces_other_data(tmp_path):
    (tmp_path / "patients.csv").write_text("round,age\n1,50\n")
    with pytest.raises(FileExistsError, match="not a log"):
        train(chain(), letters(), rounds=1, log=tmp_path / "patients.csv")
    assert (tmp_path / "patients.csv").read_text() == "round,age\n1,50\n"


@pytest.mark.slow
def test_tensorboard_has_each_round_once(tmp_path, need):
    events = need("tensorboardX.proto.event_pb2")
    process = chain(lambda number: {"train": {"loss": number / 2}})
    for rounds in (2, 4):
        train(process, letters(), rounds=rounds, directory=tmp_path, tensorboard=tmp_path / "board")
    (path,) = (tmp_path / "board").iterdir()
    content, found = path.read_bytes(), []
    while content:  # a record is a length, a checksum, an event and another checksum
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = events.Event.FromString(content[12:end]), content[end + 4 :]
        found += [
            (event.step, v.simple_value) for v in event.summary.value if v.tag == "train/loss"
        ]
    assert found == [(1, 0.5), (2, 1.0), (3, 1.5), (4, 2.0)]


def test_the_bar_shows_only_on_a_terminal(capsys, monkeypatch):
    process = chain(lambda number: {"train": {"loss": 0.25}})
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    train(process, letters(), rounds=2)
    monkeypatch.setenv("FORCE_COLOR", "1")
    train(process, letters(), rounds=2, progress=False)
    assert capsys.readouterr() == ("", "")
    train(process, letters(), rounds=2)
    shown = capsys.readouterr().err
    assert "2/2" in shown and "train/loss 0.25" in shown


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rounds": 0}, ValueError, "rounds must be at least 1"),
        ({"rounds": 2.0}, TypeError, "whole number"),
        ({"clients_per_round": 6}, ValueError, "only 5 clients"),
        ({"clients_per_round": 2, "sampling_rate": 0.5}, ValueError, "only one of"),
        ({"sampling_rate": math.nan}, ValueError, "sampling_rate"),
        ({"dropout": 1}, ValueError, "dropout"),
        ({"seed": "x"}, TypeError, "seed"),
        ({"cohorts": [["a"]]}, ValueError, "2 rounds need 2 cohorts"),
        ({"cohorts": [["a", "a"]] * 2}, ValueError, "'a' more than once"),
        ({"cohorts": [["z"]] * 2}, KeyError, "no client 'z'"),
        ({"cohorts": ["a", "b"]}, TypeError, "list of client ids"),
        ({"eval_data": letters()}, ValueError, "needs evaluate"),
        ({"early_stopping": EarlyStopping()}, ValueError, "watches 'eval/loss', but"),
        ({"evaluate": lambda _: {"eval": [{"loss": 1.0}]}}, TypeError, "each client's own"),
        ({"epsilon": 1.0}, ValueError, "private aggregator"),
        ({"log": "metrics.txt"}, ValueError, r"\.jsonl or \.csv"),
        ({"checkpoint_every": 0}, ValueError, "checkpoint_every"),
        ({"settings": {"f": len}}, TypeError, "JSON"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        train(chain(), letters(), **{"rounds": 2} | options)


def test_only_a_loss_needs_no_mode():
    with pytest.raises(ValueError, match='mode="max"'):
        EarlyStopping("eval/accuracy")


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_round_that_nobody_joins_is_skipped_if_the_process_cannot_run_it(by_hand):
    def step(state, sums):
        if by_hand:
            totals = covey.federated_sum(sums), covey.federated_sum(sums)
            mean = covey.federated_map(lambda a, b: 3 * a / b, totals)
        else:
            mean = covey.federated_mean(sums)
        return covey.federated_map(lambda a, b: a + b, (state, mean)), {"loss": mean}

    options = {"dropout": 0.7, "early_stopping": EarlyStopping("loss", patience=99)}
    run = train(runs.own_round(step), letters("ab"), rounds=12, **options)
    empty = [record["cohort_size"] == 0 for record in run.history]
    assert any(empty) and [record.get("skipped", False) for record in run.history] == empty
    assert run.state == 3 * empty.count(False)


def test_preprocessing_varies_by_round_and_client_and_resumes(tmp_path):
    rows = covey.data.FromTensorSlicesClientData({name: np.arange(1000) for name in "ab"})

    def drawn(seed=0):
        varied = rows.preprocess_by_round(lambda ds, _, seed: ds.shuffle(seed=seed), seed=seed)
        return varied.preprocess(lambda ds: ds.take(3).batch(3))

    def seen(cohort):
        return [ds.columns().tolist() for ds in cohort]

    process = SimpleNamespace(initialize=int, next=lambda s, cohort: (s, {"rows": seen(cohort)}))
    for rounds in (1, 3):
        run = train(process, drawn(), rounds=rounds, directory=tmp_path)
    by_hand = [seen(drawn().in_round(number).datasets()) for number in (1, 2, 3)]
    assert [record["rows"] for record in run.history] == by_hand
    assert len({tuple(own) for cohort in by_hand for own in cohort}) == 6
    assert seen(drawn(seed=1).in_round(1).datasets()) != by_hand[0]
    assert str(drawn().element_type) == "int64[?]"
    with pytest.raises(ValueError, match="in_round"):
        drawn().datasets()
    with pytest.raises(ValueError, match="Split the clients first"):
        covey.data.split_within_clients(drawn())


@pytest.mark.parametrize("name", ["dropout", "sampling_rate", "epsilon"])
def test_text_for_a_number_is_a_value_error(name):
    process = runs.private(covey.privacy.Gaussian(1.0))
    with pytest.raises(ValueError, match=f"{name} must be a number"):
        train(process, letters(), rounds=1, **{name: "0.5"})
