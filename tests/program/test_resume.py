import collections
import dataclasses
import datetime
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import optax
import pytest
import safetensors.numpy
from program import runs
from program.runs import assert_same, bits, chain, letters

from covey import learning
from covey.program import RunError, journal, open_run, report, train

VERSION_1 = Path(__file__).with_name("run_v1")


def go(directory, rounds=10, process=None, data=None, **options):
    options = {"clients_per_round": 2, "checkpoint_every": 2} | options
    return train(
        process or chain(), data or letters(), rounds=rounds, directory=directory, **options
    )


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def saved(directory):
    return sorted(int(path.stem) for path in directory.glob("checkpoints/*.json"))


def test_ten_rounds_equal_four_and_six(tmp_path):
    runs.train_fed_adam(4, directory=tmp_path)
    seen = []
    resumed = runs.train_fed_adam(10, directory=tmp_path, callback=seen.append)
    assert_same(resumed, runs.train_fed_adam(10))
    assert seen == resumed.history[4:]
    assert_same(runs.train_fed_adam(10, directory=tmp_path, callback=pytest.fail), resumed)

    opened = open_run(tmp_path)
    assert (opened.history, opened.settings) == (resumed.history, resumed.settings)
    assert (opened.stopped, opened.weights_round) == ("rounds", resumed.weights_round)
    assert bits(opened.weights) == bits(resumed.weights)
    np.testing.assert_equal(
        safetensors.numpy.load_file(tmp_path / "weights.safetensors"), resumed.weights
    )


def test_clients_keep_their_state(tmp_path):
    cohorts = [["a", "b"], ["b", "c"], ["a", "b"]]
    for rounds in (1, 2, 3):
        run = train(runs.counting(), letters(), rounds=rounds, cohorts=cohorts, directory=tmp_path)
    assert run.state.clients == {"a": {"seen": 2}, "b": {"seen": 3}, "c": {"seen": 1}}
    assert run.state.server == 2 + 3 + 5


Pair = collections.namedtuple("Pair", "z a")


@dataclasses.dataclass
class Box:
    content: object


def test_any_state_comes_back_exactly(tmp_path):
    state = {
        "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "kinds": [
            np.ones(2, ml_dtypes.bfloat16),
            np.True_,
            np.uint64(2**64 - 1),
            np.complex128(1j),
        ],
        "pair": Pair(None, Box(np.float32("nan"))),
        "a.b": np.int8(1),
        "a": {"b": np.int8(2), 3: np.zeros((0, 2))},
        "adam": optax.adam(0.1).init({"w": np.ones(2, np.float32)}),
        "text": ("é\0", b"\xff", np.array([["x"], ["y"]], object), 2**40, 0.1),
    }
    process = SimpleNamespace(initialize=lambda: state, next=lambda state, cohort: (state, ()))
    go(tmp_path, 1, process)
    resumed = go(tmp_path, 2, process)
    assert resumed.state is not state
    assert bits(resumed.state) == bits(state)
    assert open_run(tmp_path).weights["a"]["b"] == 2


def test_a_folder_of_version_1_resumes(tmp_path):
    opened = open_run(VERSION_1)
    assert opened.settings["custom"] == {"note": "version 1"}
    assert opened.history == runs.train_version_1(4).history
    assert opened.weights == runs.train_version_1(4).weights
    shutil.copytree(VERSION_1, tmp_path / "run")
    assert_same(runs.train_version_1(9, tmp_path / "run"), runs.train_version_1(9))


def test_checkpoints_come_by_rounds_or_by_time(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(journal, "time", clock)
    process = chain(lambda number: setattr(clock, "now", clock.now + 3) or {})
    kept = {2: [6, 8, 10], None: [4, 8, 10], datetime.timedelta(seconds=20): [0, 7, 10]}
    for place, (every, expected) in enumerate(kept.items()):
        go(tmp_path / str(place), 10, process, checkpoint_every=every)
        assert saved(tmp_path / str(place)) == expected


def test_slow_checkpoints_come_less_often(monkeypatch):
    clock = SimpleNamespace(now=5.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(journal, "time", clock)
    schedule = journal.Schedule(None)
    schedule.saved(began=0.0)
    clock.now = 104.0
    assert not schedule.is_due(1)
    clock.now = 105.0
    assert schedule.is_due(1)


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "one bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "other value": lambda content: content.replace(b'"waited": 0', b'"waited": 1') + b" ",
    "other JSON": lambda content: b"[]",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["json", "safetensors"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, damage, suffix):
    go(tmp_path, 6)
    path = tmp_path / f"checkpoints/00000006.{suffix}"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.warns(UserWarning, match="round 6 is damaged.*from round 4"):
        resumed = go(tmp_path)
    assert_same(resumed, go(None))
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 10


@pytest.mark.parametrize("pattern", ["*.safetensors", "*"])
def test_a_run_without_a_whole_checkpoint_is_left_alone(tmp_path, pattern):
    go(tmp_path, 6)
    for path in tmp_path.glob(f"checkpoints/{pattern}"):
        path.unlink()
    before = contents(tmp_path)
    with pytest.raises(RunError, match="Restore"):
        go(tmp_path)
    assert contents(tmp_path) == before


def test_a_damaged_log_costs_only_its_metrics(tmp_path):
    go(tmp_path, 6)
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(b'{"round": 2', b"\xff") + b'{"round": 7, "coh')
    with pytest.warns(UserWarning, match="metrics of 1 round are lost"):
        assert [record["round"] for record in open_run(tmp_path).history] == [1, 2, 3, 4, 5, 6]
    with pytest.warns(UserWarning, match="metrics of 1 round are lost"):
        resumed = go(tmp_path)
    whole = go(None)
    whole.history[1] = {"round": 2}
    assert_same(resumed, whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clients_per_round": 3}, "sampling/clients_per_round was 2 and is now 3"),
        ({"seed": 1}, "sampling/seed was 0 and is now 1"),
        ({"dropout": 0.5}, "sampling/dropout was 0.0 and is now 0.5"),
        ({"data": letters("abcdf")}, "data/client ids was"),
        ({"data": letters().preprocess(lambda ds: ds.take(2))}, "data/content was"),
        ({"settings": {"mean": 1.00001}}, "custom/mean was 1.0 and is now 1.00001"),
        ({"process": chain(settings={"probe": [1.001]})}, r"process/probe was \[1.0\]"),
        ({"evaluate": dict}, "evaluation was not set"),
        ({"rounds": 3}, "has done 4 rounds"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, change, message):
    usual = {"process": chain(settings={"probe": [1.0]}), "settings": {"mean": np.float32(1)}}
    go(tmp_path, 4, **usual)
    before = contents(tmp_path)
    with pytest.raises(RunError, match=message):
        go(tmp_path, **usual | change)
    assert contents(tmp_path) == before
    alike = {"process": chain(settings={"probe": [1.00001]}), "checkpoint_every": 3}
    assert len(go(tmp_path, **usual | alike).history) == 10


def optimised(probe, words=None, **more):
    readable = {"readable": {"client optimizer": words}} if words else {}
    return chain(settings={"client optimizer": [probe], **readable, **more})


def test_readable_settings_are_stored_and_shown_but_never_compared(tmp_path):
    go(tmp_path, 1, optimised(0.125, "sgd(0.1)"))
    stored = json.loads((tmp_path / "run.json").read_text())["settings"]["process"]
    assert stored["readable"] == {"client optimizer": "sgd(0.1)"}
    page = report(tmp_path).read_text(encoding="utf-8")
    assert "<dt>client optimizer</dt><dd>sgd(0.1)</dd>" in page
    assert "0.125" not in page
    assert len(go(tmp_path, 2, optimised(0.125, "other words")).history) == 2
    assert len(go(tmp_path, 3, optimised(0.125)).history) == 3


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("sgd(0.1)", "sgd(0.5)", "was sgd(0.1) and is now sgd(0.5)"),
        (None, "sgd(0.5)", "was [0.1] and is now [0.5]"),
        ("sgd(schedule)", "sgd(schedule)", "was [0.1] and is now [0.5]"),
    ],
)
def test_a_difference_is_put_in_words_where_those_tell_it(tmp_path, before, after, message):
    go(tmp_path, 1, optimised(0.1, before))
    with pytest.raises(RunError) as refusal:
        go(tmp_path, 2, optimised(0.5, after))
    assert str(refusal.value).splitlines()[1:-1] == [f"  process/client optimizer {message}"]


def test_a_setting_that_the_stored_run_lacks_is_a_difference_once_it_is_set(tmp_path):
    go(tmp_path, 1, optimised(0.1), settings={})
    assert len(go(tmp_path, 2, optimised(0.1, "sgd(0.1)", new=None), settings={}).history) == 2
    with pytest.raises(RunError, match="process/new was not set and is now 0"):
        go(tmp_path, 3, optimised(0.1, new=0), settings={})
    with pytest.raises(RunError, match="custom/readable was not set"):
        go(tmp_path, 3, optimised(0.1), settings={"readable": {"a": "b"}})


def test_another_optimiser_and_other_rows_are_refused(tmp_path):
    go(tmp_path, 1, runs.fed_adam(), runs.batched())
    other = learning.build_fed_avg(runs.linear(), optax.sgd(0.5), optax.adam(0.1), shuffle=True)
    with pytest.raises(RunError, match="client optimizer"):
        go(tmp_path, 2, other, runs.batched())
    for data in (runs.batched(shift=1e-3), runs.batched(size=2)):
        with pytest.raises(RunError, match="data/content"):
            go(tmp_path, 2, runs.fed_adam(), data)


def test_hand_picked_cohorts_may_grow_but_not_change(tmp_path):
    def picked(cohorts):
        return go(tmp_path, len(cohorts), clients_per_round=None, cohorts=cohorts)

    picked([["a"], ["b"]])
    with pytest.raises(RunError, match="other cohorts"):
        picked([["c"], ["b"], ["c"]])
    assert [record["names"] for record in picked([["a"], ["b"], ["c"]]).history] == list("abc")


def test_a_call_that_failed_in_its_first_round_may_be_corrected(tmp_path):
    with pytest.raises(TypeError):
        go(tmp_path, 2, runs.fed_adam(), runs.rows())
    assert len(go(tmp_path, 2, runs.fed_adam(), runs.batched()).history) == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "mine", "holds notes.txt"),
        ("metrics.jsonl", "{}", "holds metrics.jsonl"),
        ("run.json", '{"version": 1, "settings": {}}', "not covey's"),
        ("run.json", "{", "damaged"),
        ("run.json", json.dumps({"format": "covey run", "version": 2}), "version 2. Upgrade"),
    ],
)
def test_a_folder_that_is_no_run_is_not_touched(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RunError, match=message):
        go(tmp_path)
    with pytest.raises(RunError, match="is a file"):
        go(tmp_path / name)
    with pytest.raises(RunError):
        open_run(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: text.encode()}


def test_two_runs_cannot_write_one_folder(tmp_path):
    def intrude(record):
        with pytest.raises(RunError, match="Another run is writing"):
            go(tmp_path)
        opened = open_run(tmp_path)
        assert (len(opened.history), opened.stopped) == (record["round"], None)

    assert_same(go(tmp_path, 3, callback=intrude), go(None, 3))


@pytest.mark.parametrize("name", ["status.json", "code.json", "weights.safetensors"])
def test_a_file_of_a_newer_covey_is_not_misread(tmp_path, name):
    go(tmp_path, 2)
    path = tmp_path / name
    path.write_bytes(re.sub(rb'(version\\?": )1', rb"\g<1>7", path.read_bytes(), count=1))
    with pytest.raises(RunError, match=f"{name} has version 7. Upgrade"):
        open_run(tmp_path)
        go(tmp_path, 3)
