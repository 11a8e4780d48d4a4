"""Keys and studies, through the command."""

import hashlib
import json
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from sites.helpers import make_study

import covey
from covey.cli import main
from covey.sites.state import State

NEW = "study new s --key hub.key --url https://127.0.0.1:1 --questions --site a.pub --site b.pub"
TELLS = "import pathlib\npathlib.Path('imported').touch()\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("hub", *"abcd"):
        covey.sites.keygen(name)

    def run(line, code=0):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return err if code else out

    return run


def test_a_private_key_is_private_and_never_overwritten(run):
    run("keygen north")
    assert os.name != "posix" or Path("north.key").stat().st_mode & 0o777 == 0o600
    before = Path("north.key").read_bytes()
    Path("north.pub").unlink()
    assert "never overwritten" in run("keygen north", 2)
    assert Path("north.key").read_bytes() == before and not Path("north.pub").exists()
    assert "letters" in run("keygen nörth", 2)


@pytest.mark.parametrize("name", ["hub.key", "b.pub"])
def test_a_key_of_a_newer_covey_asks_for_an_upgrade(run, name):
    Path(name).write_text(Path(name).read_text().replace("-key-1 ", "-key-2 "))
    assert f"{name} has version 2. Upgrade" in run(f"{NEW} --site c.pub", 2)


@pytest.mark.parametrize("rule", ['"min_rows": -5', '"min_rows": "5"', '"min_rows": 5, "more": 1'])
def test_an_edited_rule_is_named(run, rule):
    run(f"{NEW} --site c.pub")
    path = Path("s/study.json")
    path.write_text(path.read_text().replace('"min_rows": 5', rule))
    assert "$.rules" in run("study show s", 2)


def test_a_public_key_may_come_through_a_mail_program(run):
    Path("c.pub").write_bytes(b"\xef\xbb\xbf " + Path("c.pub").read_bytes().replace(b" ", b"\r\n"))
    assert json.loads(run(f"{NEW} --site c.pub --json"))["sites"][2]["name"] == "c"


def test_show_gives_the_digest_of_the_files_and_imports_none(run):
    Path("lib").mkdir()
    for name in ("main.py", "lib/more.py"):
        Path(name).write_text(TELLS)
    run(f"{NEW} --site c.pub --site d.pub --quorum 3 --program main.py --program lib --clear top")
    shown, text = json.loads(run("study show s --json")), run("study show s")
    names = ["certificate.pem", "program/lib/more.py", "program/main.py", "study.json"]
    lines = [f"{hashlib.sha256(Path('s', n).read_bytes()).hexdigest()}  {n}\n" for n in names]
    assert shown["digest"] == hashlib.sha256("".join(lines).encode()).hexdigest()
    assert all(
        part in text for part in (shown["digest"], "reveal that site's", "clear, top", *names)
    )
    assert not Path("imported").exists()


@pytest.mark.parametrize("flag", [["-m", "covey"], ["-Bmcovey"]])
def test_python_imports_nothing_from_inside_a_studys_folder(run, flag):
    run(f"{NEW} --site c.pub")
    for name in ("typer", "typing", "numpy", "json"):
        Path(f"s/{name}.py").write_text(TELLS)
    subprocess.run([sys.executable, *flag, "study", "show", "."], cwd="s", check=True)
    assert not Path("s/imported").exists()


def test_a_party_keeps_its_place_with_a_new_key_and_the_coordinator_can_move(run):
    run(f"{NEW} --site c.pub")
    Path("new").mkdir()
    for name in ("hub", "a", "b"):
        covey.sites.keygen(f"new/{name}")
    run("study change s --key hub.key --remove a --add new/a.pub --replace new/b.pub")
    assert "no party 'd'" in run("study change s --key hub.key --replace d.pub", 2)
    assert "its coordinator" in run("study change s --key hub.key --replace new/hub.pub", 2)
    run("study change s --key new/hub.key --replace new/hub.pub --url https://localhost:2")
    study = covey.sites.read_study("s")
    assert list(study.sites) == ["a", "b", "c"] and study.url == "https://localhost:2"
    assert all(study.key_of(f"new/{name}.key", coordinator=False) for name in "ab")
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain("s/certificate.pem", "new/hub.key")


@pytest.mark.parametrize(
    "change",
    [
        lambda: Path("s/program/main.py").write_text(TELLS + "# changed"),
        lambda: Path("s/program/numpy.py").write_text(TELLS),
        lambda: covey.sites.change_study("s", key="hub.key", add="d.pub"),
        lambda: (p := Path("s/study.json")).write_text(p.read_text().replace("false", "true", 1)),
        lambda: (p := Path("s/certificate.pem")).write_text(p.read_text() * 2),
    ],
)
@pytest.mark.parametrize("flag", ["", "--rehearse"])
def test_a_changed_study_is_refused_before_anything_is_imported(run, change, flag):
    Path("main.py").write_text(TELLS)
    digest = json.loads(run(f"{NEW} --site c.pub --program main.py --json"))["digest"]
    change()
    said = run(f"site s --key a.key --data a.csv --approve {digest} {flag}", 2)
    assert "not the one that was approved" in said and not Path("imported").exists()


def test_sites_can_be_added_and_removed(run):
    run(f"{NEW} --site c.pub")
    assert "not 2" in run("study change s --key hub.key --remove a", 2)
    assert "its coordinator" in run("study change s --key a.key --add d.pub", 2)
    assert (
        json.loads(run("study change s --key hub.key --add d.pub --json"))["rules"]["quorum"] == 4
    )
    after = json.loads(run("study change s --key hub.key --remove a --json"))
    assert [site["name"] for site in after["sites"]] == ["b", "c", "d"]
    said = run(f"site s --key a.key --data a.csv --approve {after['digest']}", 2)
    assert "does not know a.key" in said


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (NEW, "from 3 to 1,000 sites"),
        (f"{NEW} --site a.pub", "occurs twice"),
        (f"{NEW} --site hub.pub", "occurs twice"),
        (f"{NEW} --site c.key", "private key"),
        (f"{NEW} --site c.pub --quorum 2", "--quorum is from 3"),
        (f"{NEW} --site c.pub --url http://hub", "TLS is always on"),
        (f"{NEW} --site c.pub --key hub.pub", "no private key"),
        (f"{NEW} --site c.pub --program gone.py", "gone.py"),
        ("study show .", "no study"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_study(run, line, cause):
    assert cause in run(line, 2) and not Path("s").exists()


def test_a_study_needs_its_key_and_a_site_its_digest(run):
    run(f"{NEW} --site c.pub")
    assert "--key" in run("stats s", 2)
    assert "--approve" in run("site s --key a.key --data a.csv", 2)
    assert "exists" in run(f"{NEW} --site c.pub", 2)


def test_a_rehearsal_shows_what_would_leave_and_dials_nobody(tmp_path, monkeypatch):
    program = """
import covey
def load(path): return [2.0, 5.0]
total = covey.federated_computation("{float32*}@CLIENTS")(lambda d: covey.federated_sum(covey.sequence_sum(d)))
top = covey.federated_computation("{float32*}@CLIENTS")(lambda d: covey.federated_max(covey.sequence_sum(d)))
low = covey.federated_computation("{float32*}@CLIENTS")(lambda d: covey.federated_min(covey.sequence_sum(d)))
"""  # noqa: E501
    study = make_study(tmp_path, "abc", program, clear=["top"])
    monkeypatch.setattr("socket.socket.__init__", None)
    described, *found = covey.sites.rehearse(study.path, key=tmp_path / "a.key", data="a")
    assert described["uploads"][0]["type"] == "float32"
    seen = {r["name"]: [(u["kind"], u["values"]) for u in r["uploads"]] for r in found}
    assert seen == {"total": [("masked", [7.0])], "top": [("clear", [7.0])], "low": []}
    assert "--clear low" in found[2]["failed"]


def test_version_1_opens_and_a_newer_one_asks_for_an_upgrade(tmp_path):
    shutil.copytree(Path(__file__).with_name("v1"), tmp_path, dirs_exist_ok=True)
    study = covey.sites.read_study(tmp_path / "study")
    assert study.digest == (tmp_path / "digest.txt").read_text()
    settings = tmp_path / "study" / "study.json"
    settings.write_text(settings.read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(covey.InputError, match="Upgrade covey"):
        covey.sites.read_study(tmp_path / "study")


def test_a_sites_state_of_version_1_opens_whole(tmp_path):
    shutil.copytree(Path(__file__).with_name("v1") / "state", tmp_path, dirs_exist_ok=True)
    with State(tmp_path, "north") as state:
        weights, count = state.kept("cd" * 16, covey.to_type("<w=float32[2],n=int32>"))
        assert (weights.tolist(), count, state.ledger.epsilon) == ([1.5, -2], 7, 5)
        state.bind("ab" * 32, ["east", "north", "south"])
        with pytest.raises(covey.CoveyError, match="for another cohort"):
            state.bind("ab" * 32, ["north", "south", "west"])
    exact = covey.privacy.epsilon(noise_multiplier=2, rounds=4, delta=1e-5, accountant="pld")
    assert covey.sites.read_ledger(tmp_path).epsilon == pytest.approx(exact, rel=1e-2)
