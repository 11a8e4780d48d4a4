"""A site answers only the plan that it approved. The coordinator's own checks are taken away."""

import contextlib
import datetime
from pathlib import Path

import numpy as np
import pytest
from plans import trial
from sites.helpers import audit, connect, free_port, threads
from sites.network import Network, estimates

import covey
from covey.sites import Refusal, catalog
from covey.sites.planned.catalog import PlanCatalog

PLAN = trial.VARIABLES + trial.LOGISTIC


@pytest.fixture
def network(tmp_path):
    url = f"https://127.0.0.1:{free_port()}"
    return Network(tmp_path, trial.write(trial.rows(), tmp_path / "data"), PLAN, url=url)


def online(network):
    return threads(network.study, {name: network.data / f"{name}.csv" for name in network.names})


@contextlib.contextmanager
def with_another_plan(network, text):
    """The coordinator's sites, which it asks by its own edited copy of the plan."""
    (network.folder / "edited.toml").write_text(text)
    plan = covey.plans.read_plan(network.folder / "edited.toml")
    with online(network), connect(network.study) as sites:
        vars(sites.study)["plan"] = plan
        yield sites._present(), plan


def fit(sites, plan, **more):
    planned = plan.analyses["relapse"].analysis({}, **more)
    return covey.queries.run(planned.reported(plan.cohort(sites, "relapse")))


def test_over_https_a_plan_takes_as_few_rounds(tmp_path):
    data, url = trial.write(trial.rows(), tmp_path / "data"), f"https://127.0.0.1:{free_port()}"
    network = Network(tmp_path, data, trial.VARIABLES + trial.FOUR, url=url)
    with online(network):
        progress = network.run(mailbox=None)
    assert progress.done and len(progress.analyses) == 4
    assert len(audit(network.study, "north", "request")) == progress.rounds + 1 <= 6
    assert "cohort, curves, relapse, death" in str(
        covey.sites.read_audit(network.state("north")).asked
    )
    simulated = covey.plans.run(tmp_path / "plan.toml", data).analyses["death"]
    assert estimates(progress.analyses["death"]) == pytest.approx(estimates(simulated), 1e-9)
    assert network.run(mailbox=None).done  # with no site there


@pytest.mark.parametrize(
    "old, new",
    [
        ("arm + age + grade", "arm + age"),
        ("age >= 35", "age >= 36"),
        ('where = ["age >= 35"]', ""),
        ('family = "binomial"', 'family = "poisson"'),
        ('family = "binomial"', 'family = "binomial"\nwhere = "age != 47"'),
        ('years = "days / 365.25"', 'years = "days"'),
    ],
)
def test_a_site_takes_formulas_and_conditions_from_its_own_copy(network, old, new):
    with (
        with_another_plan(network, PLAN.replace(old, new)) as (sites, plan),
        pytest.raises(covey.CoveyError, match="plan"),
    ):
        fit(sites, plan)
    assert any(audit(network.study, name, "refusal") for name in network.names)


def test_a_site_refuses_open_questions(network, monkeypatch):
    with online(network), connect(network.study) as sites:
        with pytest.raises(
            Refusal, match=r'\[analyses.glm\]\nmethod = "glm"\nformula = "visits ~ age"'
        ):
            covey.stats.glm(sites, "visits ~ age")
        monkeypatch.setattr(PlanCatalog, "require_open_questions", lambda *_: None)
        monkeypatch.setattr(
            PlanCatalog,
            "reference",
            lambda _, request: catalog.Reference(
                request.name, covey.formats.records.to_json(request.settings())
            ),
        )
        with pytest.raises(covey.CoveyError, match="too few answered"):
            covey.stats.glm(sites, "visits ~ age")
    events = [event for name in network.names for event in audit(network.study, name)]
    assert any(event["event"] == "refusal" for event in events)
    assert all(event["kind"] == "description" for event in events if event["event"] == "upload")


def test_a_site_answers_only_so_many_rounds(network):
    network.amend("most_rounds = 2" + PLAN)
    progress = network.finish()
    assert "allows 2 rounds" in progress.failed["relapse"] and network.visits == 4
    with online(network):
        assert "allows 2 rounds" in network.run(mailbox=None).notes[0]
    network.amend(PLAN)
    assert list(network.finish().analyses) == ["relapse"]


def test_a_site_counts_each_question_across_restarts(network):
    network.amend("most_rounds = 500" + PLAN)
    asked = []
    with with_another_plan(network, PLAN) as (sites, plan):
        analysis, cohort = plan.analyses["relapse"].analysis({}), plan.cohort(sites, "relapse")
        covey.queries.run(covey.queries.recorded(analysis.reported(cohort), asked))
    step = asked[-1][-1]
    most = sum(
        each.request.most_asks
        for each in plan.asked("relapse")
        if type(each.request) is type(step.query)
    )
    answered = 0
    with pytest.raises(covey.CoveyError, match="allows no more rounds"):
        for _ in range(2):
            with with_another_plan(network, PLAN) as (sites, plan):
                for _ in range(most // 2 + 1):
                    moved = {
                        k: v * (1 + 1e-6 * (answered + 1))
                        if np.asarray(v).dtype == np.float64
                        else v
                        for k, v in step.broadcast.items()
                    }
                    covey.queries.run(
                        step.query.ask(plan.cohort(sites, "relapse").clients, **moved)
                    )
                    answered += 1
    assert most // 2 < answered < most


def test_an_amendment_shows_what_differs_and_keeps_what_is_finished(network):
    first = network.finish()
    before, old = len(audit(network.study, "north", "request")), network.study.digest
    network.amend(PLAN.replace("A trial", "The trial") + trial.RATES)
    shown = " ".join(repr(covey.sites.protocol_of(network.study)).split())
    assert old in shown and "Adds the analysis incidence" in shown and 'was "A trial"' in shown
    with pytest.raises(Refusal, match="not the one that was approved"):
        network.visit("north", approve=old)
    assert list(network.run().analyses) == ["relapse"]
    trial.write(trial.rows(seed=1), network.data)
    second = network.finish()
    assert estimates(second.analyses["relapse"]) == estimates(first.analyses["relapse"])
    assert second.analyses["incidence"]["flow"]["analysed"] == first.analyses["relapse"]["nobs"]
    assert "Step" not in str(audit(network.study, "north", "request")[before:])


def test_a_trial_run_does_not_pass_for_the_results(network, tmp_path):
    covey.plans.mock(tmp_path / "plan.toml", tmp_path / "mock")
    page = Path(
        covey.plans.run(tmp_path / "plan.toml", tmp_path / "mock", out=tmp_path / "results").report
    )
    assert "made-up rows" in page.read_text("utf-8")
    network.advance()
    assert {path.name for path in page.parent.iterdir()} == {page.name, "_plan.json"}
    assert "odds" not in page.read_text("utf-8")
    assert "odds" not in covey.stats.report(page.parent).read_text("utf-8")


def test_sites_answer_nothing_after_the_last_day(network, monkeypatch):
    today = datetime.datetime.now(datetime.UTC).date()
    network.amend(until=today)
    network.advance()
    assert f"nothing after {today}" in repr(covey.sites.protocol_of(network.study))

    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls, zone=None):
            return super().now(zone) + datetime.timedelta(1)

    monkeypatch.setattr(datetime, "datetime", Tomorrow)
    with pytest.raises(Refusal, match=f"ended on {today}"):
        network.visit("north")
    network.amend(until="never")
    assert "no end date" in repr(covey.sites.protocol_of(network.study))


def test_the_protocol_and_the_rehearsal_say_what_leaves(network, tmp_path):
    page = (
        covey.sites.protocol_of(network.study).save(tmp_path / "protocol.html").read_text("utf-8")
    )
    for words in (
        "relapsed ~ arm + age + grade",
        "ogistic regression",
        "at most",
        network.study.digest,
    ):
        assert words in page
    _, rehearsed = covey.sites.rehearse(
        network.study.path, key=tmp_path / "north.key", data=network.data / "north.csv"
    )
    assert rehearsed["name"] == "the analysis relapse" and rehearsed["failed"] is None
    assert {upload["kind"] for upload in rehearsed["uploads"]} == {"masked"}
    assert all(
        upload["for"].partition(": ")[2] in page.replace("&#x27;", "'")
        for upload in rehearsed["uploads"]
    )


def test_a_study_says_what_sites_are_to_answer(tmp_path):
    data = trial.write(trial.rows(), tmp_path / "data")
    with pytest.raises(covey.InputError, match=r"plan.*program.*questions"):
        Network(tmp_path, data)


TABULAR = """
[analyses.summary]
method = "stats"
by = "arm"
select = ["age", "grade"]

[analyses.look]
method = "inspect"
label = "arm"
select = ["age"]

[analyses.risk]
method = "train"
label = "relapsed"
model = "trees"
rounds = 2
ignore = ["days", "years", "visits"]
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_plan_describes_its_table_and_trains_a_model(tmp_path):
    data, url = trial.write(trial.rows(), tmp_path / "data"), f"https://127.0.0.1:{free_port()}"
    network = Network(tmp_path, data, trial.VARIABLES + TABULAR, url=url)
    with online(network):
        progress = network.run(mailbox=None)
        with connect(network.study) as sites, pytest.raises(Refusal, match='method = "stats"'):
            covey.tabular.stats(sites, by="grade")
    assert progress.done and progress.failed == {}
    summary, risk = progress.analyses["summary"], progress.analyses["risk"]
    kinds = {name: each["kind"] for name, each in summary["groups"]["drug"]["columns"].items()}
    assert kinds == {"age": "numbers", "grade": "text"}
    assert risk["features"] == ["age", "arm", "grade", "died"] and risk["clients"] == {}
    simulated = covey.plans.run(tmp_path / "plan.toml", data).analyses["risk"]
    assert risk["overall"] == pytest.approx(simulated["overall"])
