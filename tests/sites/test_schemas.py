"""Agreed variables, trees and privacy for each row, at sites that write their files differently."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sites.helpers import audit, connect, make_study, threads

import covey
from covey import InputError, tabular
from covey.core.errors import Refusal, SiteError

SCHEMA = """
[variables]
weight = { type = "number", range = [20, 130] }
ward = { type = "category", levels = ["east", "west"] }
outcome = { type = "category", levels = ["no", "yes"] }

[sites.b]
outcome = { codes = { Y = "yes", N = "no" } }
"""
OWN = "[sites.c]\nweight = { scale = 0.5 }\n"
MANUAL = Path(__file__).parents[2] / "docs/prediction.md"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    for name in "abc":
        weight, ward = rng.normal(75, 12, 600).round(), rng.choice(["east", "west"], 600)
        ill = weight + 9 * (ward == "east") + rng.normal(0, 4, 600) > 80
        columns = {"weight": weight * (1 + (name == "c")), "ward": ward, "secret": ward}
        columns["outcome"] = np.where(ill, *(("Y", "N") if name == "b" else ("yes", "no")))
        pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False)
    return {name: folder / f"{name}.csv" for name in "abc"}


@contextlib.contextmanager
def agreeing(folder, paths, at_each=(), **rules):
    """The study has one site's entries, and another keeps its own."""
    (folder / "schema.toml").write_text(SCHEMA)
    (folder / "own.toml").write_text(OWN)
    study = make_study(folder, list(paths), schema=folder / "schema.toml", **rules)
    with (
        threads(study, {name: paths[name] for name in "ab"}, **dict(at_each)),
        threads(study, {"c": paths["c"]}, schema=folder / "own.toml", **dict(at_each)),
        connect(study, deadline=300) as sites,
    ):
        yield sites


@pytest.mark.slow
def test_without_a_schema_sites_are_compared_and_learn_their_scales_in_private(
    paths, need, tmp_path
):
    need("dp_accounting")
    study = make_study(tmp_path, list(paths))
    with threads(study, paths), connect(study, deadline=300) as sites:
        found = tabular.inspect(sites, ignore=["secret"], draft=tmp_path / "draft.toml")
        with pytest.raises(InputError, match="If sites write it differently"):
            tabular.train(sites, label="outcome", one_vs_rest="yes", select=["ward"])
        with pytest.raises(Refusal, match="need levels or a range in a schema"):
            tabular.train(sites, label="ward", epsilon=1, delta=1e-6)
        options = {"select": ["secret", "weight"], "epsilon": 8, "protect": "rows", "rounds": 3}
        model = tabular.train(sites, label="ward", **options)
    kinds = {(each["column"], each["kind"], each["count"]) for each in found["disagreements"]}
    assert kinds == {("weight", "larger", 1), ("outcome", "unnamed", 3)}
    assert 'levels = ["east", "west"]' in (tmp_path / "draft.toml").read_text()
    _, weight = model.run.settings["custom"]["features"]
    assert weight["mean"] == pytest.approx(100, abs=25) and model.results["overall"]["auc"] > 0.95
    assert "clear" not in {entry["kind"] for entry in audit(study, "a", "upload")}


@pytest.mark.slow
def test_trees_are_those_of_the_simulation(paths, tmp_path):
    options = {"label": "outcome", "model": "trees", "rounds": 6, "leave_one_out": True}
    with agreeing(tmp_path, paths, clear=["updates"]) as sites:
        found = tabular.train(sites, **options)
        with pytest.raises(InputError, match="No site has a column 'secret'"):
            tabular.stats(sites, select=["ward", "secret"])
        asked = [str(entry) for entry in audit(sites.study, "a", "request")]
    assert sum("tabular.Gradients" in each for each in asked) == 6 * 4
    (tmp_path / "whole.toml").write_text(SCHEMA + OWN)
    expected = tabular.train(paths["a"].parent, schema=tmp_path / "whole.toml", **options)
    np.testing.assert_equal(found.run.weights, expected.run.weights)
    assert found.results["overall"] == pytest.approx(expected.results["overall"])
    own = found.predict(paths["c"], schema=tmp_path / "own.toml")
    assert np.array_equal(own, expected.predict(paths["c"]))


@pytest.mark.slow
def test_a_site_with_a_budget_pays_for_private_rows_and_refuses_other_training(
    paths, need, tmp_path
):
    need("dp_accounting")
    allowed = re.findall(r"--unprotected (\S+)", MANUAL.read_text("utf-8"))
    budget = {"epsilon": 3, "unprotected": ",".join(allowed).replace("'", "").split(",")}
    options = {"label": "outcome", "rounds": 5}
    with agreeing(tmp_path, paths, budget) as sites:
        model = tabular.train(sites, epsilon=3, protect="rows", out=tmp_path / "run", **options)
        with pytest.raises(SiteError, match="past its budget"):
            tabular.train(sites, epsilon=3, protect="rows", **options)
        with pytest.raises(SiteError, match="uses its rows without noise"):
            tabular.train(sites, **options)
    found = model.results
    assert found["overall"]["auc"] > 0.75 and found["privacy"]["preprocessing"]["epsilon"] == 0
    assert 2.5 < covey.sites.read_ledger(tmp_path / "c-state").epsilon <= 3


def test_the_digest_covers_the_schema(tmp_path):
    (schema := tmp_path / "schema.toml").write_text(SCHEMA)
    study = make_study(tmp_path, list("abc"), schema=schema)
    (study.path / "schema.toml").write_text(SCHEMA.replace("130", "131"))
    assert covey.sites.read_study(study.path).digest != study.digest
    (other := tmp_path / "other").mkdir()
    with pytest.raises(InputError, match="entries for 'b', which is no site"):
        make_study(other, list("xyz"), schema=schema)


def test_the_schema_bounds_the_built_in_questions_beside_a_program(paths, tmp_path):
    program = "import covey\n\ndef load(path):\n    return covey.data.read_table(path).pooled()\n"
    with agreeing(tmp_path, paths, program=program, questions=True) as sites:
        assert covey.analytics.count(sites, by="ward").keys() == {"east", "west"}
        with pytest.raises(InputError, match="no column 'secret'"):
            covey.analytics.count(sites, by="secret")
        with pytest.raises(SiteError, match="only the schema's variables"):
            covey.queries.run(
                covey.frame.summaries.find_levels(
                    sites, covey.frame.Frame(described=("secret",)), ["secret"]
                )
            )
