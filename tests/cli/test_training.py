"""That `covey train` trains well: on real data, and with each of its choices."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from covey import privacy, program

pytestmark = pytest.mark.slow

HEART = "--columns age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"


@pytest.fixture
def train(covey, write, tmp_path):
    """Trains on the inputs `x` and the label `y`, dealt out to some clients in turn."""

    def run(x, y, clients, flags=""):
        columns = {f"x{index}": column for index, column in enumerate(x.T)}
        table = write(tmp_path / "t.csv", columns | {"y": y, "site": np.arange(len(y)) % clients})
        return covey("train", table, "--client site --label y --out", tmp_path / "run", flags)

    return run


def inputs(rows):
    return np.random.default_rng(0).normal(size=(rows, 2))


def test_the_four_hospitals_go_through_every_command(covey, shared, tmp_path):
    heart, run = shared / "data/heart", tmp_path / "run"
    flags = f"{HEART} --label num --one-vs-rest 0 --categorical cp,restecg,thal --json"
    seen = covey("inspect", heart, flags).json
    assert [client["rows"] for client in seen["clients"].values()] == [303, 294, 123, 200]
    assert set(seen["columns"]["thal"]["commonest"]) == {"3", "6", "7"}  # one writes 3.0
    trained = covey("train", heart, flags, "--out", run).json
    assert trained["overall"]["accuracy"] > 0.77 and trained["overall"]["auc"] > 0.85
    assert covey("evaluate", run, heart, "--json").json["overall"] == trained["overall"]
    one = covey("evaluate", run, heart / "processed.va.data", "--json").json
    assert one["clients"] == {"processed.va": trained["clients"]["processed.va"]}
    rows = covey("predict", run, heart).rows
    assert len(rows) == 920 and {row["prediction"] for row in rows} == {"0", "not 0"}
    lines = (heart / "processed.va.data").read_text().splitlines()
    with_header = [line.rpartition(",")[0] for line in (HEART.split()[1], *lines)]
    (tmp_path / "new.csv").write_text("\n".join(with_header))
    again = covey("predict", run, tmp_path / "new.csv").rows
    assert [row["prediction"] for row in again] == [row["prediction"] for row in rows[-200:]]
    assert covey("report", run).code == 0
    assert "processed.switzerland" in (run / "report.html").read_text("utf-8")


def test_the_example_comes_near_flambys_accuracies(shared):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/heart_flamby.py")
    means = example["main"](shared / "data/heart")
    assert means == pytest.approx({"FedAvg": 0.748, "FedAdam": 0.779}, abs=0.04)


def test_regression_finds_the_noise_floor_in_the_labels_unit(covey, train, tmp_path):
    x = inputs(3000)
    y = 1e6 + 30 * x[:, 0] - 40 * x[:, 1] + np.random.default_rng(1).normal(0, 5, 3000)
    found = train(x * [1e-4, 1e4] + [0, 1e9], y, 3, "--json").json["overall"]
    assert (found["rmse"], found["baseline_rmse"]) == pytest.approx((5, 50), rel=0.1)
    predicted = [
        row["prediction"]
        for row in covey("predict", tmp_path / "run", tmp_path / "t.csv", "--json").json
    ]
    assert np.sqrt(np.mean((predicted - y) ** 2)) == pytest.approx(5, rel=0.1)


def test_the_mlp_learns_what_no_line_separates(train):
    x = inputs(600)
    found = train(x, x[:, 0] * x[:, 1] > 0, 4, "--model mlp --rounds 40 --json").json
    assert found["classes"] == ["false", "true"] and found["overall"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("algorithm", "aggregator", "stored"),
    [
        ("fedavg", "median", ("fed_avg", "median")),
        ("fedadam", "krum", ("fed_avg", "krum")),
        ("fedyogi", "trimmed-mean", ("fed_avg", "trimmed_mean")),
        ("fedadagrad", "mean", ("fed_avg", "mean")),
        ("fedsgd", "mean", ("fed_sgd", "mean")),
        ("fedprox", "clipped", ("fed_prox", "clipped")),
        ("mime-lite", "mean", ("mime_lite", "mean")),
        ("scaffold", "mean", ("scaffold", "mean")),
    ],
)
def test_each_algorithm_and_aggregator_learns(train, tmp_path, algorithm, aggregator, stored):
    x, flags = inputs(400), f"--algorithm {algorithm} --aggregator {aggregator} --rounds 30 --json"
    assert train(x, x[:, 0] > x[:, 1], 8, flags).json["overall"]["accuracy"] > 0.9
    process = program.open_run(tmp_path / "run").settings["process"]
    assert (process["algorithm"], process["aggregator"].partition("(")[0]) == stored


def test_clients_of_one_row_are_held_out_whole(covey, train, tmp_path):
    x = inputs(100)
    result = train(x, x[:, 0] > 0, 100, "--rounds 10")
    assert "whole clients" in result.err and "on 80 rows at 80 clients" in result.out
    found = covey("evaluate", tmp_path / "run", tmp_path / "t.csv", "--json").json
    assert (found["scored"], found["rows"]["test"]) == ("held-out", 20)


def test_a_private_run_spends_its_budget_and_names_the_rest(covey, train, need, tmp_path):
    need("dp_accounting")
    x, flags = inputs(1200), "--epsilon 4 --delta 1e-5 --rounds 20"
    found = train(x, x[:, 0] > 0, 400, f"{flags} --json").json
    settings = program.open_run(tmp_path / "run").settings
    assert settings["sampling"] == {
        "kind": "Poisson",
        "sampling_rate": 0.25,
        "dropout": 0,
        "seed": None,
    }
    noise = float(settings["process"]["aggregator"].partition("=")[2].partition(",")[0])
    plan = {"sampling_rate": 0.25, "rounds": 20, "delta": 6e-6, "accountant": "pld"}
    assert found["privacy"]["preprocessing"] == pytest.approx({"epsilon": 1.6, "delta": 4e-6})
    assert privacy.epsilon(noise_multiplier=noise, **plan) == pytest.approx(2.4, rel=1e-3)
    assert 3.99 < found["privacy"]["epsilon"] <= 4 and found["privacy"]["delta"] == pytest.approx(
        1e-5
    )
    assert found["rounds"] == 20 and found["overall"]["accuracy"] > 0.85
    covey("report", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "took a further" not in page and "epsilon, at delta 1e-05" in page
    for text in (str(found["privacy"]), page, train(x, x[:, 0] > 0, 400, flags).out):
        assert "writes the model without them" in " ".join(text.split())
    train(x, x[:, 0] > 0, 400, f"{flags} --rounds 40").refuses("--rounds was 20")
