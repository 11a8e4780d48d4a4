"""What every aggregator promises."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from aggregating import ALL, AVERAGING, PRIVATE, Rounds, normal

import covey
from covey import aggregators as agg
from covey.aggregators import common
from covey.compiler import fusion
from covey.compiler.staging import to_stages
from covey.core.representation.values import type_of
from covey.templates import MeasuredProcessOutput

HOLDING = ("median", "trimmed", "krum")
QUICK = ("mean", "median")
every = pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ALL]
)


@dataclasses.dataclass
class Layer:
    kernel: object
    bias: object


def nested(x):
    layer = Layer(np.full((2, 3), x, np.float16), np.full((), x, jax.numpy.bfloat16))
    return {"z": layer, "wide": (np.full(2, x), np.zeros((0, 2), np.float32)), "none": ()}


@every
def test_nested_values_keep_their_type_and_weightless_clients_do_not_count(name):
    type_ = type_of(nested(0.0))
    process = ALL[name].create(type_)
    values = [nested(x) for x in (np.nan, 1.0, 1.0, np.inf, 1.0, 1.0, 3.0, 3.0, 3.0)]
    arguments = process.initialize(), values, [0, 1, 2, 0, 3, 4, 0, 0, 0]
    state, result, _ = process.next(*arguments)
    assert type_of(result) == type_
    assert list(result) == ["z", "wide", "none"]
    for leaf in (result["z"].kernel, result["z"].bias, result["wide"][0]):
        np.testing.assert_allclose(np.float64(leaf), 4 if "sum" in name else 1, atol=0.08)
    assert all(isinstance(x, np.ndarray | np.generic) for x in jax.tree.leaves(state))
    with covey.runtime.reference():
        plain = process.next(*arguments).result
    np.testing.assert_allclose(plain["wide"][0], result["wide"][0], rtol=1e-9)


@every
def test_no_client_gives_zeros_or_only_noise(name):
    rounds = Rounds(ALL[name], 3)
    for rows in (np.full((2, 3), np.nan), []):
        result = rounds(rows, [0] * len(rows))
        assert np.abs(result).max() <= (0.2 if name in PRIVATE else 0)
        assert (result != 0).all() == (name in PRIVATE)
    assert rounds.measured["bytes_uploaded"] == 0


@every
def test_an_empty_value(name):
    process = ALL[name].create("<>")
    assert process.next(process.initialize(), [(), ()], [1, 1]).result == ()


@pytest.mark.parametrize("name", ALL)
def test_one_stage_in_32_bits_and_explain_tells_the_path(name):
    process = ALL[name].create("float32[3]")
    (stage,) = to_stages(process.next).stages
    assert not fusion.needs_x64(stage.work, *(a.accumulate for a in stage.aggregations))
    text = covey.explain(process.next)
    assert "fast path" in text
    assert ("slow path" in text) == ("holds all uploads" in text) == (name in HOLDING)


@every
def test_bytes_uploaded_is_what_explain_lists_for_each_client(name):
    rounds = Rounds(ALL[name], 3)
    rounds(normal(5, 3), [1, 1, 0, 1, 1])
    listed = re.findall(r"([\d,]+) bytes per client", covey.explain(rounds.process.next))
    assert rounds.measured["bytes_uploaded"] == 5 * sum(int(n.replace(",", "")) for n in listed)


def test_bytes_uploaded_is_exact_for_a_thousand_clients_of_a_gigabyte(monkeypatch):
    monkeypatch.setattr(common, "bytes_of", lambda upload: 2**30 + 1)
    rounds = Rounds(agg.clipped(agg.mean(), 1.0), 1)
    rounds(np.ones((1000, 1)))
    assert rounds.measured["bytes_uploaded"] == 2 * 1000 * (2**30 + 1)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("type_", ["<a=float32,n=int32>", "<a=float32,n=float32[?]>"])
def test_other_values_are_refused_by_name(name, type_):
    with pytest.raises(TypeError, match="float tensors of fixed shape, but n is"):
        ALL[name].create(type_)


def test_names_differ_and_only_private_ones_have_a_mechanism():
    assert len({each.name for each in ALL.values()}) == len(ALL)
    assert [name for name, each in ALL.items() if each.mechanism] == list(PRIVATE)
    assert AVERAGING["clipped"].name == "clipped(mean(), max_norm=50.0)"


def test_a_wrapper_takes_a_users_aggregator_and_claims_no_bytes_for_it():
    def update(state, value, weight):
        return MeasuredProcessOutput(state, covey.federated_max(value), {})

    own = agg.Aggregator(lambda _: covey.federated_value((), covey.SERVER), update)
    rounds = Rounds(agg.clipped(own, 2.0), 1)
    assert rounds([[1.0], [7.0]]) == [2.0]
    assert "bytes_uploaded" not in rounds.measured


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: agg.trimmed_mean(0.5), r"\[0, 0.5\)"),
        (lambda: agg.clipped(agg.mean(), 0), "max_norm must lie in"),
        (lambda: agg.clipped(agg.mean(), np.nan), "max_norm must lie in"),
        (lambda: agg.clipped(agg.mean, 1.0), r"such as mean\(\)"),
        (lambda: agg.zeroed(agg.mean(), "1"), "must be a number"),
        (lambda: agg.Quantile(1.0), r"\(0, 1\)"),
        (lambda: agg.krum(0.2), "whole number"),
        (lambda: agg.krum(1, keep=0), "at least 1"),
        (lambda: agg.sample(0), "at least 1"),
        (lambda: agg.sample(1, seed=2**32), "from 0 to 4294967295"),
        (lambda: agg.quantized_mean(3), "1, 2, 4, 8 or 16"),
        (lambda: agg.top_k_mean(10), r"\(0, 1\]"),
        (lambda: agg.secure_sum(1.0, bits=32), "from 2 to 24"),
    ],
)
def test_impossible_settings_are_refused_with_the_limit(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
