"""The audit log's chain, a full disk, and `covey audit`."""

import errno
import hashlib
import itertools
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from covey.cli.commands import app
from covey.formats import files
from covey.sites import read_audit
from covey.sites.audit.log import AuditLog

UPLOAD = {"name": "mean", "kind": "masked", "size": 600, "cohort": ["a", "b", "c", "d"]}


@pytest.fixture
def path(tmp_path):
    log = AuditLog(tmp_path)
    log.append("start", study="ab12", software="covey 9")
    for cohort in (UPLOAD["cohort"], ["a", "b", "c"]):
        log.append("request", kind="compute", name={"program": "mean\x1b[2J"})
        log.append("upload", **UPLOAD | {"cohort": cohort})
    log.append("request", kind="compute", name={"program": "top"})
    log.append("refusal", reason="The study does not allow that.")
    log.append("stop")
    return tmp_path / "audit.jsonl"


def test_each_line_has_the_hash_of_the_one_before(path):
    lines = [b"", *path.read_bytes().splitlines(keepends=True)]
    for before, line in itertools.pairwise(lines):
        assert json.loads(line)["previous"] == hashlib.sha256(before).hexdigest()
    assert read_audit(path.parent).last_hash == hashlib.sha256(lines[-1]).hexdigest()


def test_the_command_says_what_was_asked_and_what_left(path):
    summary = json.loads(CliRunner().invoke(app, ["audit", str(path.parent), "--json"]).stdout)
    asked = [(each["name"], each["times"]) for each in summary["asked"]]
    assert asked == [("mean", 2), ("program top", 1)]
    sent = {"name": "mean", "kind": "masked", "times": 2, "bytes": 1200, "fewest_sites": 3}
    assert summary["intact"] and summary["left"] == [sent | {"contents": []}]
    text = CliRunner().invoke(app, ["audit", str(path.parent)]).stdout
    for part in ("is whole", "masked sums", "1.2 kB", "covey 9", "not allow that. (1 time)"):
        assert part in text
    assert "\x1b[2J" not in text


EDITS = {
    "changed": lambda lines, at: [*lines[:at], lines[at].replace(b"T", b" "), *lines[at + 1 :]],
    "removed": lambda lines, at: lines[:at] + lines[at + 1 :],
    "repeated": lambda lines, at: lines[: at + 1] + lines[at:],
    "the rest removed": lambda lines, at: lines[:at],
    "not JSON": lambda lines, at: [*lines[:at], b"\xff\n", *lines[at + 1 :]],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("at", [0, 3, 7])
def test_any_edit_is_found_also_after_the_site_has_gone_on(path, edit, at):
    path.write_bytes(b"".join(EDITS[edit](path.read_bytes().splitlines(keepends=True), at)))
    assert not read_audit(path.parent).intact
    AuditLog(path.parent).append("stop")
    assert not read_audit(path.parent).intact
    assert CliRunner().invoke(app, ["audit", str(path.parent)]).exit_code


@pytest.mark.parametrize("lost", [1, 9, 100])
def test_a_cut_line_is_kept_as_an_event(path, lost):
    whole = path.read_bytes()
    path.write_bytes(whole[:-lost])
    assert read_audit(path.parent).intact
    AuditLog(path.parent).append("upload", **UPLOAD)
    *_, cut, upload = map(json.loads, path.read_bytes().splitlines())
    assert cut["text"].encode() == whole[:-lost].splitlines()[-1] and upload["size"] == 600
    assert read_audit(path.parent).intact


def test_on_a_full_disk_nothing_leaves_and_the_log_stays_whole(path, monkeypatch):
    log, append = AuditLog(path.parent), files.append

    def fill(path, content):
        append(path, content[:20])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(files, "append", fill)
        with pytest.raises(OSError, match="No space"):
            log.append("upload", **UPLOAD)
        log.append("failure", reason="Its disk is full.")
    log.append("stop")
    summary = read_audit(path.parent)
    assert summary.intact and summary.left[0].times == 2 and "no room" in summary.notes[0]


def test_a_log_without_a_chain_is_sealed_by_its_next_line(tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name("v1") / "state/audit.jsonl", tmp_path))
    path.write_bytes(path.read_bytes() + b'{"time": "cut\n')
    AuditLog(tmp_path).append("stop")
    assert read_audit(tmp_path).intact and len(read_audit(tmp_path).notes) == 2
    path.write_bytes(path.read_bytes().replace(b"cut", b"put"))
    assert not read_audit(tmp_path).intact
