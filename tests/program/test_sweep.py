import csv
import io
import warnings

import numpy as np
import optax
import pytest
from program.runs import batched, chain, evaluation, linear

from covey import learning, program


def trial(seed, rate):
    process = learning.build_fed_avg(linear(), optax.sgd(rate), shuffle=True, seed=seed)
    return {"process": process, "data": batched(), "clients_per_round": 3}


def test_runs_equal_train_and_share_their_compiled_code(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_COMPILATION_CACHE", str(cache := tmp_path / "cache"))
    common = {"rounds": 4, "evaluate": evaluation(), "eval_data": batched()}
    program.sweep(trial, {"rate": [0.03]}, seeds=[5], **common)
    compiled = set(cache.iterdir())
    found = program.sweep(trial, {"rate": [0.01, 0.1]}, seeds=2, **common)
    assert compiled and set(cache.iterdir()) == compiled
    runs = [program.train(**trial(seed, 0.1), **common, seed=seed) for seed in (0, 1)]
    losses = [run.history[-1]["eval"]["loss"] for run in runs]
    table = found.table()
    expected = {"eval/loss": np.mean(losses), "eval/loss std": np.std(losses, ddof=1)}
    assert table.rows[1] == pytest.approx({"rate": 0.1, "seeds": 2} | expected, 1e-4)
    assert "vary the cohorts, the shuffling. They do not vary the data" in table.note


def made_up(seed, rate, name="a", calls=None):
    """Its accuracy after n rounds is n / 10 at the rate 1, less elsewhere, and 0.01 more a seed."""

    def metrics(number):
        calls is None or calls.append(rate)
        return {"eval": {"accuracy": number / 10 - abs(rate - 1) + seed / 100}}

    return {"process": chain(metrics), "data": batched()}


def test_a_table_has_means_spreads_and_the_rounds_to_a_target(tmp_path):
    grids = [{"name": ["a_&b"], "rate": np.array([0.5, 1, 2])}, {"name": "=c", "rate": [1.2, 3]}]
    found = program.sweep(made_up, grids, rounds=8, directory=tmp_path)
    with pytest.warns(UserWarning, match=r"best rate for =c is 1\.2, at the edge") as caught:
        best = found.best("rate")
    assert len(caught) == 1
    table = best.table(last=2, target=0.615)
    first = {"name": "a_&b", "rate": 1, "seeds": 3, "eval/accuracy": 0.76, "reached": 3}
    first |= {"eval/accuracy std": 0.01, "rounds to 0.615": 20 / 3, "rounds to 0.615 std": 3**-0.5}
    assert table.rows[0] == pytest.approx(first)
    assert table.rows[1]["reached"] == 1 and np.isnan(table.rows[1]["rounds to 0.615"])
    assert r"a\_\&b & 1.0 & 3 & 0.760 $\pm$ 0.010 & 3 & 6.67 $\pm$ 0.58 \\" in table.to_latex()
    assert [row["name"] for row in csv.DictReader(io.StringIO(table.to_csv()))] == ["a_&b", "'=c"]
    assert table.to_pandas()["eval/accuracy"].tolist() == pytest.approx([0.76, 0.56])
    rounds, values = best.curves()["=c, rate 1.2"]
    np.testing.assert_allclose(values, rounds / 10 - 0.2 + [[0], [0.01], [0.02]], atol=1e-9)
    page = program.report(tmp_path).read_text("utf-8")
    assert "15 runs of 5 settings" in page and "a_&amp;b" in page and page.count("<polyline") == 5


def test_a_sweep_resumes_and_grows(tmp_path):
    calls = []

    def sweep(rates, rounds):
        grid = {"rate": rates, "calls": {"counted": calls}}
        return program.sweep(made_up, grid, seeds=1, rounds=rounds, directory=tmp_path)

    sweep([1], 3)
    assert len(sweep([1, 2], 4).directories) == 2 and calls == [1] * 4 + [2] * 4


def test_a_run_that_diverged_is_never_the_best_and_shows_as_such():
    def diverging(seed, rate):
        loss = np.nan if (rate, seed) == (3, 1) else abs(rate - 2.9)
        return {"process": chain(lambda _: {"train": {"loss": loss}}), "data": batched()}

    found = program.sweep(diverging, {"rate": [3, 2, 1]}, seeds=2, rounds=1)
    assert np.isnan(found.table().rows[0]["train/loss"])
    with warnings.catch_warnings(action="error"):
        assert found.best("rate").table().rows[0]["rate"] == 2


def test_runs_that_differ_in_more_than_the_seed_are_named(tmp_path):
    program.sweep(made_up, {"rate": [1, 2]}, seeds=1, rounds=2, directory=tmp_path)
    program.sweep(made_up, {"rate": 2}, seeds=[1], rounds=3, dropout=0.1, directory=tmp_path)
    with pytest.warns(UserWarning, match="of rate 2"):
        table = program.compare(tmp_path).table()
    assert [row["rounds"] for row in table.rows] == [2, 2.5]
    assert "unequal rounds: 2, 3" in table.note and "dropout was 0.0 and is now 0.1" in table.note
    assert "They do not vary" in program.sweep(made_up, {"rate": 1}, rounds=1).table().note
    assert "They vary" not in program.sweep(made_up, {"rate": 1}, rounds=1).table().note


def test_a_metric_that_one_run_lacks_is_blank(tmp_path):
    program.train(chain(), batched(), rounds=2, directory=tmp_path / "a")
    program.train(**made_up(0, 1), rounds=2, directory=tmp_path / "b")
    runs = program.compare(tmp_path)
    np.testing.assert_equal([row["eval/accuracy"] for row in runs.table().rows], [np.nan, 0.2])
    assert "0.200" in program.report(tmp_path).read_text("utf-8")
    with pytest.raises(ValueError, match="No run has eval/auc"):
        runs.table("eval/auc")


def test_runs_outside_a_sweep_are_compared_by_their_folders(tmp_path):
    folders = [tmp_path / name for name in ("slow", "fast")]
    for folder, speed in zip(folders, (1, 2), strict=True):
        devices = program.Devices(speed=speed, spread=0, download=np.inf, upload=np.inf)
        program.train(**made_up(0, 1), rounds=5, directory=folder, devices=devices)
    rows = program.compare(folders).table(target=0.25).rows
    assert [(row["run"], row["seconds to 0.25"]) for row in rows] == [("slow", 36), ("fast", 18)]
    assert ">seconds<" in program.report(folders, tmp_path / "both.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"rate": []}, {}, "must have values"),
        ({"seed": [1]}, {}, "seeds go in"),
        ({"rate": [optax.sgd(0.1)]}, {}, "Label each"),
        ({"rate": range(1000), "name": range(1000)}, {}, "1 to 100,000 runs"),
        ({"rate": [1]}, {"log": "all.csv"}, "its own log"),
    ],
)
def test_a_bad_sweep_is_refused(grid, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        program.sweep(made_up, grid, rounds=1, **options)


def test_a_rate_that_diverges_at_once_does_not_end_the_sweep():
    with pytest.warns(UserWarning, match="No round of the 2 counted"):
        found = program.sweep(trial, {"rate": [1e38, 0.1]}, seeds=1, rounds=2)
    diverged, trained = (row["train/loss"] for row in found.table("train/loss").rows)
    assert np.isfinite(trained) and (diverged is None or np.isnan(diverged))
