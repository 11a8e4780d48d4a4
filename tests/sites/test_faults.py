"""Faults, with sites as processes behind proxies, over TLS.

North's proxy is a tunnel. That of south and east inspects TLS, and so can see and disturb messages.
"""

import itertools
import subprocess
import sys
import types

import numpy as np
import pytest
from sites.helpers import Processes, audit, connect, make_study, until
from sites.proxy import Proxy, authority, header_of

import covey
from covey.sites import SiteError, messages

pytestmark = pytest.mark.slow

MARKER = "xq7marker"
FILES = {"north": "north.csv", "south": "south.csv", "east": f"{MARKER}-east.csv"}
HELPER = "def examples(c): return {'x': c['x'].astype('f4')[:, None], 'y': c['y'].astype('i4')}"
PROGRAM = """
import pathlib, jax.numpy as jnp, numpy as np, optax, covey
from preparing import examples

def load(path):
    table = covey.data.read_table(path).pooled()
    return {"batches": covey.Dataset.from_tensor_slices(examples(table.columns())).batch(4), "table": table}

model = covey.learning.FunctionalModel(
    initial_weights={"w": np.zeros((1, 2), "f4"), "b": np.zeros(2, "f4")},
    predict_on_batch=lambda w, x, training: x @ w["w"] + w["b"],
    loss=optax.softmax_cross_entropy_with_integer_labels,
    input_spec="<x=float32[?,1],y=int32[?]>",
)
process = covey.learning.build_scaffold(model, 0.2, num_clients=3)
TABLE = "{<x=float64,y=int64,note=str>*}@CLIENTS"

@covey.federated_computation(TABLE)
def two_large_stages(data):
    sizes = covey.federated_map(covey.python_computation(returns="int32")(len), data)
    ramps = covey.federated_map(lambda n: n * jnp.arange(6e5), sizes)
    total = covey.federated_broadcast(covey.federated_sum(ramps))
    return covey.federated_sum(covey.federated_map(jnp.add, (ramps, total)))

@covey.federated_computation(TABLE)
def notes_as_numbers(data):
    parse = covey.python_computation(returns="float32")(lambda rows: sum(float(r["note"][1:]) for r in rows))
    return covey.federated_sum(covey.federated_map(parse, data))
"""  # noqa: E501
TRAIN = """
import covey
with covey.sites.connect("study", key="hub.key", deadline=200) as sites:
    covey.program.train(sites.program.process, sites, rounds=6, directory="run", checkpoint_every=2)
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    for size, (name, file) in enumerate(FILES.items(), 9):
        note = MARKER if name == "east" else "n1"
        rows = (f"{np.sin(size * i):.3f},{i % 3 % 2},{note}\n" for i in range(size))
        (folder / file).write_text("x,y,note\n" + "".join(rows))
    (folder / "preparing.py").write_text(HELPER)
    study = make_study(folder, FILES, PROGRAM, also=[folder / "preparing.py"], questions=True)
    trusted, server = authority(folder)
    with Proxy(study) as tunnel, Proxy(study, server) as proxy, Processes(study) as processes:
        processes.start("north", **tunnel.environment)
        for name in ("south", "east"):
            processes.start(name, FILES[name], **proxy.environment, SSL_CERT_FILE=str(trusted))
        with connect(study) as sites:
            own = covey.data.ClientData.from_function(
                FILES, lambda name: sites.program.load(folder / FILES[name])["batches"]
            )
            weights = covey.program.train(sites.program.process, own, rounds=6).weights
        yield types.SimpleNamespace(**locals())


@pytest.fixture
def sites(world):
    with connect(world.study, deadline=200) as sites:
        yield sites
    world.proxy.meddle = None


def assert_trained(world, weights):
    for name, expected in world.weights.items():
        np.testing.assert_allclose(weights[name], expected, rtol=1e-5)


def once(world, sender, step, nth, action, index=0):
    """Has `action(forward)` handle a site's nth answer in this step. Returns whether it has."""
    requests, happened = set(), []

    def meddle(header, forward):
        which = header["sender"], header["step"], header["index"]
        if which != (sender, step, index) or header["request"] in requests:  # as in a retry
            return forward()
        requests.add(header["request"])
        if len(requests) != nth:
            return forward()
        happened.append(header)
        return action(forward)

    world.proxy.meddle = meddle
    return happened


def test_sites_behind_proxies_train_as_in_simulation(world, sites):
    assert_trained(world, covey.program.train(sites.program.process, sites, rounds=6).weights)
    assert world.tunnel.tunnels and not world.tunnel.sent
    assert {header_of(message)["sender"] for message in world.proxy.sent} == {"south", "east"}


def test_lost_and_repeated_messages_are_harmless(world, sites):
    turns, replies = itertools.count(), [None]

    def meddle(header, forward):
        if (turn := next(turns) % 9) == 1:
            return None
        replies.append(forward())
        return {3: lambda: None, 5: forward, 7: lambda: replies[-2]}.get(turn, replies[-1:].pop)()

    world.proxy.meddle = meddle
    assert_trained(world, covey.program.train(sites.program.process, sites, rounds=6).weights)
    refusals = audit(world.study, "south", "refusal") + audit(world.study, "east", "refusal")
    assert any("replay" in entry["reason"] for entry in refusals)


@pytest.mark.parametrize(("step", "arrives"), [("order", False), ("order", True), ("sums", False)])
def test_a_site_is_killed_in_a_round(world, sites, step, arrives):
    def kill(forward):
        world.processes.kill("south")
        if arrives:
            forward()
        world.processes.start("south")

    killed = once(world, "south", step, 3, kill)
    assert_trained(world, covey.program.train(sites.program.process, sites, rounds=6).weights)
    request = killed[0]["request"]
    uploads = [e for e in audit(world.study, "south", "upload") if e["request"] == request]
    assert len(uploads) == (not arrives)  # if the key that it offered is lost, the call begins anew
    if step == "sums":  # after the restart it sent the very same bytes
        sent = [h for h in map(header_of, world.proxy.sent) if h["request"] == request]
        hashes = [h["hash"] for h in sent if (h["sender"], h["step"]) == ("south", "sums")]
        assert len(hashes) > 1 and {messages.hash_of([h]) for h in hashes} == {uploads[0]["hash"]}


def test_a_site_is_killed_within_an_upload_and_so_between_stages(world, sites):
    killed = once(world, "east", "sums", 1, lambda _: world.processes.restart("east"), index=1)
    found = sites.program.two_large_stages(sites.part("table").datasets())
    np.testing.assert_allclose(found, 4 * (9 + 10 + 11) * np.arange(6e5), rtol=1e-6)
    assert killed and audit(world.study, "east", "restart")


def test_the_coordinator_is_killed_and_no_state_advances_twice(world):
    for step in ("sums", "order", None):
        with subprocess.Popen([sys.executable, "-c", TRAIN], cwd=world.folder) as hub:
            killed = once(world, "east", step, 4, lambda forward: (forward(), hub.kill())[0])
        assert bool(killed) == bool(hub.returncode) == bool(step)
    run = covey.program.open_run(world.folder / "run")
    assert_trained(world, run.weights)
    assert [record["round"] for record in run.history] == [1, 2, 3, 4, 5, 6]


def test_an_absent_site_is_named_and_the_run_resumes(world, tmp_path):
    def train(sites, **options):
        process = sites.program.process
        return covey.program.train(process, sites, rounds=6, directory=tmp_path, **options)

    with connect(world.study, deadline=200) as sites:

        def leave(record):
            if record["round"] == 2:
                world.proxy.meddle = lambda h, forward: (
                    None if h["sender"] == "south" else forward()
                )
                sites._link.gather.args[0].deadline = 3

        with pytest.raises(SiteError, match=r"south: It had not .* deadline of 3 s"):
            train(sites, callback=leave)
    world.proxy.meddle = None
    with connect(world.study, deadline=200) as sites:
        assert_trained(world, train(sites).weights)


def test_a_failure_gives_a_reference_and_nothing_sent_holds_the_marker(world, sites):
    with pytest.raises(SiteError, match="east: Its code or its data failed") as raised:
        sites.program.notes_as_numbers(sites.part("table").datasets())
    failure = audit(world.study, "east", "failure")[-1]
    assert failure["reference"] in str(raised.value) and MARKER[1:] in failure["details"]
    assert covey.analytics.count(sites.part("table")) == 30
    assert MARKER[1:].encode() not in b"".join(world.proxy.sent)


def test_an_unreadable_or_changed_file_is_the_sites_failure(world, tmp_path):
    file, original = world.folder / FILES["east"], (world.folder / FILES["east"]).read_text()

    def train(rounds):
        with connect(world.study, deadline=200) as sites:
            covey.program.train(sites.program.process, sites, rounds=rounds, directory=tmp_path)

    train(1)
    try:
        file.write_text(original.replace("0.000", "0.001"))
        with pytest.raises(covey.InputError, match="the rows of east in data changed"):
            train(2)
        file.unlink()
        with pytest.raises(SiteError, match=r"east: Its file of data is absent\. \(reference"):
            train(2)
    finally:
        file.write_text(original)
    assert MARKER in audit(world.study, "east", "failure")[-1]["details"]
    assert MARKER.encode() not in b"".join(world.proxy.sent)
    train(2)


def test_a_certificate_must_be_the_studys_or_from_a_trusted_authority(world):
    with connect(world.study, certificate=world.server):  # north does not trust that authority
        until(
            lambda: any(
                "certificate" in e["reason"] for e in audit(world.study, "north", "refusal")
            )
        )
    assert "certificate" in (world.folder / "north.log").read_text()


def test_a_site_ends_cleanly_and_shares_its_state_with_no_other(world):
    first = world.processes.running["north"]
    world.processes.start("north")
    assert world.processes.running.pop("north").wait() == 2
    first.terminate()
    assert first.wait() == 0 and audit(world.study, "north")[-1]["event"] == "stop"
    assert "Another site is running" in (world.folder / "north.log").read_text()
