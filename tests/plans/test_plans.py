"""Reading a plan, making up files for it, and running it in simulation."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import statsmodels.formula.api as smf
from cli.conftest import covey as command  # noqa: F401
from plans import trial

import covey
from covey import queries
from covey.plans import methods, mock, read_plan, run

EVERY_METHOD = Path(__file__).with_name("every_method.toml")
PLAN = trial.VARIABLES + trial.FOUR


@pytest.fixture
def data(tmp_path):
    return trial.write(trial.rows(), tmp_path / "data")


@pytest.mark.parametrize(
    "old, new, words",
    [
        ('"cox"', '"coxph"', ["[analyses.death]", "method", "Write 'cox'"]),
        ("family =", "famly =", ["[analyses.relapse]", "famly", "Write 'family'"]),
        ('"binomial"', '"logistic"', ["[analyses.relapse]", "family", "binomial"]),
        ("~ arm + age", "~ arm + aeg", ["[analyses.relapse]", "formula", "'aeg'", "age"]),
        ("~ arm + age", "~ arm + record", ["[analyses.relapse]", "formula", "record"]),
        ("relapsed ~", "grade ~", ["[analyses.relapse]", "formula", "grade == 'high'"]),
        ('formula = "arm + age + grade"', "", ["[analyses.death]", "formula", "Add a line"]),
        ('"cox"', '"cox"\nweights = "cohort"', ["[analyses.death]", "weights", "propensity"]),
        ('"cox"', '"cox"\nmissing = "-9"', ["[analyses.death]", "missing", "[variables]"]),
        ('"cox"', '"cox"\nties = 3', ["[analyses.death]", "ties"]),
        ('"cox"', '"cox"\nwhere = "age >"', ["[analyses.death]", "where"]),
        ('= "arm + age + grade"', '= "arm + aeg"', ["[analyses.death]: formula: ", "'aeg'"]),
        ('"cox"', '"cox"\nstrata = "aeg"', ["[analyses.death]: strata: ", "'aeg'"]),
        ('"cox"', '"cox"\nstrata = "grade"\noffset = "grade"', ["[analyses.death]: offset: "]),
        ('time = "years"', 'time = "yaers"', [": time: ", "'yaers'"]),
        ('event = "died"', 'event = "grade"', [": event: ", "grade == 'high'"]),
        ("age >= 35", "weight >= 35", ["where", "weight"]),
        ("days / 365.25", "day / 365.25", ["[derived] years", "'day'"]),
        ('title = "A', 'tilte = "A', ["tilte", "Write 'title'"]),
        ("[analyses.death]", '[analyses."../death"]', ["that of its result's file"]),
        ("[analyses.death]", "[analyses.death", ["line"]),
    ],
)
def test_a_mistake_is_refused_when_the_plan_is_read(tmp_path, old, new, words):
    (path := tmp_path / "plan.toml").write_text(PLAN.replace(old, new))
    with pytest.raises(covey.InputError) as raised:
        read_plan(path)
    assert all(word in str(raised.value) for word in ["plan.toml", *words]), raised.value


def test_a_plan_gives_what_the_calls_and_the_pooled_rows_do(data, tmp_path):
    progress = run(tomllib.loads(PLAN), data, out=tmp_path / "results")
    assert progress.done and list(progress.analyses) == ["cohort", "curves", "relapse", "death"]
    rows = trial.rows().query("age >= 35")
    pooled = smf.logit("relapsed ~ arm + age + grade", rows).fit(disp=False)
    assert progress.analyses["relapse"]["terms"]["age"]["estimate"] == pytest.approx(
        pooled.params["age"]
    )
    page = Path(progress.report).read_text("utf-8")
    assert "A trial" in page and "age &gt;= 35" in page and "Death from any cause" in page
    assert "70001" not in page + "".join(
        path.read_text() for path in tmp_path.glob("results/*.json")
    )


def test_a_simulation_has_the_policy_of_sites(data):
    few = tomllib.loads(trial.VARIABLES + trial.RATES + trial.LOGISTIC)
    few["analyses"]["incidence"]["where"] = f"days < {trial.rows().days.nlargest(2).min()}"
    progress = run(few, data)
    assert (
        progress.done
        and list(progress.analyses) == ["relapse"]
        and "fewer than 5" in progress.failed["incidence"]
    )
    assert not run(few, data, min_rows=0).failed


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_every_method_runs_on_made_up_files(tmp_path, seed):
    plan = read_plan(EVERY_METHOD)
    assert {each.method for each in plan.analyses.values()} >= set(methods.STATISTICS)
    mock(plan, tmp_path / "mock", seed=seed)
    progress = run(plan, tmp_path / "mock", out=tmp_path / "results")
    assert not progress.failed and list(progress.analyses) == list(plan.analyses)


def test_the_commands(command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    Path("plan.toml").write_text(PLAN)
    assert len(command("mock plan.toml --out mock --json").json["files"]) == 6
    found = command("run plan.toml mock --out results --json").json
    assert found["done"] and found["waiting_for"] == [] and found["rounds"] <= 5
    assert "age" in found["analyses"]["death"]["terms"] and Path("results/report.html").exists()
    command("run plan.toml").refuses("covey mock plan.toml")
    command("run plan.toml mock --mailbox box").refuses("--mailbox is for a study")
    command("mock plan.toml --out results").refuses("has other files")


def test_a_derived_value_that_cannot_be_computed_is_no_gap(data):
    plan = tomllib.loads(trial.VARIABLES)
    plan["derived"] |= {"logged": "log(visits)", "often": "logged > 1", "gap": "days / visits"}
    model = {"method": "glm", "formula": "age ~ logged"}
    plan["analyses"] = {
        "term": model,
        "indirect": model | {"formula": "age ~ often"},
        "condition": model | {"formula": "age ~ arm", "where": "logged < 1"},
        "table": {"method": "table_one", "ignore": ["logged", "often"]},
        "guarded": model | {"where": ["visits > 0", "logged < 2"]},
        "unused": {"method": "table_one", "select": ["age"]},
    }
    progress = run(plan, data)
    assert list(progress.analyses) == ["guarded", "unused"]
    assert "days / visits is not finite" in progress.failed.pop("table")
    assert all("log(visits) is not finite" in why for why in progress.failed.values())
    rows = trial.rows().query("age >= 35 and 0 < visits < 8")
    pooled = smf.ols("age ~ logged", rows.assign(logged=np.log(rows.visits))).fit()
    assert progress.analyses["guarded"].params == pytest.approx(dict(pooled.params))


def test_a_later_report_has_all_of_the_plan_and_nothing_of_an_earlier_one(tmp_path):
    plan = tomllib.loads(trial.VARIABLES + trial.LOGISTIC + trial.RATES)
    plan["analyses"]["earlier"] = plan["analyses"]["incidence"] | {"title": "Dropped since"}
    mock(plan, tmp_path / "mock")
    run(plan, tmp_path / "mock", out=(out := tmp_path / "results"))
    assert "Paper (made-up rows)" in covey.stats.report(out, title="Paper").read_text("utf-8")
    del plan["analyses"]["earlier"]
    plan["analyses"]["nobody"] = plan["analyses"]["incidence"] | {"where": "age > 200"}
    plan["analyses"]["numbers"] = {"method": "stats", "select": ["age"]}
    page = Path(run(plan, trial.write(trial.rows(), tmp_path / "data"), out=out).report)
    first = page.read_text("utf-8")
    assert "nobody: No rows" in first and "Dropped since" not in first and "made-up" not in first
    assert (out / "numbers.json").exists() and not (out / "earlier.json").exists()
    assert covey.stats.report(out).read_text("utf-8") == first


def test_curves_do_not_give_away_the_few_events_of_a_group():
    rows = trial.rows().query("age >= 35").reset_index(drop=True)
    rows.loc[rows.query("grade == 'low' and died == 1").index[3:], "died"] = 0
    plan = tomllib.loads(trial.VARIABLES)
    curves = {"time": "years", "event": "died", "by": "grade"}
    plan["analyses"] = {
        "survival": curves | {"method": "kaplan_meier"},
        "incidence": curves | {"method": "cumulative_incidence", "cause": 1},
    }
    results = run(plan, rows, client="site").analyses
    events = rows.groupby("grade").died.sum()
    for name in plan["analyses"]:
        shown = {
            group: sum(curve.died) for group, curve in results[name].groups.items() if curve.died
        }
        assert shown == {events.idxmax(): events.max()}
        assert sum(np.isnan(curve.events) for curve in results[name].groups.values()) == 2


def test_a_rare_third_value_of_an_outcome_is_named_as_the_cause(tmp_path):
    rows = trial.rows().query("age >= 35").reset_index(drop=True)
    rows.loc[0, "relapsed"] = 9
    progress = run(tomllib.loads(trial.VARIABLES + trial.LOGISTIC), rows, client="site")
    assert "'0', '1', and some other value" in progress.failed["relapse"]


def test_the_lines_for_a_call_read_back():
    keywords = {"formula": 'y ~ I(x == "a\\b")', "at": [1, 2.5], "standard": {"65 +": 1, "é": 2}}
    entry = tomllib.loads(methods.lines_for("glm", keywords))["analyses"]["glm"]
    assert entry == {"method": "glm", **keywords}


def failures(tmp_path, derived, *analyses, rows=None):
    """Of a plan with these analyses, named by their positions. Three patients have the grade
    high."""
    rows = trial.rows() if rows is None else rows
    rows["age"] = rows.age.clip(35).replace(61, 62).mask(rows.index.isin([0, 1, 2]), 61)
    rows["grade"] = rows.grade.replace("high", "low").mask(rows.index.isin([3, 4, 5]), "high")
    plan = tomllib.loads(trial.VARIABLES + derived)
    plan["analyses"] = {f"a{position}": each for position, each in enumerate(analyses)}
    return run(plan, trial.write(rows, tmp_path / "data")).failed


def mean_of(variable, **more):
    return {"method": "glm", "formula": f"{variable} ~ 1", **more}


@pytest.mark.parametrize(
    "derived",
    [
        "x = \"2 * age + (grade == 'high')\"",
        'high = "grade == \'high\'"\nx = "days + age * high"',
        'x = "log(days + exp(-9 * abs(days - 700.3)) ** 9)"',
    ],
)
@pytest.mark.parametrize("analysis", [mean_of("x"), {"method": "table_one", "select": ["x"]}])
def test_each_step_of_a_derived_variable_rests_on_enough_people(tmp_path, derived, analysis):
    failed = failures(tmp_path, derived, analysis, mean_of("age"))
    assert list(failed) == ["a0"] and "in [derived] rests on fewer than 5" in failed["a0"]


def test_a_rare_derived_variable_costs_a_table_only_its_own_line(tmp_path):
    assert not failures(tmp_path, "high = \"grade == 'high'\"", {"method": "table_one"})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (mean_of("days", where="age > 60"), mean_of("days", where="age > 61")),
        (mean_of("days", where="age < 61"), mean_of("days", where="age > 61")),
        (mean_of("days", where="age > 60"), {"method": "table_one", "by": "age > 61"}),
        ({"method": "table_one", "by": "old"}, mean_of("days", where=["age > 61", "days > 0"])),
        (mean_of("I(age > 60)", where="days > 9"), mean_of("I(age > 61)", where="days > 9")),
        ({"method": "table_one"}, {"method": "glm", "formula": "days ~ I(age >= 62)"}),
    ],
)
def test_two_analyses_do_not_differ_by_a_few_people(tmp_path, first, second):
    failed = failures(tmp_path, 'old = "age > 60"', first, second)
    assert list(failed) == ["a1"] and "sets fewer than 5 people apart" in failed["a1"]
    assert not failures(tmp_path, 'old = "age > 70"', second | {"where": "age > 50"})


@pytest.mark.parametrize("other", [{"method": "table_one"}, {"method": "stats", "by": "grade"}])
def test_two_tables_do_not_differ_by_a_few_people_without_a_group(tmp_path, other):
    by_visits = {"method": "table_one", "by": "visits > 0", "select": ["days"]}
    for gaps, failed in [(0, []), (5, []), (1, ["a1"])]:
        rows = trial.rows()
        rows["visits"] = rows.visits.mask(rows.index.isin(range(10, 10 + gaps)))
        why = failures(tmp_path, "", by_visits, other | {"select": ["days", "grade"]}, rows=rows)
        assert list(why) == failed
    cure = why["a1"].split('"')[1]
    assert cure == "(visits > 0) is not missing"
    plan = tomllib.loads(trial.VARIABLES) | {
        "where": [cure],
        "analyses": {"a": by_visits, "b": other},
    }
    assert not run(plan, tmp_path / "data").failed


def test_a_finished_analysis_stands_against_one_that_is_put_before_it(tmp_path):
    failures(tmp_path, "", mean_of("days"))
    analyses = {"new": mean_of("days", where="age > 60"), "old": mean_of("days", where="age > 61")}
    plan = read_plan(tomllib.loads(trial.VARIABLES) | {"analyses": analyses})
    clients = plan.agreed(covey.data.read_table(tmp_path / "data", schema=plan.schema))
    clients = queries.with_policy(clients, queries.Policy())
    every_row = plan.cohort(clients, "new").filters[0].before
    queries.run(plan.checks.require(every_row, "new", finished=[]))
    with pytest.raises(covey.CoveyError, match="sets fewer than 5 people apart"):
        queries.run(plan.checks.require(every_row, "new", finished=["old"]))


def test_two_columns_of_a_query_do_not_differ_by_a_few_people(tmp_path):
    failures(tmp_path, "", mean_of("days"))
    for file in (tmp_path / "data").glob("*.csv"):
        (tmp_path / "sites" / file.stem).mkdir(parents=True)
        file.rename(tmp_path / "sites" / file.stem / "patients.csv")
    plan = {
        "variables": {"age": {"type": "number"}, "shifted": {"type": "number"}},
        "analyses": {"first": mean_of("age"), "second": mean_of("shifted")},
    }
    for grade, failed in (("high", ["second"]), ("low", [])):
        shifted = f"age + CASE WHEN grade = '{grade}' THEN days ELSE 0 END"
        plan["sql"] = f"SELECT age, {shifted} AS shifted FROM patients"
        assert list(run(plan, tmp_path / "sites").failed) == failed
