"""What a resumed run notices of its code."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optax
import pytest
from program import runs
from program.runs import letters, own_round

import covey
from covey import aggregators, learning
from covey.program import RunError, train
from covey.program.fingerprint import fingerprint


def mapping(function):
    return own_round(lambda state, sums: (covey.federated_map(function, state), {}))


def in_numpy(k):
    return covey.python_computation(lambda s: np.float32(s + k), returns="float32")


class Stepper:
    def __init__(self, step):
        self.step, self.calls = step, 0

    def initialize(self):
        return 0

    def next(self, state, cohort):
        self.calls += 1
        return state + self.step, {}


def fed_avg(**options):
    return learning.build_fed_avg(runs.linear(), optax.sgd(0.1), **options)


def kit(k):
    def server_step(server, change):
        return server.apply({name: k * x for name, x in change.items()})

    options = {"client_optimizer": optax.sgd(0.1)}
    return learning.kit.build_algorithm(
        "own", runs.linear(), lambda c: c.train(), server_step, **options
    )


EDITS = {
    "jax": lambda k: mapping(lambda s: s + k),
    "array": lambda k: mapping(lambda s: (s + np.full(3, k, np.float32)).sum()),
    "python": lambda k: mapping(in_numpy(k)),
    "literal": lambda k: own_round(lambda s, _: (covey.federated_value(1.0 * k, covey.SERVER), {})),
    "start": lambda k: own_round(lambda state, _: (state, {}), start=float(k)),
    "object": Stepper,
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_round_is_refused(name, tmp_path):
    for rounds in (1, 2):
        train(EDITS[name](1), letters(), rounds=rounds, directory=tmp_path)
    with pytest.raises(RunError, match=r"other code.*the process's"):
        train(EDITS[name](5), letters(), rounds=2, directory=tmp_path)


@pytest.mark.parametrize(
    "build",
    [
        kit,
        lambda k: fed_avg(weighting=lambda work: work.examples**k),
        lambda k: fed_avg(aggregator=aggregators.gathering("own", lambda rows: rows[k])),
    ],
)
def test_the_parts_of_an_algorithm_count(build):
    assert fingerprint(build(1).round) == fingerprint(build(1).round) != fingerprint(build(2).round)


@pytest.mark.slow
def test_a_pytorch_layers_settings_count(need):
    torch = need("torch")

    def code(rate):
        module = torch.nn.Sequential(torch.nn.Dropout(rate), torch.nn.Linear(2, 1))
        spec = "<x=float32[?,2],y=float32[?,1]>"
        model = learning.from_torch(
            module, loss=torch.nn.MSELoss(), input_spec=spec, engine="native"
        )
        return fingerprint(learning.build_fed_avg(model, torch.optim.SGD).round).code

    assert code(0.1) == code(0.1) != code(0.9)


def defined(source):
    names = {}
    exec(source, names)
    return fingerprint(names["f"])


def test_python_counts_by_what_it_does():
    source = "C = {'k': 2, 'rounds': 5}\ndef g(x): return x * C['k']\n"
    source += "def f(x):\n y = g(x)\n return dict(a=y) if y else 0"
    for old, new in [("y", "z"), ("5", "6"), (" y = g(x)", ' "Text."\n # more\n y = g(\n x)')]:
        assert defined(source.replace(old, new)) == defined(source)
    for old, new in [("2", "3"), ("*", "+"), ("a=", "b="), ("if y", "if not y")]:
        assert defined(source.replace(old, new)) != defined(source)


def test_logs_counters_and_clocks_are_no_edit(tmp_path):
    process, seen, log = Stepper(1), [], SimpleNamespace(rows={})

    def evaluate(weights):
        seen.append(weights)
        log.rows[weights] = len(seen)
        return {"seconds": time.perf_counter() - start}

    for rounds in (1, 2, 3):
        start = time.perf_counter()
        train(process, letters(), rounds=rounds, evaluate=evaluate, directory=tmp_path)
    assert seen == [1, 2, 3]


def test_an_edited_evaluate_must_measure_the_same(tmp_path):
    def go(evaluate):
        return train(Stepper(1), letters(), rounds=2, evaluate=evaluate, directory=tmp_path)

    go(lambda w: {"loss": w + w})
    assert go(lambda w: {"loss": 2 * w}).history[-1]["eval"] == {"loss": 4}
    with pytest.raises(RunError, match="evaluate changed"):
        go(lambda w: {"loss": 3 * w})


@pytest.mark.parametrize(
    "edited",
    [lambda ds: ds.take(50).batch(64), lambda ds: ds.take(60).batch(8)],
)
def test_preprocessing_counts_whatever_the_first_clients_size(tmp_path, edited):
    sizes = [5] * 101 + [100] + [5] * 100
    rows = covey.data.FromTensorSlicesClientData(
        {str(i): np.arange(n) for i, n in enumerate(sizes)}
    )
    train(
        Stepper(1), rows.preprocess(lambda ds: ds.take(50).batch(8)), rounds=1, directory=tmp_path
    )
    with pytest.raises(RunError, match="preprocessing of data"):
        train(Stepper(1), rows.preprocess(edited), rounds=2, directory=tmp_path)


def test_what_cannot_be_compared_resumes_and_is_compared_from_then_on(tmp_path):
    def go(step):
        return train(Stepper(step), letters(), rounds=1, directory=tmp_path)

    go(1)
    path = tmp_path / "code.json"
    note = json.loads(path.read_text())
    path.write_text(json.dumps(note | {"versions": {"jax": "0.1"}}))
    with pytest.warns(UserWarning, match="another version of jax"):
        go(2)
    path.unlink()
    go(3)
    with pytest.raises(RunError, match="other code"):
        go(1)


def test_code_that_failed_may_be_mended(tmp_path):
    def go(next_):
        process = SimpleNamespace(initialize=int, next=next_)
        return train(process, letters(), rounds=3, directory=tmp_path)

    with pytest.raises(ZeroDivisionError):
        go(lambda state, _: (state + 1, {"x": 1 / (2 - state)}))
    with pytest.warns(UserWarning, match="failed, and the process's round has changed"):
        assert go(lambda state, _: (state + 1, {})).state == 3
    with pytest.raises(RunError, match="other code"):
        go(lambda state, _: (state + 5, {}))


def several():
    return fingerprint(runs.fed_adam().round, kit(2).round, runs.evaluation(), runs.chain().next)


@pytest.mark.slow
def test_another_process_finds_the_same_fingerprints():
    code = "from program.test_edits import several; print(several())"
    options = {"cwd": Path(__file__).parents[1], "text": True}
    found = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, **options
        )
        for seed in "12"
    }
    assert found == {f"{several()}\n"}
