"""A schema and an exported model of version 1 still open."""

from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm

import covey

V1 = Path(__file__).with_name("v1")
X = np.linspace(0, 100, 200)
Y = (X + 30 * np.sin(7 * np.arange(200)) > 50).astype(int)
TABLES = {"a": {"x": X[::2], "y": Y[::2]}, "b": {"x": 2 * X[1::2], "y": Y[1::2]}}


def test_the_schema():
    pooled = sm.Logit(Y, sm.add_constant(X)).fit(disp=0).params[1]
    fit = covey.stats.glm(TABLES, "y ~ x", family="binomial", schema=V1 / "schema.toml")
    assert fit.params["x"] == pytest.approx(pooled, 1e-6)
    options = {"model": "trees", "rounds": 6, "schema": V1 / "schema.toml"}
    assert list(covey.tabular.train(TABLES, label="y", **options).classes) == ["no", "yes"]


def test_the_exported_model():
    chances = covey.tabular.load(V1 / "trees.safetensors").predict_proba({"x": X[::20]})[:, 1]
    np.testing.assert_allclose(chances, np.loadtxt(V1 / "chances.txt"), 1e-5)
