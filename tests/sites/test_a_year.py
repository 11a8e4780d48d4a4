"""What happens to a study over time: trust, proxies, versions, absences, failures and new keys."""

import dataclasses
import datetime
import errno
import os
import shutil
import threading
import types

import pytest
from sites.helpers import audit, connect, free_port, make_study, threads, until

import covey
from covey.core.errors import spelling_options
from covey.formats import files
from covey.frame.options import FileOptions
from covey.sites import SiteError, keys, messages
from covey.sites.failures import kind_of_failure
from covey.sites.site import working
from covey.sites.transport.https import exchange, https_client, server
from covey.sites.transport.https.dialer import Dialer, Stopped

NAMES = ["a", "b", "c"]
PROGRAM = """
import covey

def load(path):
    return covey.data.read_table(path).pooled()

@covey.federated_computation("{<x=int64,y=int64>*}@CLIENTS")
def rows(data):
    return covey.federated_sum(covey.federated_map(covey.python_computation(returns="int32")(len), data))
"""  # noqa: E501


def tables(folder, names=NAMES, rows=40):
    for at, name in enumerate(names):
        lines = (f"{n * 7 % 23 + at},{n * 7 % 23 + n % 3}\n" for n in range(rows))
        (folder / f"{name}.csv").write_text("x,y\n" + "".join(lines))
    return {name: folder / f"{name}.csv" for name in names}


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.mark.parametrize(
    ("exceptions", "host", "direct"),
    [
        ("localhost,fd00::/8", "hub.example.org", False),
        ("localhost, fd00::/8", "[fd00::1]", True),
        ("10.0.0.0/8,.example.org", "10.1.2.3", True),
        ("10.0.0.0/8,.example.org", "hub.example.org", True),
        ("10.0.0.0/8,*.local,<local>", "11.1.2.3", False),
        ("hub.example.org:8443", "hub.example.org", True),
        ("*", "hub.example.org", True),
    ],
)
def test_no_proxy_may_hold_names_and_ranges(environment, exceptions, host, direct):
    environment("NO_PROXY", exceptions)
    environment("HTTPS_PROXY", "127.0.0.1:1")
    environment("ALL_PROXY", "socks5://127.0.0.1:2")
    proxy = https_client.proxy_for(f"https://{host}:8443")
    assert proxy == (None if direct else "http://127.0.0.1:1")


def test_only_a_setting_that_concerns_the_site_stops_it(environment, tmp_path):
    study = make_study(tmp_path, NAMES)
    environment("HTTP_PROXY", "nonsense://")
    https_client.pinned(study).close()
    environment("HTTPS_PROXY", "nonsense://me:secret@127.0.0.1")
    with pytest.raises(covey.InputError, match="is not like http") as raised:
        https_client.pinned(study)
    assert "secret" not in str(raised.value)
    environment("SSL_CERT_FILE", str(tmp_path / "gone.pem"))
    with pytest.raises(covey.InputError, match="SSL_CERT_FILE names"):
        https_client.by_authority(study)


def first_notice(study):
    """What the site a hears first when it calls."""
    heard, stop = [], threading.Event()
    key = keys.Key.read(study.path.parent / "a.key")
    line = Dialer(study, key, lambda *notice: (heard.append(notice), stop.set()), stop)
    with line, pytest.raises(Stopped):
        while True:
            line.send("wait")
    return heard[0]


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(messages, "POLL", 0)


def test_the_studys_certificate_is_trusted_whatever_the_system_says(
    tmp_path, monkeypatch, no_waiting
):
    def reject(*_, **__):
        raise AssertionError("The system was asked.")

    monkeypatch.setattr("truststore.SSLContext.wrap_socket", reject)
    with connect(study := make_study(tmp_path, NAMES)):
        assert first_notice(study)[0] == "connected"


def test_an_expired_certificate_is_named_at_both_ends_and_can_be_renewed(
    tmp_path, monkeypatch, no_waiting
):
    long_ago = types.SimpleNamespace(now=lambda zone: datetime.datetime(2001, 1, 1, tzinfo=zone))
    with monkeypatch.context() as then:
        then.setattr(
            keys, "datetime", types.SimpleNamespace(**vars(datetime) | {"datetime": long_ago})
        )
        study = make_study(tmp_path, NAMES)
    with pytest.raises(covey.InputError, match="expired on 2010-12-30"), connect(study):
        pass
    with monkeypatch.context() as unchecked:
        unchecked.setattr(server, "_check_dates", lambda *_, **__: None)
        with connect(study):
            assert "has expired" in first_notice(study)[1]
    study = covey.sites.change_study(study.path, key=tmp_path / "hub.key", url=study.url)
    with connect(study):
        assert first_notice(study)[0] == "connected"


def test_a_site_of_another_version_is_named_to_the_analyst(tmp_path):
    study = make_study(tmp_path, NAMES)
    hub = exchange.Exchange(study, keys.Key.read(tmp_path / "hub.key"), deadline=0.01)
    header = messages.Header("wait", study.digest, "b", version=1)
    with pytest.raises(covey.sites.Refusal):
        hub.admit(messages.sealed(keys.Key.read(tmp_path / "b.key"), header, messages.EMPTY))
    reasons = hub.collect(exchange.Step("r", "order", NAMES, None, None), least=3)
    assert "b runs covey" in reasons["b"] and "version 1 of" in reasons["b"]


SCHEMA = '[variables.x]\ntype = "number"\nrange = [0, 9]\n'


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (None, "absent"),
        (b"", "empty"),
        (b"x,y\n", "empty"),
        (b"x,y\n1,M\xfcller\n", "encoding"),
        (b"x,y\n77,1\n", "schema"),
        (b"x,y\n1,1\n<9,1\n", "schema"),
        (b"z,y\n1,1\n", "schema"),
    ],
)
def test_the_kind_of_a_failure_is_told(tmp_path, content, kind):
    (tmp_path / "schema.toml").write_text(SCHEMA)
    study, path = make_study(tmp_path, NAMES, schema=tmp_path / "schema.toml"), tmp_path / "a.csv"
    if content is not None:
        path.write_bytes(content)
    key = keys.Key.read(tmp_path / "a.key")
    with (
        spelling_options(as_flags=True),
        working(study, key, path, tmp_path / "state", None, FileOptions()) as work,
        pytest.raises(covey.CoveyError) as raised,
    ):
        work.describe({"part": None, "steps": []})
    assert kind in kind_of_failure(raised.value) and "--text" not in str(raised.value)


def test_fresh_rows_versions_a_full_disk_and_a_site_that_is_gone(tmp_path, monkeypatch):
    study = make_study(tmp_path, [*NAMES, "d"], PROGRAM, quorum=3)
    paths, append = tables(tmp_path), files.append

    def no_room_for_an_upload(path, content):
        if path.parent.name == "a-state" and b'"upload"' in content:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(path, content)

    read, describe = [], covey.sites.work.Work.describe
    monkeypatch.setattr("covey.sites.work.Work.describe", lambda *a: read.append(describe(*a)))
    with threads(study, paths):
        until(lambda: len(read) == 3)
        monkeypatch.undo()
        tables(tmp_path, rows=50)
        with connect(study, deadline=200) as sites:
            assert sites.program.rows(sites.datasets(NAMES)) == 150
            hub = sites._link.gather.args[0]
            for hub.deadline in (1, 1e6):  # the second would not end if d were waited for
                with pytest.warns(UserWarning, match="without d"):
                    assert sites.program.rows(sites.datasets()) == 150
            monkeypatch.setattr(files, "append", no_room_for_an_upload)
            with pytest.raises(SiteError, match=r"a: Its disk is full\."):
                sites.program.rows(sites.datasets(NAMES))
            assert not list(tmp_path.glob("a-state/outbox/*.json"))  # so it cannot be sent later
            monkeypatch.undo()
            assert sites.program.rows(sites.datasets(NAMES)) == 150
    software = f"covey {covey.__version__}"
    assert hub.software == dict.fromkeys(NAMES, software)
    summary = covey.sites.read_audit(tmp_path / "a-state")
    assert summary.versions == [f"{software} at this site", f"{software} at the coordinator"]
    assert summary.intact and dataclasses.astuple(summary.left[0])[:3] == ("rows", "masked", 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_run_goes_on_with_new_keys_at_a_new_address_and_seldom_evaluates(tmp_path):
    study, paths = make_study(tmp_path, NAMES, questions=True), tables(tmp_path)

    def train(study, rounds):
        with threads(study, paths), connect(study, deadline=200) as sites:
            options = {"label": "y", "task": "numbers", "out": tmp_path / "run"}
            return covey.tabular.train(sites, rounds=rounds, **options)

    train(study, 2)
    (tmp_path / "new").mkdir()
    for name in ("hub", "a"):
        for path in covey.sites.keygen(tmp_path / "new" / name):
            shutil.move(path, tmp_path / path.name)
    study = covey.sites.change_study(
        study.path,
        key=tmp_path / "hub.key",
        replace=[tmp_path / "hub.pub", tmp_path / "a.pub"],
        url=f"https://127.0.0.1:{free_port()}",
    )
    model = train(study, 12)
    assert model.results["resumed_after"] == 2 and len(audit(study, "a", "start")) == 2
    assert [record["round"] for record in model.run.history if "eval" in record] == [10]
