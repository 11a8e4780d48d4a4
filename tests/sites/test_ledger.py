"""A site's privacy budget: its own noise, its own ledger, and what it refuses."""

import json

import numpy as np
import pytest
from sites.helpers import audit, connect, make_study, threads
from typer.testing import CliRunner

import covey
from covey import privacy
from covey.cli.commands import app
from covey.privacy.mechanisms import RowNoise
from covey.sites import Refusal, SiteError, read_ledger
from covey.sites.ledger import Ledger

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
        lambda text: text.replace('"version": 1', '"version": 2'),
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
