import functools
import json
import shutil

import numpy as np
import optax
import pytest
from program import runs
from program.runs import letters

from covey import aggregators, learning, privacy
from covey.privacy.mechanisms import Gaussian, Tree
from covey.program import EarlyStopping, RunError, open_run, report, sweep, train
from covey.program.store import Folder


@pytest.fixture(autouse=True)
def dp(need):
    return need("dp_accounting")


def private(mechanism=None):
    return runs.private(mechanism or Gaussian(2.0))


def exact(dp, releases):
    return dp.get_epsilon_gaussian(2.0 / releases**0.5, 1e-5)


def rdp(dp, event, count, **options):
    return dp.rdp.RdpAccountant(**options).compose(event, count).get_epsilon(1e-5)


def test_poisson_sampling_is_accounted_at_its_rate_before_dropout(dp):
    run = train(private(), letters(), rounds=20, sampling_rate=0.02, dropout=0.5)
    event = dp.PoissonSampledDpEvent(0.02, dp.GaussianDpEvent(2.0))
    for number in (1, 20):
        expected = dp.pld.PLDAccountant().compose(event, number).get_epsilon(1e-5)
        assert run.history[number - 1]["epsilon"] == pytest.approx(expected, rel=1e-3)
    assert (run.privacy.epsilon, run.privacy.delta) == (run.history[-1]["epsilon"], 1e-5)
    assert "Poisson" in run.privacy.bound


@pytest.mark.slow
def test_a_fixed_size_never_gets_the_poisson_figure(dp):
    run = train(private(), letters(), rounds=20, clients_per_round=1)
    event = dp.SampledWithoutReplacementDpEvent(5, 1, dp.GaussianDpEvent(1.0))
    expected = rdp(dp, event, 20, neighboring_relation=dp.NeighboringRelation.REPLACE_ONE)
    assert run.privacy.epsilon == pytest.approx(expected)
    assert "1 of 5 clients sampled without replacement" in run.privacy.bound


def test_hand_picked_cohorts_are_accounted_by_the_busiest_client(dp, tmp_path):
    cohorts = [["a", "b"], ["c"], ["b", "c"], ["a"], ["b"]]
    for rounds in (2, 5):
        run = train(private(), letters(), rounds=rounds, cohorts=cohorts, directory=tmp_path)
    expected = [exact(dp, times) for times in (1, 1, 2, 2, 3)]
    assert [record["epsilon"] for record in run.history] == pytest.approx(expected)
    stopped = train(private(), letters(), rounds=5, cohorts=cohorts, epsilon=expected[3] + 0.01)
    assert (len(stopped.history), stopped.privacy.epsilon) == (4, pytest.approx(expected[3]))


def test_tree_aggregation_takes_picked_cohorts_and_no_sampling(dp, tmp_path):
    run = train(private(Tree(2.0)), letters(), rounds=4, cohorts=[["a"], ["b"], ["c"], ["d"]])
    assert run.privacy.epsilon == pytest.approx(exact(dp, 3))  # 3 levels
    with pytest.raises(ValueError, match="Pick the cohorts yourself"):
        train(private(Tree(2.0)), letters(), rounds=4, sampling_rate=0.5, directory=tmp_path)
    assert not list(tmp_path.iterdir())


def test_it_stops_before_passing_the_budget_and_a_larger_one_goes_on(dp, tmp_path):
    go = functools.partial(train, private(), letters(), rounds=100, directory=tmp_path)
    with pytest.raises(ValueError, match="first round would spend"):
        go(epsilon=0.5)
    for budget in (5.0, 5.0, 8.0):
        run = go(epsilon=budget)
        done = len(run.history)
        assert exact(dp, done) <= budget < exact(dp, done + 1)
        assert (run.stopped, run.state["round"]) == ("privacy budget", done)
        assert open_run(tmp_path).privacy == run.privacy
    with pytest.raises(RunError, match="privacy/delta"):
        go(delta=1e-3)


def test_a_restart_spends_the_same(tmp_path):
    aggregator = aggregators.private_mean(noise_multiplier=2, clip_norm=1, clients_per_round=0.16)
    process = learning.build_fed_avg(runs.linear(), optax.sgd(0.01), aggregator=aggregator)
    go = functools.partial(train, process, runs.batched(), sampling_rate=0.02)
    go(rounds=50, directory=tmp_path)
    resumed, whole = go(rounds=100, directory=tmp_path), go(rounds=100)
    assert [r["epsilon"] for r in resumed.history] == [r["epsilon"] for r in whole.history]
    assert set(process.unprotected) < set(whole.privacy.unprotected)
    assert np.all(go(rounds=1, sampling_rate=0.011).weights["w"] != 0)  # even if nobody came


def test_a_run_that_names_no_accountant_stays_with_rdp(dp, tmp_path):
    go = functools.partial(train, private(), letters(), directory=tmp_path)
    go(rounds=1)
    stored = json.loads((tmp_path / "run.json").read_text())
    assert stored["settings"]["privacy"].pop("accountant") == "pld"
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert go(rounds=3).privacy.epsilon == pytest.approx(rdp(dp, dp.GaussianDpEvent(2.0), 3))


def test_other_noise_for_a_run_by_rdp_gets_a_hint(tmp_path):
    def claim(noise):
        process = {"aggregator": f"private_mean({noise})"}
        with Folder(tmp_path).claimed({"process": process, "privacy": {"accountant": "rdp"}}):
            (tmp_path / "metrics.jsonl").write_text('{"round": 1}')

    claim(2.0)
    with pytest.raises(RunError, match=r"(?s)is now 'private_mean\(1.9\)'.*accounted by RDP"):
        claim(1.9)


@pytest.mark.slow
def test_noise_chosen_for_a_budget_lasts_for_its_rounds():
    plan = {"epsilon": 1.0, "delta": 1e-5, "rounds": 10}
    for noise in (
        privacy.noise_for(privacy.Poisson(0.1), **plan),
        privacy.noise_multiplier(sampling_rate=0.1, accountant="pld", **plan),
    ):
        run = train(private(Gaussian(noise)), letters(), sampling_rate=0.1, **plan)
        assert run.stopped == "rounds" and 0.999 < run.privacy.epsilon <= 1


def test_rounds_lost_in_a_crash_are_named(tmp_path):
    go = functools.partial(train, private(), letters(), checkpoint_every=4)

    def crash(record):  # what a kill now would leave
        if record["round"] == 6:
            shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=lambda *_: ["run.lock"])

    whole = go(rounds=8, directory=tmp_path / "run", callback=crash)
    assert open_run(tmp_path / "killed").privacy.epsilon == whole.history[5]["epsilon"]
    for _ in range(2):
        resumed = go(rounds=8, directory=tmp_path / "killed")
        assert resumed.privacy.epsilon == whole.privacy.epsilon
        (added,) = set(resumed.privacy.unprotected) - set(whole.privacy.unprotected)
        assert "lost in a crash and run again (2)" in added


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"evaluate": dict}, "evaluation metrics"),
        ({"early_stopping": EarlyStopping("round", mode="max")}, "early stopping"),
        ({"seed": 1}, "knows the sampler's seed"),
        ({"directory": "run"}, "random state"),
        ({"unprotected": ["the columns' means"]}, "the columns' means"),
    ],
)
def test_what_the_guarantee_leaves_out_is_named(options, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    go = functools.partial(train, private(), letters(), rounds=1, sampling_rate=0.02)
    assert named not in " ".join(go().privacy.unprotected)
    assert named in " ".join(go(**options).privacy.unprotected)


def test_a_private_run_samples_in_secret_unless_seeded():
    go = functools.partial(train, private(), letters(), rounds=30, sampling_rate=0.5)
    assert go().history != go().history


def test_a_denominator_far_from_the_cohort_is_pointed_out():
    with pytest.warns(UserWarning, match="divides by 100 clients but a round has about 5"):
        train(private(Gaussian(2.0, clients_per_round=100)), letters(), rounds=1)


def test_a_sweep_samples_in_secret_but_a_stored_one_goes_on_as_it_began(tmp_path):
    def swept(name, rounds=30):
        common = {"rounds": rounds, "sampling_rate": 0.5, "directory": tmp_path / name}
        given = {"process": private(), "data": letters()}
        return open_run(sweep(lambda seed: given, {}, seeds=1, **common).directories[0])

    first = swept("first")
    assert first.history != swept("second").history
    assert swept("first", 31).history[:30] == first.history
    seeded = tmp_path / "seeded" / first.directory.name
    options = {"sampling_rate": 0.5, "settings": first.settings["custom"]}
    train(private(), letters(), rounds=2, seed=0, directory=seeded, **options)
    assert swept("seeded", 3).settings["sampling"]["seed"] == 0


def test_a_run_that_hides_clients_names_none_and_is_its_owners_alone(tmp_path):
    run = train(private(), letters(), rounds=1, directory=tmp_path / "run")
    run.attach_evaluation({"loss": 2}, {"ann7": {"loss": 3}, "bob7": {"loss": 1}})
    run.attach_data_summary({"ann7": 2, "bob7": 5}, {"ann7": {"ill": 2}, "bob7": {"well": 5}})
    stored = json.loads((run.directory / "data.json").read_text())
    assert stored["sizes"] == {"#1": 2, "#2": 5} and stored["label_counts"]["#2"] == {"well": 5}
    assert "ann7" not in (run.directory / "evaluation.json").read_text()
    (run.directory / "data.json").write_text(json.dumps(stored).replace("#1", "ann7"))  # as it was
    assert "ann7" not in report(run.directory).read_text("utf-8")
    assert run.directory.stat().st_mode & 0o777 == 0o700
