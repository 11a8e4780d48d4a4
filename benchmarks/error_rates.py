"""How often the default 95% intervals cover the truth: error_rates.py [TRIALS] [METHOD or
DESIGN...].

Each trial draws a table from a hard but ordinary design, and analyses it under the policy of sites
with `min_rows=5`. For a test of something that is not there, the figure is how often it keeps
silent at 5%, so every figure should be near 95. A trial that covey refuses is counted apart.
"""

import contextlib
import functools
import math
import sys
import warnings
import zlib
from dataclasses import dataclass, fields, is_dataclass, replace

import numpy as np
from scipy import special, stats

import covey
from covey import frame, queries
from covey.stats.methods.cox import Cox
from covey.stats.methods.cumulative_incidence import CumulativeIncidence
from covey.stats.methods.fine_gray import FineGray
from covey.stats.methods.glm import Glm
from covey.stats.methods.kaplan_meier import KaplanMeier
from covey.stats.methods.propensity import Propensity
from covey.stats.methods.rates import Rates
from covey.stats.methods.table_one import TableOne
from covey.stats.methods.validate import Validate

EFFECT = 0.4  # of the arm, on the scale of each model's coefficients
SHARE_OF_CAUSE = 0.5  # of all events, in the first arm


@dataclass(frozen=True)
class Design:
    """The `sites`' numbers of people, who each have so many `visits`. `hazard` is that of the first
    arm, whose follow-up is up to 2, and `shorter` times that of the second."""

    sites: tuple[int, ...] = (150, 100, 100, 50)
    hazard: float = 1.0
    shorter: float = 1.0
    step: float = 0.0  # to which times are rounded up
    weights: str | None = None
    visits: int = 1


DESIGNS = {
    "unequal follow-up": Design(sites=(250, 150, 100), shorter=4),
    "few sites": Design(sites=(240, 100, 60)),
    "small sites": Design(sites=(30, 25, 20, 15, 15, 10, 10, 8, 4, 3)),
    "rare events": Design(sites=(500, 300, 200), hazard=0.04),
    "heavy ties": Design(step=0.2),
    "uneven weights": Design(sites=(250, 150, 100), weights="weight"),
    "repeated visits": Design(sites=(40, 25, 15), visits=4),
}


def draw(design, rng):
    """A person's rows are correlated through one normal score, so each outcome keeps its marginal
    distribution. Only the outcomes of mixed models have effects of the groups."""
    person = np.repeat(np.arange(sum(design.sites)), design.visits)
    site = np.repeat(np.arange(len(design.sites)), design.sites)[person]
    size, people = len(person), person[-1] + 1
    arm, sex = rng.integers(2, size=(2, people))[:, person]
    score = (rng.normal(size=people)[person] + rng.normal(size=size)) / math.sqrt(2)
    chance, x, ratio = special.ndtr(score), rng.normal(size=size), np.exp(EFFECT * arm)
    group_effect = rng.normal(size=people)[person if design.visits > 1 else site]
    end = rng.uniform(0, 2, size) / np.where(arm, design.shorter, 1)
    table = {"site": site, "arm": arm, "sex": sex, "x": x, "band": rng.integers(3, size=size)}
    table["weight"] = rng.lognormal(0, 1, size)
    table["y"] = EFFECT * arm + x + score
    table["skewed"] = np.exp(score / 2)
    table["ill"] = chance < special.expit(math.log(design.hazard / 2) + EFFECT * arm + x / 2)
    table["ill_by_arm"] = chance < prevalence(design) * ratio
    table["count"] = stats.poisson.ppf(chance, design.hazard * ratio)
    table["spread_count"] = rng.poisson(2 * ratio * stats.gamma.ppf(chance, 2, scale=1 / 2))
    table["grouped_y"] = EFFECT * arm + group_effect + rng.normal(size=size)
    table["grouped_ill"] = rng.random(size) < special.expit(EFFECT * arm + group_effect)
    table["sloped_y"] = table["grouped_y"] + x * (EFFECT + rng.normal(size=people)[site])
    table["treated"] = rng.random(size) < special.expit(x - 0.7)

    def follow(name, times, cause=1):
        ends = end
        if design.step:
            times, ends = (np.ceil(each / design.step) * design.step for each in (times, end))
        table[name], table[f"{name}_event"] = np.minimum(times, ends), (times <= ends) * cause

    life = -np.log(chance) / design.hazard
    follow("time", life / ratio)
    follow("null", life)
    follow("confounded", life / np.exp(x / 2))
    table["entry"] = rng.uniform(0, 0.5, size) * (1 + arm)
    table["exit"] = table["entry"] + table["time"]
    reached = (1 - chance ** (1 / ratio)) / SHARE_OF_CAUSE  # Fine and Gray's model, inverted
    is_cause = reached < 1
    waiting = -np.log(np.where(is_cause, 1 - reached, rng.random(size))) / design.hazard
    follow("first", waiting, np.where(is_cause, 1, 2))
    return table | ({"id": person} if design.visits > 1 else {})


def prevalence(design):
    return design.hazard / (2 + 2 * design.hazard)


def answer(question):
    """What `queries.run` would get for a total. This is several times as quick on small tables."""

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(part) for name, part in value.items()}
        return tuple(map(plain, value)) if isinstance(value, tuple) else value[()]

    def added(first, second):
        if is_dataclass(first):
            names = [field.name for field in fields(first)]
            return type(first)(*(added(getattr(first, n), getattr(second, n)) for n in names))
        if isinstance(first, dict):
            return {name: added(first[name], second[name]) for name in first}
        if isinstance(first, tuple):
            return tuple(map(added, first, second))
        return np.add(first * 1, second * 1)

    if question.query.release != "total":
        return queries.run(question)
    with np.errstate(all="ignore"):
        broadcast = plain(question.broadcast)
        parts = [question.query.measure(rows, **broadcast) for rows in rows_of(question.clients)]
    return functools.reduce(added, parts)


@functools.lru_cache(4)
def rows_of(clients):
    named = zip(clients.client_ids, clients.datasets(), strict=True)
    return [queries.Rows(dataset, queries.policy_of(clients), name) for name, dataset in named]


def run(analysis, cohort):
    steps, answers = analysis.run(cohort), None
    with contextlib.closing(steps):
        while True:
            try:
                answers = list(map(answer, steps.send(answers)))
            except StopIteration as stop:
                return stop.value


def within(low, high, truth):
    """None where covey gives no interval."""
    return None if math.isnan(low + high) else bool(low <= truth <= high)


def covers(term, truth=EFFECT):
    return within(*term.conf_int(), truth)


def is_near(estimate, se, truth):
    return within(estimate - 1.96 * se, estimate + 1.96 * se, truth)


def is_silent(p):
    return None if p is None or math.isnan(p) else p >= 0.05


def linear(ask, design):
    fit = ask(Glm("y ~ arm * C(sex) + x + C(band)", weights=design.weights))
    return {
        "coefficient": covers(fit.terms["arm"]),
        "joint test": is_silent(fit.test("band").p),
        "interaction": is_silent(fit.within("arm", "sex").interaction.p),
    }


def logistic(ask, design):
    fit = ask(Glm("ill ~ arm + x + C(band)", family="binomial", weights=design.weights))
    return {"odds ratio": covers(fit.terms["arm"]), "joint test": is_silent(fit.test("band").p)}


def poisson(ask, design):
    fit = ask(Glm("count ~ arm", family="poisson", weights=design.weights))
    return {"rate ratio": covers(fit.terms["arm"])}


def overdispersed(ask, design):
    families = {"quasi-Poisson": "quasipoisson", "negative binomial": "negative_binomial"}
    fits = {name: ask(Glm("spread_count ~ arm", family=each)) for name, each in families.items()}
    return {name: covers(fit.terms["arm"]) for name, fit in fits.items()}


def spline(ask, design):
    curve = ask(Glm("y ~ arm + ns(x, df=3)")).splines["ns(x, df=3)"]
    return {"curve": is_near(curve.estimate[5], curve.se[5], curve.x[5] - curve.reference)}


def between_sites(ask, design):
    summary = ask(Glm("ill ~ arm + x", family="binomial", by_site=True), by_site=True)
    summary = summary.random_effects["arm"]
    reach = stats.t.ppf(0.975, summary.sites - 1) * summary.se
    return {
        "clustered errors": covers(ask(Glm("y ~ arm + x", robust="client")).terms["arm"]),
        "summary": within(summary.estimate - reach, summary.estimate + reach, EFFECT),
    }


def linear_mixed(ask, design):
    group = "id" if design.visits > 1 else "site"
    fit = ask(Glm(f"grouped_y ~ arm + (1 | {group})"))
    return {"coefficient": covers(fit.terms["arm"]), "intercept": covers(fit.terms["Intercept"], 0)}


def random_slope(ask, design):
    return {"coefficient": covers(ask(Glm("sloped_y ~ arm + x + (1 + x | site)")).terms["x"])}


def logistic_mixed(ask, design):
    group = "id" if design.visits > 1 else "site"
    fit = ask(Glm(f"grouped_ill ~ arm + (1 | {group})", family="binomial"))
    return {"odds ratio": covers(fit.terms["arm"])}


def cox(ask, design, stratify=True):
    roles = {"time": "time", "event": "time_event", "weights": design.weights}
    fit = ask(Cox("arm + x + arm:x", stratify=stratify, **roles))
    return {
        "hazard ratio": covers(fit.terms["arm"]),
        "proportional hazards": is_silent(fit.proportional_hazards["GLOBAL"].p),
        "interaction": is_silent(fit.test("arm:x").p),
    }


def cox_with_one_baseline(ask, design):
    figures = cox(ask, design, stratify=False)
    return {name: figures[name] for name in ("hazard ratio", "proportional hazards")}


def cox_with_entry(ask, design):
    fit = ask(Cox("arm", time="exit", entry="entry", event="time_event", stratify=False))
    return {"hazard ratio": covers(fit.terms["arm"])}


def kaplan_meier(ask, design):
    time, hazard = 0.4 if design.hazard == 1 else 0.7, design.hazard
    time /= min(design.shorter, 2)
    roles = {"time": "null", "event": "null_event", "weights": design.weights}
    curves = ask(KaplanMeier(by="arm", at=time, **roles))
    (at,), median = curves.groups["1"].at, math.log(2) / hazard
    mean = (1 - math.exp(-hazard * time)) / hazard
    if design.step:
        mean *= hazard * design.step / (1 - math.exp(-hazard * design.step))
        median = math.ceil(median / design.step) * design.step
    low, high = np.nan_to_num(curves.groups["0"].median[1:], nan=np.inf)
    figures = {
        "survival": within(at.low, at.high, math.exp(-hazard * time)),
        "restricted mean": is_near(at.restricted_mean, at.restricted_mean_se, mean),
        "log-rank test": is_silent(curves.log_rank and curves.log_rank.p),
    }
    return figures | (
        {"median": bool(low <= median + 1e-9 and median - 1e-9 <= high)} if hazard == 1 else {}
    )


def cumulative_incidence(ask, design):
    time = 0.8 / design.shorter
    roles = {"time": "first", "event": "first_event", "weights": design.weights}
    (at,) = ask(CumulativeIncidence(cause=1, by="arm", at=time, **roles)).groups["1"].at
    truth = 1 - (1 - SHARE_OF_CAUSE * (1 - math.exp(-design.hazard * time))) ** math.exp(EFFECT)
    return {"incidence": within(at.low, at.high, truth)}


def fine_gray(ask, design):
    censoring = "arm" if design.shorter > 1 else None  # without it, covey refuses
    fit = ask(FineGray("arm", time="first", event="first_event", cause=1, censoring=censoring))
    return {"hazard ratio": covers(fit.terms["arm"])}


def rates(ask, design):
    roles = {"time": "time", "event": "time_event", "weights": design.weights}
    second = ask(Rates(by="arm", standardise="band", **roles)).groups["1"]
    rate = design.hazard * math.exp(EFFECT)
    return {
        "rate": within(second.rate.low, second.rate.high, rate),
        "ratio": within(second.ratio.low, second.ratio.high, math.exp(EFFECT)),
        "standardised": within(second.standardised.low, second.standardised.high, rate),
    }


def prevalences(ask, design):
    first, second = ask(Rates(event="ill_by_arm", by="arm", weights=design.weights)).groups.values()
    return {
        "share": within(first.rate.low, first.rate.high, prevalence(design)),
        "ratio": within(second.ratio.low, second.ratio.high, math.exp(EFFECT)),
    }


def propensity(ask, design):
    roles = {"time": "confounded", "event": "confounded_event"}
    roles["weights"] = ask(Propensity("treated ~ x"))
    log_rank = ask(KaplanMeier(by="treated", **roles)).log_rank
    return {
        "hazard ratio": covers(ask(Cox("treated", **roles)).terms["treated[T.True]"], 0),
        "log-rank test": is_silent(log_rank and log_rank.p),
    }


def validate(ask, design):
    fit = ask(Glm("ill ~ arm + x", family="binomial"))
    fit.model = replace(fit.model, coefficients=[math.log(design.hazard / 2), EFFECT, 0.5])
    measures = ask(Validate(fit)).measures
    return {
        "calibration slope": is_near(*vars(measures["calibration_slope"]).values(), 1),
        "AUC": is_near(*vars(measures["auc"]).values(), true_auc(design.hazard)),
    }


@functools.cache
def true_auc(hazard):
    x = special.ndtri((np.arange(5000) + 0.5) / 5000)
    risk = np.sort(special.expit(math.log(hazard / 2) + np.append(x / 2, x / 2 + EFFECT)))
    return risk @ (np.cumsum(1 - risk) - (1 - risk) / 2) / risk.sum() / (1 - risk).sum()


def table_one(ask, design):
    table = ask(TableOne(by="arm"), select=["skewed", "band", "arm"]).variables
    return {"Welch's test": is_silent(table["skewed"].p), "chi-squared": is_silent(table["band"].p)}


FOLLOW_UP, FEW, SMALL, RARE, TIES, WEIGHTS, VISITS = DESIGNS
# Each method, with the designs that are hard for it.
METHODS = {
    linear: [SMALL, WEIGHTS, VISITS],
    logistic: [SMALL, RARE, WEIGHTS, VISITS],
    poisson: [RARE, WEIGHTS, VISITS],
    overdispersed: [SMALL],
    spline: [FEW],
    between_sites: [FEW, SMALL],
    linear_mixed: [FEW, VISITS],
    random_slope: [SMALL],
    logistic_mixed: [FEW, VISITS],
    cox: [FOLLOW_UP, SMALL, RARE, TIES, WEIGHTS, VISITS],
    cox_with_one_baseline: [FOLLOW_UP, RARE, TIES],
    cox_with_entry: [FOLLOW_UP],
    kaplan_meier: [FOLLOW_UP, SMALL, RARE, TIES, WEIGHTS, VISITS],
    cumulative_incidence: [FOLLOW_UP, TIES, WEIGHTS],
    fine_gray: [FOLLOW_UP, RARE, TIES],
    rates: [RARE, WEIGHTS, VISITS],
    prevalences: [RARE, WEIGHTS, VISITS],
    propensity: [FEW],
    validate: [RARE],
    table_one: [SMALL],
}


def trial(method, name, seed, run=run):
    """For each of the method's figures, whether it was right. None if covey refused."""
    table = draw(DESIGNS[name], np.random.default_rng([zlib.crc32(name.encode()), seed]))
    clients = covey.data.read_table(table, client="site")

    def ask(analysis, **options):
        return run(analysis, frame.read(clients, min_rows=5, uses=analysis.uses(), **options))

    with warnings.catch_warnings(action="ignore"), contextlib.suppress(covey.CoveyError):
        return method(ask, DESIGNS[name])


def outcomes(method, name, trials):
    """For each figure, whether it was right in each trial that gave it."""
    by_figure = {}
    for seed in range(trials):
        for figure, is_right in (trial(method, name, seed) or {}).items():
            if is_right is not None:
                by_figure.setdefault(figure, []).append(is_right)
    return by_figure


def main(trials="400", *chosen):
    print(f"| Method | {' | '.join(DESIGNS)} |\n|{'---|' * (len(DESIGNS) + 1)}")
    for method, designs in METHODS.items():
        rows = {}
        for name in designs:
            if chosen and not {method.__name__, name, f"{method.__name__}:{name}"} & set(chosen):
                continue
            for figure, right in outcomes(method, name, int(trials)).items():
                lacking = 1 - len(right) / int(trials)
                note = f" ({lacking:.0%} refused)" if lacking >= 0.02 else ""
                rows.setdefault(figure, {})[name] = f"{100 * np.mean(right):.1f}{note}"
        for figure, by_design in rows.items():
            cells = " | ".join(by_design.get(name, "") for name in DESIGNS)
            print(f"| {method.__name__.replace('_', ' ')}: {figure} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
