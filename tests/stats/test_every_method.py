"""What holds for every method: it asks only what it declares, in few rounds, and its result is
stored, replayed and reported."""

import collections
import json
import subprocess
import sys

import numpy as np
import pytest

from covey import frame, queries, stats
from covey.sites.built_in import request_class
from covey.stats.base import read_result
from covey.stats.methods.cox import Cox
from covey.stats.methods.cumulative_incidence import CumulativeIncidence
from covey.stats.methods.fine_gray import FineGray
from covey.stats.methods.glm import Glm
from covey.stats.methods.kaplan_meier import KaplanMeier
from covey.stats.methods.propensity import Propensity
from covey.stats.methods.rates import Rates
from covey.stats.methods.table_one import TableOne
from covey.stats.methods.validate import Validate

TIMES = {"time": "time", "event": "died"}
CAUSES = {"time": "time", "event": "cause", "cause": 1}
NUMBERS = ("age", "bmi", "years", "w", "cost", "visits", "time", "level", "fits")
LEVELS = {"rx": ["placebo", "drug"], "sex": ["f", "m"], "grade": [1, 2, 3], "cause": [0, 1, 2]}
SCHEMA = {
    "variables": {name: {"type": "number"} for name in NUMBERS}
    | {name: {"type": "number"} for name in ("ill", "died", "better")}
    | {name: {"type": "category", "levels": levels} for name, levels in LEVELS.items()}
}
BALANCE = Propensity("rx == 'drug' ~ age + sex")

# Each is made from a function that runs other analyses.
ANALYSES = {
    "table": lambda _: TableOne(by="rx"),
    "weighted table": lambda ask: TableOne(by="rx", weights=ask(BALANCE)),
    "propensity": lambda _: Propensity("ill ~ age", estimand="att", stabilise=True, trim=0.3),
    "logistic": lambda _: Glm("ill ~ age + grade + rx", family="binomial"),
    "subgroups": lambda _: Glm("cost ~ rx + age", subgroups=["sex", "age > 60"]),
    "clustered": lambda _: Glm("visits ~ rx", family="poisson", robust="client"),
    "negative binomial": lambda _: Glm("fits ~ rx", family="negative_binomial"),
    "by site": lambda _: Glm("ill ~ rx + grade", family="binomial", by_site=True),
    "linear mixed": lambda _: Glm("level ~ rx + (1 | site)"),
    "uncorrelated": lambda _: Glm("level ~ rx + years + (1 + years || site)", subgroups="sex"),
    "logistic mixed": lambda _: Glm("better ~ rx + (1 | site)", family="binomial"),
    "cox": lambda _: Cox("rx + age + grade", **TIMES),
    "cox with all": lambda _: Cox(
        "rx + ns(age, df=2)", **TIMES, strata="sex", subgroups="grade", by_site=True
    ),
    "one baseline": lambda _: Cox("rx", **TIMES, stratify=False, strata="sex", robust="client"),
    "weighted cox": lambda ask: Cox("rx", **TIMES, weights=ask(BALANCE)),
    "curves": lambda _: KaplanMeier(**TIMES, by="rx", at=[10, 20]),
    "weighted curves": lambda ask: KaplanMeier(**TIMES, by="rx", weights=ask(BALANCE)),
    "incidence": lambda _: CumulativeIncidence(**CAUSES, by="rx + sex", at=20),
    "fine and gray": lambda _: FineGray("rx + age", **CAUSES, stratify=False),
    "rates": lambda _: Rates(event="visits", time="years", by="rx", standardise="grade", per=100),
    "prevalence": lambda _: Rates(event="ill", by="sex", standardise="age > 60", weights="w"),
    "validated glm": lambda ask: Validate(ask(Glm("ill ~ age + rx", family="binomial"))),
    "validated counts": lambda ask: Validate(
        ask(Glm("visits ~ age", family="poisson", offset="log(years)"))
    ),
    "validated cox": lambda ask: Validate(ask(Cox("age + rx", **TIMES))),
}
MOST_ROUNDS = dict.fromkeys(["table", "curves", "logistic", "cox"], 5)
MOST_ROUNDS |= dict.fromkeys(["weighted table", "weighted curves", "weighted cox"], 5)
MOST_ROUNDS |= dict.fromkeys(["linear mixed", "logistic mixed"], 11)


@pytest.fixture(scope="module")
def rows(trial):
    rng, size = np.random.default_rng(1), len(trial)
    shift = trial.site.map({"east": -1, "north": 0.2, "south": 1, "tiny": 0})
    slope = trial.site.map({"east": 0.2, "north": 1, "south": -1, "tiny": 0})
    return trial.assign(
        cause=trial.died * rng.integers(1, 3, size),
        level=shift + slope * trial.years + rng.normal(size=size),
        better=(shift + rng.logistic(size=size) > 0) * 1,
        fits=rng.negative_binomial(2, 0.3, size),
        grade=rng.integers(1, 4, size),
    )


@pytest.fixture(scope="module")
def cohort(rows):
    return frame.read(rows, client="site", schema=SCHEMA, min_rows=5, by_site=True).where(
        ["age > 42"], shared=True
    )


def identity(request):
    settings = {k: v for k, v in request.settings().items() if k not in request.learned}
    return request.name, json.dumps(settings, sort_keys=True)


@pytest.mark.parametrize("name", ANALYSES)
def test_a_method_keeps_to_its_requests_and_its_result_is_stored(name, cohort, tmp_path):
    analysis = ANALYSES[name](lambda other: queries.run(other.run(cohort)))
    rounds, journal = [], queries.Journal()
    result = queries.run(queries.recorded(analysis.reported(cohort), rounds), journal)
    assert len(rounds) <= MOST_ROUNDS.get(name, 25)

    allowed = collections.Counter()
    for request in analysis.requests(cohort):
        assert request_class(request.name).from_settings(request.settings()) == request
        allowed[identity(request)] += getattr(request, "most_asks", 0)
    asked = collections.Counter(identity(each.query) for round_ in rounds for each in round_)
    assert not asked - allowed

    journaled = journal.rounds
    assert repr(queries.run(analysis.reported(cohort), journal)) == repr(result)
    assert journal.rounds == journaled

    analysis.store(result, tmp_path)
    stored = read_result(tmp_path / f"{result.name}.json")
    assert str(stored) == str(result) and len(stored.to_pandas())
    stats.report(tmp_path, out=tmp_path / "report.html", csv=tmp_path / "tables")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "age &gt; 42" in page and "nan" not in page.replace("-", " ").split()
    assert analysis.in_words().endswith(".")


def test_propensity_weights_are_ready_after_four_rounds(cohort):
    rounds, ready = [], []
    queries.run(queries.recorded(BALANCE.run(cohort, lambda _: ready.append(len(rounds))), rounds))
    assert ready[0] <= 4 and len(rounds) <= 5


def test_statistics_load_no_learning_and_no_jax():
    program = """
import sys, covey
table = {"site": [0, 1, 2] * 20, "x": list(range(60)), "e": [0, 1, 1, 1] * 15}
for name in set(covey.stats.__all__) - {"report"}:
    getattr(covey.stats, name)
print(covey.stats.cox(table, "I((x - 30) ** 2)", time="x", event="e", client="site", min_rows=5))
print(covey.stats.table_one(table, client="site"))
loaded = {"jax", "covey.learning", "covey.tabular"} & set(sys.modules)
assert not loaded, loaded
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stderr == b""
