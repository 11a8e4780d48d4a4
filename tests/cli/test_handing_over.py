"""`export`, and private models of which all is covered."""

import json

import numpy as np
import pytest
from safetensors import safe_open

from covey import InputError, data, privacy, queries, tabular
from covey.core.errors import RunError
from covey.program.store import tensor_file
from covey.tabular.inputs import noisy_profile
from covey.tabular.options import Protection

SCHEMA = {
    "variables": {
        "x": {"type": "number", "range": [0, 120]},
        "ward": {"type": "category", "levels": ["west", "east", "roof"]},
        "y": {"type": "category", "levels": ["no", "yes", "rare"]},
    }
}


def table(clients, each):
    rng, size = np.random.default_rng(0), clients * each
    x, ward = rng.normal(60, 12, size), rng.choice(["east", "west"], size)
    y = np.where(x + 10 * (ward == "east") > 65, "yes", "no")
    return {"id": (np.arange(size) % clients).astype(str), "x": x, "ward": ward, "y": y}


def with_target(columns):
    target = {"id": "target", "x": 119.25, "ward": "roof", "y": "rare"}
    return {name: np.append([target[name]] * 3, columns[name]) for name in columns}


def exported(path):
    with safe_open(path, "numpy") as file:
        shapes = {name: file.get_tensor(name).shape for name in list(file.keys())}
        return json.loads(file.metadata()["covey"]), shapes


def test_an_export_predicts_as_its_run_and_has_no_clients_in_it(covey, write, visits, tmp_path):
    source, run, file = write(tmp_path / "t.csv", visits), tmp_path / "run", tmp_path / "m"
    covey("train", source, "--client site --label outcome --model trees --rounds 9 --out", run)
    assert covey("export", run, "--json").json == {"model": str(run / "model.safetensors")}
    assert covey("export", run / "model.safetensors", "--out", file).code == 0
    assert covey("predict", file, source).rows == covey("predict", run, source).rows
    assert b"north" not in file.read_bytes()
    assert "no record of its rows" in covey("evaluate", file, source).err
    covey("export", run, "--out", source).refuses("is no exported model")
    covey("predict", source, source).refuses("neither a run's folder nor")
    values, header = tensor_file.load(file.read_bytes())
    for damaged, message in [
        (tensor_file.dump(values, header | {"version": 2}), "Upgrade covey"),
        (tensor_file.dump(values | {"column": values["column"] + 9}, header), "damaged"),
        (tensor_file.dump(values, header | {"model": {}}), "damaged"),
        (file.read_bytes()[:-9], "neither"),
    ]:
        file.write_bytes(damaged)
        with pytest.raises(RunError, match=message):
            tabular.load(file)


@pytest.mark.filterwarnings("ignore")
def test_an_export_takes_a_sites_own_entries_for_variables_that_it_does_not_use(tmp_path):
    x, variables = np.linspace(1, 2, 40), {name: {"type": "number"} for name in "xy"}
    schema = {"variables": variables | {"day": {"type": "date"}}}
    rows = {"x": x, "y": 3 * x, "day": ["2024-01-31"] * 40}
    model = tabular.train({"a": rows}, label="y", schema=schema, model="trees", rounds=3)
    own = {"x": {"scale": 0.5}, "day": {"format": "%d/%m/%Y"}}
    loaded = tabular.load(model.export(tmp_path / "m"))
    found = loaded.predict({"x": 2 * x}, schema={"sites": {"b": own}})
    assert np.array_equal(found, model.predict(rows))
    with pytest.raises(ValueError, match="cannot have 'xx'"):
        loaded.predict({"x": x}, schema={"sites": {"b": {"xx": own["x"]}}})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("schema", [SCHEMA, None], ids=["schema", "learned"])
def test_one_client_with_rare_values_leaves_no_mark_on_an_export(need, tmp_path, schema):
    need("dp_accounting")
    options = {"client": "id", "label": "y", "epsilon": 3, "delta": 1e-6, "rounds": 2}
    found = []
    for columns in (table(400, 3), with_target(table(400, 3))):
        model = tabular.train(columns, schema=schema, **options)
        assert 2.99 < model.results["privacy"]["epsilon"] <= 3
        header, shapes = exported(model.export(tmp_path / "m"))
        if schema is None:  # these two are noisy
            [x] = [each for each in header["model"]["features"] if each["name"] == "x"]
            assert 10 < x.pop("mean") < 110 and x.pop("deviation") < 80
            assert header["model"]["label"]["classes"] == ["no", "yes"]
        found.append((header, shapes))
    assert found[0] == found[1]
    assert header["privacy"]["epsilon"] == 3 and "notes" not in header
    assert np.array_equal(tabular.load(tmp_path / "m").predict(columns), model.predict(columns))


@pytest.mark.slow
@pytest.mark.parametrize("protect", ["clients", "rows"])
def test_no_sum_moves_further_than_its_noise_allows_for(need, monkeypatch, protect):
    """The releases, each in units of its noise, make one Gaussian mechanism within the budget."""
    need("dp_accounting")
    name, released, answers, votes = f"_of_{protect}", [], [], []
    counted = getattr(noisy_profile, name)

    async def exact_votes(clients, kinds, weights):
        votes.append(found := await counted(clients, kinds, weights))
        return {name: found.get(name, 0) for name in votes[0]}

    def noise(deviation, seed):
        def add(exact):
            released.append(exact / deviation)
            answers.append(exact)
            return answers[(len(answers) - 1) % 3]  # both tables get the same answers

        return add

    monkeypatch.setattr(noisy_profile, name, exact_votes)
    monkeypatch.setattr(noisy_profile, "gaussian", noise)
    usual, count = table(900, 2), 1 if protect == "rows" else 50
    odd = {"id": ["z"] * count, "x": [-1e9] * count, "ward": ["east"] * count, "y": ["q"] * count}
    kinds, budget = (
        {"y": "classes", "x": "numbers", "ward": "classes"},
        Protection(2, 1e-6, protect),
    )
    for columns in ({name: np.append(usual[name], odd[name]) for name in odd}, usual):
        found = queries.run(noisy_profile.learn(data.read_table(columns, "id"), "y", kinds, budget))
    moved = np.sqrt(sum(((a - b) ** 2).sum() for a, b in zip(released, released[3:], strict=False)))
    half = found.spent["delta"] / 2
    limit = 1 / privacy.noise_multiplier(epsilon=found.spent["epsilon"], delta=half)
    assert 0.9 * limit < moved <= limit * (1 + 1e-9)
    assert found.levels == {"y": ["no", "yes"], "ward": ["east", "west"]}
    assert found.scales["x"] == pytest.approx((60, 12), rel=0.2)


@pytest.mark.slow
def test_four_hospitals_protect_each_row_and_resume(covey, write, need, tmp_path):
    need("dp_accounting")
    source, run = write(tmp_path / "t.csv", table(4, 1500)), tmp_path / "run"
    flags = "--client id --label y --epsilon 2 --protect rows --rounds 20 --json --out"
    found = covey("train", source, flags, run).json
    settings, whole = found["settings"], found["privacy"]
    delta, steps = 1e-6 - whole["preprocessing"]["delta"], 20 * settings["steps"]
    plan = {name: settings[name] for name in ("noise_multiplier", "sampling_rate")}
    spent = privacy.epsilon(**plan, rounds=steps, delta=delta, accountant="pld")
    assert spent + whole["preprocessing"]["epsilon"] == pytest.approx(2, rel=0.01)
    assert 1.99 < whole["epsilon"] <= 2 and "one row" in whole["neighbours"]
    assert found["rounds"] == 20 and found["overall"]["auc"] > 0.97
    again = covey("train", source, flags, run).json
    assert again["resumed_after"] == 20 and again["overall"] == found["overall"]
    covey("train", source, flags, run, "--protect clients --delta 1e-6").refuses("--protect")


@pytest.mark.slow
def test_a_private_models_baseline_is_the_mean_and_not_the_middle_of_the_range(need):
    need("dp_accounting")
    columns = table(2, 500) | {"y": np.random.default_rng(1).normal(10, 1, 1000)}
    schema = {"variables": SCHEMA["variables"] | {"y": {"type": "number", "range": [0, 100]}}}
    options = {"epsilon": 1, "protect": "rows", "rounds": 3, "test_fraction": 0, "task": "numbers"}
    with pytest.warns(UserWarning, match="no better than the baseline"):
        found = tabular.train(columns, client="id", label="y", schema=schema, **options).results
    assert found["baseline"] == pytest.approx(columns["y"].mean())
    assert found["overall"]["baseline_rmse"] == pytest.approx(columns["y"].std(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protect": "rows"}, "needs an epsilon="),
        ({"epsilon": 1}, "Give both"),
        ({"epsilon": 1, "delta": 1e-6}, "too few clients share.* in a schema="),
        ({"epsilon": 1, "protect": "rows", "algorithm": "fedprox"}, "Leave out algorithm="),
        ({"epsilon": 1, "protect": "rows", "leave_one_out": True}, "would not cover"),
        ({"epsilon": 1, "protect": "rows", "one_vs_rest": "Y", "schema": SCHEMA}, "one of 'no'"),
        ({"epsilon": 9, "protect": "rows", "one_vs_rest": "Y"}, "never is in the training rows"),
    ],
)
def test_what_privacy_cannot_do_is_refused(need, options, message):
    need("dp_accounting")
    with pytest.raises(InputError, match=message):
        tabular.train(table(4, 200), client="id", label="y", **options)
