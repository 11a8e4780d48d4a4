import json
import math
import os

import msgspec
import pytest

from covey.core.errors import InputError, RunError
from covey.formats import Format


class Tally(msgspec.Struct):
    counts: list[int]
    unit: str = "row"


TALLY = Format(
    "covey tally",
    4,
    Tally,
    migrations={1: lambda old: {"count": old["n"]}, 3: lambda old: {"counts": [old["count"]]}},
    cure="Count again.",
    error=RunError,
)


def test_what_is_written_is_read_back(tmp_path):
    path, tally = tmp_path / "tally.json", Tally([1, 2], "caf\udce9")
    TALLY.write(path, tally)
    assert path.read_text().startswith('{"format": "covey tally", "version": 4, "counts": [1, 2]')
    assert TALLY.read(path) == tally


@pytest.mark.parametrize(
    ("version", "content"), [(1, {"n": 7}), (2, {"count": 7}), (3, {"count": 7})]
)
def test_every_older_version_is_migrated(version, content):
    assert TALLY.from_json({"format": "covey tally", "version": version} | content, "") == Tally(
        [7]
    )


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "Expecting value"),
        ("[" * 100_000, "recursion"),
        ("[]", 'it is no "covey tally"'),
        ('{"format": "covey run", "version": 9}', 'it is no "covey tally"'),
        ('{"format": "covey tally", "version": true}', "it has no version"),
        ('{"format": "covey tally", "version": 1}', "it lacks 'n'"),
        ('{"format": "covey tally", "version": 4, "counts": ["1"]}', r"\$.counts\[0\]"),
    ],
    ids=range(7),
)
def test_damage_is_named_with_its_cure(text, why):
    with pytest.raises(RunError, match=rf"^tally.json is damaged \(.*{why}.*\). Count again.$"):
        TALLY.loads(text, "tally.json")


def test_a_newer_version_is_not_called_damaged():
    with pytest.raises(InputError, match=r"^tally.json has version 5. Upgrade covey to read it.$"):
        TALLY.loads('{"format": "covey tally", "version": 5, "other": 1}', "tally.json")


def test_what_is_written_is_strict_json():
    note = Format("note", 1, dict, named=False)
    text = note.dumps({"values": (math.nan, -math.inf)})
    assert json.loads(text) == {"version": 1, "values": [None, "-Infinity"]}


@pytest.mark.skipif(os.name != "posix", reason="it has no modes")
def test_only_its_owner_reads_a_private_file(tmp_path):
    TALLY.write(tmp_path / "tally.json", Tally([]), private=True)
    assert (tmp_path / "tally.json").stat().st_mode & 0o077 == 0


def test_what_an_earlier_release_left_out_is_filled_in_after_the_migrations():
    kind = Format(
        "covey tally",
        2,
        dict,
        migrations={1: lambda old: {"count": old["n"]}},
        complete=lambda content: {"unit": "row" if content["count"] else None} | content,
    )
    assert kind.loads('{"format": "covey tally", "version": 1, "n": 3}', "")["unit"] == "row"
    assert kind.loads(kind.dumps({"count": 3, "unit": "day"}), "")["unit"] == "day"
