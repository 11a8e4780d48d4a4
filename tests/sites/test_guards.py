"""A quorum, and parties that break the protocol. Sites are processes, and TLS is real."""

import contextlib
import json
import math
import threading
import types

import numpy as np
import pytest
from scipy import stats
from sites.helpers import Processes, audit, connect, make_study, until
from sites.proxy import header_of, post

import covey
from covey.sites import SiteError, messages
from covey.sites.keys import Key
from covey.sites.masks import Masks
from covey.sites.messages import Body, Header
from covey.sites.transport.https import exchange, gathering
from covey.sites.transport.https.dialer import Dialer, Stopped

pytestmark = pytest.mark.slow

VALUES = {"a": "1", "b": "3", "c": "5", "d": "100"}
PROGRAM = """
import pathlib, time, numpy as np, covey

def load(path):
    return [float(path)]

@covey.python_computation(returns="float32")
def value(rows):
    while (x := sum(rows)) == 100 and pathlib.Path("hold").exists():
        time.sleep(0.02)
    return x

def traced(*more):
    return lambda f: covey.federated_computation(f, "{float32*}@CLIENTS", *more)

mean = traced()(lambda data: covey.federated_mean(covey.federated_map(value, data)))
top = traced()(lambda data: covey.federated_max(covey.federated_map(value, data)))
each = traced()(lambda data: covey.federated_map(value, data))

@traced()
def variance(data):
    given = covey.federated_map(value, data), covey.federated_broadcast(mean(data))
    return covey.federated_mean(covey.federated_map(lambda x, m: (x - m) ** 2, given))

@traced("float32[3000]@SERVER")
def scaled(data, vector):
    given = covey.federated_map(value, data), covey.federated_broadcast(vector)
    return covey.federated_sum(covey.federated_map(lambda x, v: x * v, given))
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    study = make_study(folder, [*VALUES, "e"], PROGRAM, quorum=3, clear=["top"])
    with Processes(study) as processes:
        for name, value in VALUES.items():
            processes.start(name, value)
        yield types.SimpleNamespace(study=study, folder=folder)


@pytest.fixture
def sites(world):
    with connect(world.study, deadline=200) as sites:
        yield sites


def test_a_late_value_enters_no_stage(world, sites):
    program, four = sites.program, sites.datasets(VALUES)
    assert program.variance(four) == pytest.approx(np.var([1, 3, 5, 100]))
    hub, before = sites._link.gather.args[0], len(audit(world.study, "d", "upload"))
    (world.folder / "hold").touch()
    hub.deadline = 2
    with pytest.warns(UserWarning, match="without d"):
        assert program.mean(four) == 3 and sites.answered == ["a", "b", "c"]
        assert program.variance(four) == pytest.approx(np.var([1, 3, 5]))
    (world.folder / "hold").unlink()
    hub.deadline = 200
    until(lambda: "d" not in hub._gone)
    assert program.mean(sites.datasets([*"abc"])) == 3
    assert program.mean(four) == 27.25
    assert len(audit(world.study, "d", "upload")) == before + 1


def test_the_coordinator_says_whom_it_waits_for(sites, caplog):
    sites.program.mean(sites.datasets([*"abc"]))
    sites._link.gather.args[0].deadline = 2.5
    with pytest.raises(SiteError, match=r"3 sites are needed.*\n  e: It had not called"):
        sites.program.mean(sites.datasets([*"abe"]))
    assert "Here: a, b. Not here: e." in caplog.text


def test_the_coordinator_sees_uniform_bytes_that_never_repeat(sites, monkeypatch):
    seen, add = [], gathering.Total.add
    monkeypatch.setattr(gathering.Total, "add", lambda *a: (seen.append(a[2].copy()), add(*a)))
    for _ in range(2):
        assert (sites.program.scaled(sites.datasets([*"abc"]), np.ones(3000, "f4")) == 9).all()
    assert len({upload[:16].tobytes() for upload in seen}) == len(seen) == 6
    assert all(stats.chisquare(np.bincount(x, minlength=256)).pvalue > 1e-9 for x in seen)


def assert_refused(world, sites, cause, call=None):
    """The sites themselves refuse, log it, and upload nothing."""
    before = [audit(world.study, name, "upload") for name in "abc"]
    with pytest.raises(SiteError, match=cause):
        call() if call else sites.program.mean(sites.datasets([*"abc"]))
    refusals = [e["reason"] for name in "abc" for e in audit(world.study, name, "refusal")]
    assert any(cause in reason for reason in refusals)
    assert before == [audit(world.study, name, "upload") for name in "abc"]


def test_sites_refuse_a_cohort_of_two(world, sites):
    sites._link.rules = sites._link.rules._replace(quorum=2)
    assert_refused(world, sites, "too small", lambda: sites.program.mean(sites.datasets([*"ab"])))


def test_sites_refuse_what_the_rules_forbid(world, sites):
    sites._link.rules = sites._link.rules._replace(by_site=True)
    assert_refused(world, sites, "--by-site", lambda: sites.program.each(sites.datasets([*"abc"])))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"plan": "0" * 64}, "other stages"),
        ({"name": '{"type": "program", "program": "load"}'}, "has no 'load'"),
        (
            {
                "name": json.dumps(
                    {"type": "routine", "routine": {"name": "tabular.Gradients", "settings": "{}"}}
                )
            },
            "only the study's",
        ),
        ({"stage": "0"}, "does not have the form"),
        ({"rows": []}, "does not fit"),
    ],
)
def test_sites_refuse_an_order_that_was_not_approved(world, sites, change, cause):
    gather = sites._link.gather
    sites._link.gather = lambda order, cohort: gather(order | change, cohort)
    assert_refused(world, sites, cause)


@pytest.mark.parametrize(
    ("vector", "cause"),
    [
        (np.ones(2999, "f4"), "end too soon"),
        (np.ones(3000, "f8"), "larger than its type"),
        (np.full(3000, math.nan, "f4"), "not finite"),
    ],
)
def test_sites_refuse_a_broadcast_of_another_type(world, sites, monkeypatch, vector, cause):
    begin, sent = gathering.Gathering.begin, [memoryview(vector.tobytes())]
    monkeypatch.setattr(gathering.Gathering, "begin", lambda *a: begin(*a[:3], sent))
    given = sites.datasets([*"abc"]), np.ones(3000, "f4")
    assert_refused(world, sites, cause, lambda: sites.program.scaled(*given))


def test_a_value_is_masked_once_for_one_cohort(world, sites, monkeypatch):
    sums, seen, add = gathering.Gathering.sums, [], gathering.Total.add
    monkeypatch.setattr(gathering.Total, "add", lambda *a: (seen.append(bytes(a[2])), add(*a)))

    def again_and_without_d(self, layout):
        assert sums(self, layout)[0] == sums(self, layout)[0] == 109
        assert len(seen) == 2 * len(set(seen)) == 8
        self.cohort.remove("d"), self._offers.pop("d")
        return sums(self, layout)

    monkeypatch.setattr(gathering.Gathering, "sums", again_and_without_d)
    with pytest.raises(SiteError, match="for another cohort"):
        sites.program.mean(sites.datasets(VALUES))
    assert len(seen) == 8


@contextlib.contextmanager
def playing_e(world, upload):
    """The site e, which follows the protocol until it sends `upload`."""
    key, stop = Key.read(world.folder / "e.key"), threading.Event()

    def play():
        with Dialer(world.study, key, lambda *_: None, stop) as line, contextlib.suppress(Stopped):
            asked, _ = line.send("wait")
            offer = Body.json(Masks(world.study, key, asked.request).offer)
            asked, _ = line.send("answer", offer, request=asked.request, step="order")
            line.send("answer", Body.of(upload), request=asked.request, step=asked.step)

    threading.Thread(target=play, daemon=True).start()
    yield
    stop.set()


@pytest.mark.parametrize(
    ("name", "upload", "cause"),
    [
        ("mean", bytes(81), "e: .*size of its type"),
        ("mean", bytes(80), "did not cancel"),
        ("top", np.float32("inf").tobytes(), "e: .*not finite"),
        ("top", bytes(3), "e: .*end too soon"),
        ("top", bytes(10**6), "e: .*larger than its type"),
    ],
)
def test_the_coordinator_refuses_a_wrong_upload(world, sites, name, upload, cause):
    with playing_e(world, upload), pytest.raises(SiteError, match=cause):
        getattr(sites.program, name)(sites.datasets([*"abe"]))


def test_strangers_forgeries_replays_and_floods_are_refused_and_logged(world, sites, caplog):
    study, key = world.study, Key.read(world.folder / "e.key")
    stranger = Key.read(covey.sites.keygen(world.folder / "stranger")[0])
    hub = sites._link.gather.args[0]
    hub.instruction = hub.nothing  # no message is held

    def message(key=key, body=b"", **fields):
        header = Header("wait", study.digest, "e", hub._session, "nonce", 1)._replace(**fields)
        return messages.sealed(key, header, Body.of(body)) + body

    for sent, cause in [
        (b"GET / HTTP/1.1" * 9, "no message of covey's"),
        (message(stranger, sender="stranger"), "'stranger' is unknown"),
        (message(stranger), "signature is bad"),
        (message(body=b"one")[:-3] + b"two", "not what e signed"),
        (message(body=bytes(messages.CHUNK + 1))[:2000], "at most 4,194,304 bytes"),
    ]:
        status, reply = post(study, sent)
        assert status == 403 and cause.encode() in reply and cause in caplog.text
    kinds = [header_of(post(study, message(count=2))[1])["kind"] for _ in range(2)]
    assert kinds == ["wait", "again"] and "replay" in caplog.text
    assert header_of(post(study, message(study="0" * 64))[1])["kind"] == "refused"
    assert "approved another study" in caplog.text
    hub._rates["e"] = exchange.Bucket(rate=1e-9, burst=1)
    kinds = [header_of(post(study, message(count=count))[1])["kind"] for count in (3, 4)]
    assert kinds == ["wait", "slower"] and "messages a second" in caplog.text
