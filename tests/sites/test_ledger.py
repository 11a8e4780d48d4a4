"""A site's privacy budget: its own noise, its own ledger, and what it refuses."""

import json
import threading

import numpy as np
import pytest
from sites.helpers import audit, connect, make_study, threads
from typer.testing import CliRunner

import covey
from covey import privacy
from covey.cli.commands import app
from covey.privacy.mechanisms import RowNoise
from covey.sites import Refusal, SiteError, read_ledger
from covey.sites.keys import Key
from covey.sites.ledger import Ledger, copies_for

PROGRAM = """
import numpy as np, optax, covey
from covey import learning

def load(path):
    return covey.Dataset.from_tensor_slices({"x": np.load(path), "y": np.zeros(8, "i")}).batch(4)

model = learning.FunctionalModel(
    initial_weights=np.zeros(20, "f"),
    predict_on_batch=lambda weights, x, training: x @ weights,
    loss=lambda output, label: output,
    input_spec="<x=float32[?,20],y=int32[?]>",
)
settings = {"noise_multiplier": 2.0, "clip_norm": 1.0, "sampling_rate": 0.25, "steps": 2}
private = learning.build_dp_sgd(model, optax.sgd(0.1), **settings)
seeded = learning.build_dp_sgd(model, optax.sgd(0.1), seed=0, **settings)
evaluation = learning.build_federated_evaluation(model)
"""
NAMES = "north", "south", "east"


@pytest.fixture(autouse=True)
def accountant(need):
    need("dp_accounting")


def after(steps):
    return privacy.spent(privacy.Gaussian(2.0), privacy.Poisson(0.25), steps, 1e-5).epsilon


@pytest.mark.slow
def test_sites_draw_their_own_noise_and_keep_their_budget_across_runs(tmp_path):
    study, state = make_study(tmp_path, NAMES, PROGRAM, questions=True), tmp_path / "north-state"
    np.save(tmp_path / "rows.npy", np.ones((8, 20), "f"))
    paths = dict.fromkeys(NAMES, tmp_path / "rows.npy")
    with threads(study, paths, epsilon=after(6)), connect(study, deadline=300) as sites:
        program = sites.program
        runs = [covey.program.train(program.private, sites, rounds=1, seed=0) for _ in range(2)]
        assert not np.allclose(runs[0].weights, runs[1].weights)
        assert runs[1].privacy.epsilon == after(2) and read_ledger(state).epsilon == after(4)
        with pytest.raises(Refusal, match="follows from a seed"):
            covey.program.train(program.seeded, sites, rounds=1)
        with pytest.raises(SiteError, match="'evaluation' uses its rows without noise"):
            program.evaluation(runs[0].weights, sites.datasets())
        with pytest.raises(SiteError, match=r"'data\.split' uses its rows without noise"):
            part = covey.data.split_within_clients(sites, 0.5)[0]
            program.private.next(program.private.initialize(), part.datasets())
        assert read_ledger(state).unprotected == ("the number of each client's rows",)

    with threads(study, paths, unprotected=["eval*"]), connect(study, deadline=300) as sites:
        with pytest.raises(SiteError, match="past its budget"):
            covey.program.train(sites.program.private, sites, rounds=2)
        sites.program.evaluation(runs[0].weights, sites.datasets())
    spent = read_ledger(state)
    assert spent.epsilon == after(6) and "evaluation" in spent.unprotected
    sent = [entry for entry in audit(study, "north", "upload") if entry["kind"] == "masked"]
    paid = [entry["epsilon"] for entry in audit(study, "north", "privacy")]
    assert paid == [after(2), after(4), after(6)]
    assert [entry["name"] for entry in sent] == ["private"] * 3 + ["evaluation"]


@pytest.mark.slow
def test_the_command_rehearses_a_budget(tmp_path, monkeypatch):
    make_study(tmp_path, NAMES, PROGRAM)
    np.save(tmp_path / "rows.npy", np.ones((8, 20), "f"))
    monkeypatch.chdir(tmp_path)

    def failed(flags):
        command = f"site study --key north.key --data rows.npy --rehearse --json {flags}"
        found = json.loads(CliRunner().invoke(app, command.split()).stdout)
        return {each["name"] for each in found if each["failed"]}

    assert failed("--epsilon 3") == {"seeded", "evaluation"}
    assert failed("--epsilon 0.1 --delta 1e-6 --unprotected evaluation") == {"seeded", "private"}


def test_a_ledger_counts_before_it_has_a_budget_and_a_refusal_costs_nothing(tmp_path):
    Ledger(tmp_path).charge([RowNoise(2.0, 0.25, 4)])
    Ledger(tmp_path).allow_exact("counts")
    Ledger(tmp_path).set_budget(after(5), None, ())
    for use in (RowNoise(2.0, 0.25, 2), RowNoise(0.0, 1e-9, 1), RowNoise(1e-160, 0.5, 1)):
        with pytest.raises(Refusal, match="past its budget"):
            Ledger(tmp_path).charge([use])
    with pytest.raises(Refusal, match="without noise"):
        Ledger(tmp_path).allow_exact("counts")
    Ledger(tmp_path).charge([RowNoise(2.0, 0.25, 1)])
    assert json.loads((tmp_path / "ledger.json").read_text()) == {
        "format": "covey ledger",
        "version": 1,
        "epsilon": after(5),
        "delta": 1e-5,
        "spent": [{"noise_multiplier": 2.0, "sampling_rate": 0.25, "steps": 5}],
        "unprotected": ["counts"],
    }
    Ledger(tmp_path).set_budget(np.inf, None, ())
    Ledger(tmp_path).charge([RowNoise(0.0, 1.0, 1)])
    assert Ledger(tmp_path).spent().epsilon == np.inf


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 0'),
        lambda text: text.replace('"steps": 4', '"steps": -4'),
    ],
)
def test_a_damaged_ledger_is_not_taken_for_an_empty_one(tmp_path, damage):
    Ledger(tmp_path).charge([RowNoise(2.0, 0.25, 4)])
    path = tmp_path / "ledger.json"
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match="Restore it"):
        Ledger(tmp_path)


def test_a_budget_needs_an_epsilon(tmp_path):
    with pytest.raises(ValueError, match="Give epsilon"):
        Ledger(tmp_path).set_budget(None, 1e-6, ())
    with pytest.raises(ValueError, match="not the state folder"):
        read_ledger(tmp_path)


STEPS = [RowNoise(2.0, 0.25, 4)]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts the site north, which dials nobody, and returns the budget that it logged."""
    study, stop = make_study(tmp_path, NAMES), threading.Event()
    (tmp_path / "north.csv").write_text("age\n50\n")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    stop.set()

    def start(state="state", key="north.key", **options):
        places = {"key": tmp_path / key, "data": tmp_path / "north.csv", "state": tmp_path / state}
        covey.sites.run_site(study.path, approve=study.digest, stop=stop, **places, **options)
        lines = (tmp_path / state / "audit.jsonl").read_text().splitlines()
        return [e for e in map(json.loads, lines) if e["event"] == "start"][-1].get("budget")

    return start


def ledger_of(folder, state="state"):
    return Ledger(folder / state, copies_for(Key.read(folder / "north.key")))


@pytest.mark.parametrize("change", ["folder", "lost", "backup", "moved key", "other user"])
def test_a_budget_and_its_steps_stay_with_the_key(start, tmp_path, monkeypatch, change):
    start()
    path, where = tmp_path / "state" / "ledger.json", {"state": "elsewhere"}
    backup = path.read_bytes()
    assert start(epsilon=3) == 3
    ledger_of(tmp_path).charge(STEPS)
    if change in ("lost", "backup"):
        where = {"state": "state"}
        path.unlink() if change == "lost" else path.write_bytes(backup)
    elif change == "moved key":
        (tmp_path / "keys").mkdir()
        where["key"] = (tmp_path / "north.key").rename(tmp_path / "keys" / "north.key")
    elif change == "other user":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))
    assert start(**where) == 3 and start(**where, epsilon=3) == 3
    assert read_ledger(tmp_path / where["state"]).epsilon == after(4)
    assert start(**where, epsilon=np.inf) is None and start(**where) is None


def test_two_sites_with_one_key_spend_one_budget(start, tmp_path):
    start("one"), start("two")
    one, two = (ledger_of(tmp_path, state) for state in ("one", "two"))
    one.set_budget(after(6), None, ())
    one.charge(STEPS)
    with pytest.raises(Refusal, match="past its budget"):
        two.charge(STEPS)
    with pytest.raises(Refusal, match="without noise"):
        two.allow_exact("counts")


def test_a_ledger_that_is_lost_with_all_its_copies_stops_the_site(start, tmp_path):
    start(epsilon=3)
    for path in (tmp_path / "state/ledger.json", *copies_for(Key.read(tmp_path / "north.key"))):
        path.unlink()
    for options in ({}, {"epsilon": 3}):
        with pytest.raises(covey.InputError, match=r"ledger\.json is missing"):
            start(**options)
    with pytest.raises(covey.InputError, match="is missing"):
        read_ledger(tmp_path / "state")
    assert start(epsilon=np.inf) is None


def test_a_rehearsal_sets_no_budget(start, tmp_path):
    places = {"key": tmp_path / "north.key", "data": tmp_path / "north.csv"}
    covey.sites.rehearse(tmp_path / "study", epsilon=1, **places)
    assert start() is None and not (tmp_path / "home").exists()
