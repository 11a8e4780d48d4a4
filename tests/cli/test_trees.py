"""Boosted trees, and the results of any model, against NumPy, scikit-learn and statsmodels."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from covey import InputError, tabular

TREES = {"client": "site", "label": "y", "model": "trees"}


def table(size, seed=0):
    rng = np.random.default_rng(seed)
    a, b, kind = rng.normal(size=size), rng.normal(size=size), rng.choice(list("pqrs"), size)
    gap = rng.random(size) < 0.2
    signal = np.where(gap, 2, 2 * np.sign(a) * (b > -0.5)) + 1.5 * np.isin(kind, ["p", "r"]) - 1
    columns = {"a": np.where(gap, np.nan, a), "b": b, "kind": kind, "site": np.arange(size) % 3}
    return columns | {"y": signal + rng.logistic(size=size) > 0}, signal


def matrix(columns):
    return np.column_stack([columns["a"], columns["b"], columns["kind"][:, None] == list("pqrs")])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    run = tmp_path_factory.mktemp("trees") / "run"
    return tabular.train(table(1500)[0], **TREES, rounds=31, test_fraction=0, out=run)


def test_the_files_predict_by_the_documented_steps(stored):
    settings = json.loads((stored.run.directory / "run.json").read_bytes())["settings"]["custom"]
    trees = load_file(stored.run.directory / "weights.safetensors")

    def bin_of(feature, cell):
        if feature["kind"] == "category":
            return feature["categories"].index(cell) + 1
        return 0 if np.isnan(cell) else 1 + sum(cell >= edge for edge in feature["edges"])

    new, odds = table(40, 1)[0], []
    for row in range(40):
        bins = [bin_of(feature, new[feature["name"]][row]) for feature in settings["features"]]
        total, root = trees["start"][0], 0
        while root < len(trees["column"]):
            node = 0
            while node < 2 ** trees["depth"] - 1 and root + node < len(trees["column"]):
                own = bins[trees["column"][root + node]]
                side = int(trees["right"][root + node, own // 8]) >> own % 8 & 1
                total, node = total + trees["value"][root + node, side, 0], 2 * node + 1 + side
            root += 2 ** int(trees["depth"]) - 1
        odds.append(total)
    with pytest.warns(UserWarning, match="Missing cells"):
        chances = stored.predict_proba(new)[:, 1]
    assert chances == pytest.approx(1 / (1 + np.exp(-np.array(odds))), abs=1e-5)


def test_any_division_of_the_rows_and_any_stop_give_the_same_trees(stored, tmp_path):
    columns = table(1500)[0] | {"site": np.arange(1500) // 77}
    options = TREES | {"test_fraction": 0, "out": tmp_path / "run"}
    tabular.train(columns, rounds=11, **options)
    model = tabular.train(columns, rounds=31, **options)
    assert (model.results["resumed_after"], model.results["scored"]) == (11, "trained on")
    assert model.results["rows"] == {"train": 1500, "test": 0, "without_label": 0}
    np.testing.assert_equal(model.run.weights, stored.run.weights)


def test_the_first_split_is_a_newton_step():
    x, y = np.repeat([1.0, 2.0, 3.0], 40), np.arange(120) % 40 < np.repeat([4, 8, 36], 40)
    columns = {"x": x, "y": y, "site": np.arange(120) % 2}
    model = tabular.train(columns, **TREES, rounds=1, test_fraction=0)
    start = np.log(48.5 / 72.5)
    p = 1 / (1 + np.exp(-start))
    steps = [(own - p).sum() / (len(own) * p * (1 - p) + 2) for own in (y[:80], y[:80], y[80:])]
    chances = model.predict_proba({"x": [1, 2, 3]})
    assert np.log(chances[:, 1] / chances[:, 0]) == pytest.approx(
        start + 0.3 * np.array(steps), abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Missing cells")
@pytest.mark.parametrize("task", ["two classes", "three classes", "numbers"])
def test_they_predict_as_well_as_scikit_learns(need, task):
    ensemble, metrics = need("sklearn.ensemble"), need("sklearn.metrics")
    (train, signal), (test, truth) = table(4000), table(4000, 1)
    noise = np.random.default_rng(2).normal(size=(2, 4000))
    if task == "numbers":
        train["y"], test["y"] = 50 + 10 * (np.array([signal, truth]) + noise)
    elif task == "three classes":
        train["y"], test["y"] = np.array(list("xyz"))[
            np.digitize(np.add(noise, [signal, truth]), [-1, 1])
        ]
    model = tabular.train(train, **TREES, test_fraction=0)
    kind = "Regressor" if task == "numbers" else "Classifier"
    method = "predict" if task == "numbers" else "predict_proba"
    with need("threadpoolctl").threadpool_limits(1):  # its threads crawl on a busy machine
        theirs = getattr(ensemble, f"HistGradientBoosting{kind}")().fit(matrix(train), train["y"])
        guesses = getattr(model, method)(test), getattr(theirs, method)(matrix(test))
    loss = metrics.mean_squared_error if task == "numbers" else metrics.log_loss
    own, other = (loss(test["y"], each) for each in guesses)
    assert own < 1.05 * other


@pytest.mark.slow
def test_on_the_covid_tests_they_reach_scikit_learns_auc(shared, need):
    frame = need("pandas").read_csv(shared / "data/covid.csv")
    options = TREES | {"client": "clinic_name", "label": "result", "test_fraction": 0}
    model = tabular.train(frame.drop(frame.index[::5]), **options)
    test = frame[::5].assign(clinic_name="elsewhere")
    assert model.evaluate(test)["overall"]["auc"] > 0.858 - 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Missing cells")
def test_the_results_are_those_of_the_pooled_predictions(stored, need):
    metrics, api = need("sklearn.metrics"), need("statsmodels.api")
    new = table(900, 3)[0]
    found = stored.evaluate(new | {"site": new["site"] + 3}, threshold=0.3)
    y, chance, spans = new["y"], stored.predict_proba(new)[:, 1].astype(float), found["intervals"]
    called, odds = chance >= 0.3, np.log(chance / (1 - chance))
    shares = {"sensitivity": called[y], "specificity": ~called[~y], "ppv": y[called]}
    for name, right in (shares | {"npv": ~y[~called], "accuracy": (chance > 0.5) == y}).items():
        ends = api.stats.proportion_confint(right.sum(), len(right), method="wilson")
        assert spans[name] == pytest.approx([right.mean(), *ends]), name
    assert spans["brier"][0] == pytest.approx(metrics.brier_score_loss(y, chance), abs=1e-6)
    fits = {
        "slope": api.GLM(y, np.column_stack([odds, odds**0]), api.families.Binomial()),
        "intercept": api.GLM(y, odds[:, None] ** 0, api.families.Binomial(), offset=odds),
    }
    for name, fit in ((name, model.fit()) for name, model in fits.items()):
        expected = [fit.params[0], *fit.conf_int()[0]]
        assert spans[f"calibration_{name}"] == pytest.approx(expected, abs=1e-3)
    pairs = np.sign(chance[y][:, None] - chance[~y]) / 2 + 0.5  # as DeLong and others have it
    error = np.sqrt(sum(pairs.mean(axis).var(ddof=1) / pairs.shape[1 - axis] for axis in (0, 1)))
    auc = metrics.roc_auc_score(y, chance)
    ends = np.log(auc / (1 - auc)) + np.array([0, -1.96, 1.96]) * error / (auc * (1 - auc))
    assert spans["auc"] == pytest.approx(1 / (1 + np.exp(-ends)), abs=2e-4)
    assert metrics.auc(*found["roc"].values()) == pytest.approx(auc, abs=2e-3)
    cuts = np.cumsum([group["rows"] for group in found["calibration"]])
    groups = np.split(np.argsort(chance), cuts[:-1])
    assert cuts[-1] == 900 and len(groups) == 10
    for group, rows in zip(found["calibration"], groups, strict=True):
        own = group["predicted"], group["observed"][0]
        assert own == pytest.approx((chance[rows].mean(), y[rows].mean()), abs=1e-3)


def test_coefficients_are_in_the_columns_own_units():
    columns = table(600)[0]
    a, kind = np.nan_to_num(columns["a"], nan=0.25), columns["kind"]
    y = 7 + 3 * a - 2 * (kind == "q") + np.random.default_rng(1).normal(0, 0.1, 600)
    columns |= {"a": 100 * columns["a"] + 1000, "y": y}
    found = tabular.train(columns, client="site", label="y", rounds=30).results
    terms = {(term["column"], term["level"]): term["estimate"] for term in found["coefficients"]}
    expected = {(None, None): -23, ("a", None): 0.03, ("a", ""): 30.75, ("kind", "q"): -2}
    assert {name: terms[name] for name in expected} == pytest.approx(expected, rel=0.03)
    assert next(iter(found["importances"])) == "a"
    assert found["intervals"]["rmse"][1] < 0.1 < found["intervals"]["rmse"][2]


def test_each_client_tests_a_model_that_was_trained_without_it():
    columns = table(600)[0]
    found = tabular.train(columns, **TREES, rounds=12, leave_one_out=True).results
    columns["y"] ^= columns["site"] == 0  # a model that had seen this site would learn some of that
    with pytest.warns(UserWarning, match="no better"):
        other = tabular.train(columns, **TREES, rounds=12, leave_one_out=True).results
    assert found["scored"] == "left out" and found["overall"]["num_examples"] == 600
    assert found["clients"]["0"]["auc"] > 0.8
    assert other["clients"]["0"]["auc"] == pytest.approx(1 - found["clients"]["0"]["auc"], abs=0.01)


def test_a_model_of_noise_is_called_no_better_than_the_baseline():
    columns = table(600)[0] | {"y": table(600, 1)[0]["y"]}
    with pytest.warns(UserWarning, match="no better than the baseline"):
        found = tabular.train(columns, **TREES, rounds=12).results
    assert not found["better_than_baseline"] and "no better than the baseline" in repr(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2}, "does not go with epochs="),
        ({"epsilon": 1, "protect": "rows"}, "does not go with epsilon="),
        ({"model": "linear", "depth": 3}, "does not go with depth="),
        ({"leave_one_out": True, "test_fraction": 0.5}, "tests on all rows"),
        ({"positive": "ill"}, "one of 'false', 'true'"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        tabular.train(table(60)[0], **TREES | options)
