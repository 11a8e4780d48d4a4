"""`covey.tabular`: scikit-learn's habits, and the same numbers as the command."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pytest

from covey import InputError, InputTypeError, data, tabular

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def as_json(result):
    return json.loads(json.dumps(result).replace("NaN", "null"))


@pytest.fixture(scope="module")
def table():
    """The sites take turns, so that the table's order is not the clients'."""
    rng = np.random.default_rng(0)
    age, ward = rng.normal(60, 10, 90).round(1), rng.choice([1, 2, 7], 90)
    outcome = np.where(age > 60, 10, 2).astype(np.int16)
    age[::9] = -999
    return {"site": ["a", "b", "c"] * 30, "age": age, "ward": ward, "outcome": outcome}


@pytest.fixture(scope="module")
def path(table, write, tmp_path_factory):
    return write(tmp_path_factory.mktemp("table") / "t.csv", table)


@pytest.fixture(scope="module")
def model(table, path):
    clients = data.read_table(table, "site", missing=["-999"])
    out = path.with_name("run")
    return tabular.train(clients, label="outcome", categorical="ward", rounds=5, out=out)


def test_the_library_and_the_command_train_the_same_model(covey, model, path, tmp_path):
    flags = "--client site --label outcome --missing -999 --categorical ward --rounds 5 --out"
    found = covey("train", path, flags, tmp_path, "--json").json
    assert found | {"run": model.results["run"]} == as_json(model.results)
    for name in ("weights.safetensors", "run.json", "trained_rows.json"):
        assert (tmp_path / name).read_bytes() == (model.run.directory / name).read_bytes()


def test_the_commands_use_the_librarys_model(covey, model, table, path):
    run = model.run.directory
    scores = model.evaluate(table)
    assert scores["scored"] == "held-out" and scores["overall"] == model.results["overall"]
    shown = covey("evaluate", run, path)
    assert repr(scores) == (shown.out + shown.err).rstrip()
    rows = covey("predict", run, path, "--json").json
    chances = [[row["probability of 2"], row["probability of 10"]] for row in rows]
    assert model.predict_proba(table).astype(float).round(6).tolist() == chances
    assert covey("report", run, "--json").json == {"report": str(model.report())}


def test_predictions_have_the_labels_values_and_the_tables_order(model, table, path):
    predicted, known = model.predict(table), table["age"] > 0
    assert model.classes.tolist() == [2, 10] and predicted.dtype == np.int16
    assert np.mean((predicted == table["outcome"])[known]) > 0.9
    assert (model.classes[model.predict_proba(table).argmax(1)] == predicted).all()
    loaded = tabular.load(model.run.directory)
    for same in (pa.table(table), path, data.read_table(table)):
        assert (again := loaded.predict(same)).dtype == np.int16 and (again == predicted).all()


def test_a_missing_code_of_the_reader_still_counts_in_predictions(model):
    with pytest.warns(UserWarning, match=r"filled in: age \(2\)") as caught:
        coded, empty = model.predict_proba({"age": [-999, None], "ward": [1, 1]})
    assert (coded == empty).all() and caught[0].filename == __file__


@pytest.mark.parametrize(
    ("values", "options", "classes"),
    [
        ([False, True], {}, [False, True]),
        ([0.0, 0.5], {}, [0.0, 0.5]),
        (["1.0", "TRUE"], {}, ["1.0", "TRUE"]),
        ([3, 4], {"categorical": ["y"]}, [3, 4]),
        ([3, 4], {"one_vs_rest": 3}, [3, "not 3"]),
    ],
)
def test_classes_are_the_labels_own_values(values, options, classes, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = {"x": [0, 1] * 10, "y": values * 10}
    model = tabular.train(rows, label="y", rounds=1, **options)
    for found in (model.classes.tolist(), model.predict({"x": [0, 1]}).tolist()):
        assert [(type(v), v) for v in found] == [(type(v), v) for v in classes]
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_a_model_of_numbers_has_no_classes():
    x = np.linspace(0, 1, 50)
    model = tabular.train({"x": x, "y": 100 + 3 * x}, label="y", rounds=10)
    assert model.classes is None and model.predict({"x": x}) == pytest.approx(100 + 3 * x, abs=0.3)
    assert len(list(model.predictions({"x": x}))) == 50
    with pytest.raises(InputError, match="Use predict"):
        model.predict_proba({"x": x})
    with pytest.raises(InputError, match="out="):
        model.report()


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("inspect", {"label": "outcome", "missing": -999}),
        ("stats", {"by": "outcome", "categorical": "ward", "missing": 7, "ignore": "age"}),
        ("top-words", {"text": "ward"}),
    ],
)
def test_descriptions_are_the_commands(covey, table, path, command, options):
    flags = " ".join(f"--{name} {value}" for name, value in options.items()) + " --client site"
    call = getattr(tabular, command.replace("-", "_"))
    for found in (
        call(table, client="site", **options),
        call(data.read_table(path, "site"), **options),
    ):
        assert as_json(found) == covey(command, path, flags, "--json").json
    assert str(found) == covey(command, path, flags).out.rstrip()


@pytest.mark.slow
def test_frames_go_in_and_come_out(need, model, table):
    frame = need("pandas").DataFrame(table).sample(frac=1, random_state=0)
    predictions = model.predictions(frame, keep=["site"])
    found = predictions.to_pandas()
    assert found["prediction"].tolist() == model.predict(table)[frame.index].tolist()
    assert found["site"].tolist() == frame["site"].tolist()
    assert "probability of 10" in repr(predictions)
    assert model.results.to_pandas()["num_examples"].tolist() == [6, 6, 6]
    assert tabular.inspect(frame, client="site").to_pandas()["rows"].tolist() == [30, 30, 30]
    stats = tabular.stats(frame, by="site", select=["age"]).to_pandas().set_index("group")
    assert dict(stats["mean"]) == pytest.approx(dict(frame.groupby("site")["age"].mean()))
    assert tabular.top_words(frame, text="site", k=1).to_pandas().values.tolist() == [["a", 30]]


@pytest.mark.parametrize(
    ("options", "kind", "said"),
    [
        ({"round": 3}, InputTypeError, "'round'.*It takes .*rounds"),
        ({"rounds": 2.5}, InputTypeError, "rounds= must be an integer"),
        ({"model": "forest"}, InputError, "model= must be one of 'linear', 'mlp'"),
        ({"epsilon": 1}, InputError, "delta="),
        ({"ignore": "outcome"}, InputError, "out of ignore="),
        ({"numeric": "age", "categorical": "age"}, InputError, "both categorical= and numeric="),
        ({"clients_per_round": 4}, InputError, "clients_per_round= is 4"),
    ],
)
def test_a_mistake_names_the_keyword(table, options, kind, said):
    with pytest.raises(kind, match=said):
        tabular.train(table, client="site", label="outcome", **options)


def test_clients_must_be_rows_and_are_not_read_again(table):
    with pytest.raises(InputError, match="read already"):
        tabular.stats(data.read_table(table), client="site")
    with pytest.raises(InputTypeError, match="named columns"):
        tabular.stats(data.FromTensorSlicesClientData({"a": [1.0]}))
    with warnings.catch_warnings(action="error"):
        found = tabular.stats(data.FromTensorSlicesClientData({"a": {"x": [1, 3]}}))
    assert found["columns"]["x"]["mean"] == 2
