"""A function keeps the values that it had, however it holds them."""

# ruff: noqa: B023
import argparse
import collections
import dataclasses
import functools
import sys
import threading
import types
import warnings

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import covey
from covey.core.user_code.freezing import Kept, frozen

RATE = 1


@dataclasses.dataclass
class Config:
    rate: float = 1

    def read(self):
        return self.rate

    __call__ = read

    @property
    def same(self):
        return self.rate


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1


class Scaled:
    def read(self):
        return RATE


class Derived(Scaled):
    def read(self):
        return super().read()


def helper():
    return RATE


def _attribute(holder, read=lambda holder: lambda: holder.rate):
    holder.rate = 1
    return read(holder), lambda: setattr(holder, "rate", 2)


def _item(holder, key):
    return lambda: holder[key], lambda: holder.__setitem__(key, 2)


def _global(function):
    return function, lambda: globals().update(RATE=2)


def _cell():
    rate = 1

    def change():
        nonlocal rate
        rate = 2

    return lambda: rate, change


def _nested():
    settings = {"layers": [collections.namedtuple("Layer", "rates")(np.ones(2))]}
    return lambda: settings["layers"][0].rates[1], lambda: settings["layers"][0].rates.fill(2)


HOLDERS = {
    "cell": _cell,
    "global": lambda: _global(lambda: RATE),
    "helper": lambda: _global(lambda: helper()),
    "method's global": lambda: _global(Scaled().read),
    "super": lambda: _global(Derived().read),
    "class made in the call": lambda: _global(lambda: Scaled().read()),
    "dataclass": lambda: _attribute(Config()),
    "slots": lambda: _attribute(Slotted()),
    "class attribute": lambda: _attribute(type("Settings", (), {})),
    "namespace": lambda: _attribute(types.SimpleNamespace()),
    "argparse": lambda: _attribute(argparse.Namespace()),
    "module": lambda: _attribute(types.ModuleType("settings")),
    "bound method": lambda: _attribute(Config(), lambda c: c.read),
    "callable object": lambda: _attribute(Config(), lambda c: c),
    "property": lambda: _attribute(Config(), lambda c: lambda: c.same),
    "getattr": lambda: _attribute(Config(), lambda c: lambda: vars(c)["rate"]),
    "default": lambda: _attribute(Config(), lambda c: lambda *, c=c: c.rate),
    "partial": lambda: _attribute(Config(), lambda c: functools.partial(Config.read, c)),
    "dict": lambda: _item({"rate": 1}, "rate"),
    "defaultdict": lambda: _item(collections.defaultdict(int, rate=1), "rate"),
    "mapping": lambda: _item(collections.ChainMap({"rate": 1}), "rate"),
    "series": lambda: _item(pd.Series({"rate": 1}), "rate"),
    "list": lambda: _item([1], 0),
    "array": lambda: _item(np.ones(3), 1),
    "nested": _nested,
}


@pytest.fixture(params=HOLDERS)
def held(request, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "RATE", 1)
    return HOLDERS[request.param]()


def test_a_copy_keeps_its_values(held):
    read, change = held
    copy = frozen(read)
    change()
    assert (read(), copy(), frozen(copy)()) == (2, 1, 1)


@pytest.mark.parametrize(
    "decorate",
    [
        covey.jax_computation("float32[?]"),
        covey.jax_computation,
        covey.python_computation("float32[?]", returns="float32"),
    ],
    ids=["typed", "polymorphic", "python"],
)
def test_a_computation_keeps_its_values_for_sizes_that_it_meets_later(held, decorate):
    read, change = held
    total = decorate(lambda x: np.float32(read()) * x.sum())
    change()
    assert total(np.ones(5, np.float32)) == 5


def test_a_copy_can_be_sent():
    config, table = Config(), np.ones(2)
    copy = frozen(lambda: config.rate + table[0] + Scaled().read() + helper())
    config.rate = table[0] = 5
    assert cloudpickle.loads(cloudpickle.dumps(copy))() == 4


def test_what_the_code_changes_is_still_the_users():
    class Recorder:
        def __init__(self):
            self.calls, self.seen = 0, ["first"]

        def record(self, x):
            self.calls += 1
            self.seen.append(x)

    def note(into, x):
        into.append(x)

    log, passed, counts, recorder = [0], [0], {"calls": 0}, Recorder()
    lock, calls = threading.Lock(), 0

    @covey.python_computation("int32", returns="int32")
    def noisy(x):
        nonlocal calls
        with lock:
            calls += 1
        log.append(x)
        note(passed, x)
        counts["calls"] += 1
        recorder.record(x)
        return x

    noisy(7)
    assert (log, passed, recorder.seen) == ([0, 7], [0, 7], ["first", 7])
    assert calls == counts["calls"] == recorder.calls == 1


def test_an_impure_computation_reads_the_world():
    world = {"now": 1}
    now = covey.python_computation("int32", returns="int32", pure=False)(lambda _: world["now"])
    world["now"] = 2
    assert now(0) == 2


def test_an_object_is_still_found_as_a_key():
    key = Scaled()
    key.name, table = "a", {key: 3}
    assert frozen(lambda: table[key])() == 3


def test_a_name_that_is_defined_later_is_found(monkeypatch):
    copy = frozen(lambda: LATER)  # noqa: F821
    monkeypatch.setitem(globals(), "LATER", 4)
    assert copy() == 4


def test_an_object_that_is_still_being_made_gets_its_other_attributes():
    class Step:
        def __init__(self):
            self.name = "step"
            self.apply = covey.jax_computation(lambda x: x * self.rate)
            self.rate = 3

    assert Step().apply(2) == 6


def test_data_is_not_copied_and_equal_arrays_are_copied_once():
    data, table = np.zeros(1 << 26, np.uint8), np.ones(100)
    first, second = (frozen(lambda: (data, table))() for _ in range(2))
    assert first[0] is data
    assert np.shares_memory(first[1], second[1])
    assert not np.shares_memory(first[1], table)


def test_code_made_in_a_loop_keeps_its_value_and_code_made_once_follows_a_sweep():
    several = [Kept(lambda: rate) for rate in (1, 2, 3)]
    assert [each.for_building()() for each in several] == [1, 2, 3]
    scale = 0
    one, swept = Kept(lambda: scale), []
    for scale in (1, 2):  # noqa: B007
        swept.append(one.for_building())
    assert [each() for each in swept] == [1, 2]
    waiting = [Kept(lambda: scale)]
    scale = 3
    waiting.append(Kept(lambda: scale))
    scale = 5
    with pytest.warns(UserWarning, match="make the model again"):
        assert [each.for_building()() for each in waiting] == [2, 3]


def test_a_setting_is_kept_beside_what_the_code_writes():
    config = {"rate": 2, "more": {"rates": [3], "log": []}, "calls": 0}
    options = types.SimpleNamespace(rate=5, seen=0)

    def scale(x):
        config["calls"] += 1
        config["seen"] = options.seen = int(x)
        config["more"]["log"].append(int(x))
        return x * config["rate"] * config["more"]["rates"][0] * options.rate

    one, other = (covey.python_computation("int32", returns="int32")(scale) for _ in range(2))
    config["rate"] = config["more"]["rates"][0] = options.rate = 100
    assert (one(1), other(2)) == (30, 60)
    assert (config["calls"], config["seen"], options.seen, config["more"]["log"]) == (
        2,
        2,
        2,
        [1, 2],
    )
    config["calls"] = 10
    with warnings.catch_warnings(action="error"):
        one(1)
    assert config["calls"] == 11


def test_an_edit_between_two_calls_is_named_once(held):
    read, change = held
    total = covey.python_computation("float32", returns="float32")(lambda x: x * read())
    total(1)
    change()
    with warnings.catch_warnings(record=True, action="always") as said:
        assert total(1) == total(1) == 1
    assert len(said) == 1 and "changed since the last call" in str(said[0].message)
