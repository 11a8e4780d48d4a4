"""What all commands share: help, exit codes, and messages."""

import errno
import importlib.metadata
import subprocess
import sys

import numpy as np
import pytest

from covey import InputError, federated_computation, federated_map, python_computation, tabular
from covey.cli import demo
from covey.tabular import describing

COMMANDS = ["demo", "inspect", "stats", "top-words", "train", "evaluate", "predict", "report"]


def test_help_and_version_do_not_import_jax():
    code = (
        "import runpy, sys\n"
        "for sys.argv[1:] in (['--version'], ['train', '--help']):\n"
        "    try: runpy.run_module('covey', run_name='__main__')\n"
        "    except SystemExit as end: assert end.code == 0\n"
        "assert not {'jax', 'duckdb'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code]).decode()
    assert printed.startswith(f"covey {importlib.metadata.version('covey')}")


def test_statistics_import_neither_jax_nor_pandas_unless_a_file_needs_it(tmp_path, need):
    pandas = need("pandas")
    table = pandas.DataFrame({"site": ["a", "b"], "x": [1.5, 2.5]})
    table.to_csv(tmp_path / "plain.csv", index=False)
    table["month"] = pandas.period_range("2020-01", periods=2, freq="M")
    table.to_parquet(tmp_path / "months.parquet")
    code = (
        "import contextlib, sys\n"
        "from covey.cli import main\n"
        "for file in 'plain.csv', 'months.parquet':\n"
        "    assert not {'jax', 'pandas'} & set(sys.modules)\n"
        "    sys.argv[1:] = 'stats', file, '--client', 'site', '--json'\n"
        "    with contextlib.suppress(SystemExit): main()"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).decode()
    assert printed.count('"mean": 2.0') == 2 and '"2020-02": 1' in printed


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(covey, command):
    result = covey(command, "--help")
    assert result.code == 0 and "--json" in result.out
    assert not [line for line in result.out.splitlines() if "--json" in line and "bool" in line]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--label nope", "no column 'nope'"),
        ("--label site", "clients' ids"),
        ("--label note", "too many for classes"),
        ("--label ward --task numbers", "not numbers"),
        ("--label outcome --ignore Outcome", "out of --ignore"),
        ("--label outcome --select outcome,note --ignore note", "no column to learn from"),
        ("--label outcome --one-vs-rest sick", "'=1+1', 'well'"),
        ("--label outcome --one-vs-rest well --task numbers", "Leave out --task"),
        ("--label outcome --numeric ward", "row 2, column 'ward'"),
        ("--label outcome --encoding klingon", "no encoding"),
        ("--label outcome --clients-per-round 4", "only 3 clients"),
        ("--label outcome --rounds 0", "--rounds"),
        ("--label outcome --test-fraction nan", "--test-fraction"),
        ("--label outcome --epsilon 1", "--delta"),
        ("--label outcome --epsilon 1 --delta 1e-6 --aggregator median", "needs the mean"),
        ("--label outcome --algorithm scaffold --aggregator krum", "exact mean"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(covey, write, visits, tmp_path, flags, said):
    table = write(tmp_path / "t.csv", visits)
    covey("train", table, "--client site --json --out", tmp_path / "run", flags).refuses(said)
    assert not (tmp_path / "run").exists()


def test_missing_files_and_runs_are_mistakes(covey, tmp_path):
    covey("inspect", tmp_path / "none.csv").refuses("no file or folder")
    covey("report", tmp_path).refuses("not the folder of a run")
    covey("predict", tmp_path, tmp_path).refuses("not the folder of a run")


def test_the_readers_messages_name_flags(covey, write, tmp_path):
    table = write(tmp_path / "t.csv", {"age": [1, 2, "old", 4]})
    covey("stats", table).refuses("row 4", "'old'", "--categorical")
    assert covey("stats", table, "--categorical age --json").json["columns"]["age"]["distinct"] == 4


def test_users_text_is_never_taken_for_an_option(covey, write, tmp_path):
    table = write(tmp_path / "t.csv", {"missing=?": ["-", "a", "a", "b"], "text=": [1, 2, 3, 4]})
    covey("inspect", table, "--client nope").refuses("'missing=?', 'text='")
    warned = covey("inspect", table, "--label missing=?").err
    assert "The label 'missing=?'" in warned and warned.endswith("pass --missing -\n")
    with pytest.warns(UserWarning, match=r"pass missing=\['-'\]"):  # the command's spelling is gone
        tabular.inspect(table, label="missing=?")


def test_a_mistake_found_at_a_client_is_still_a_mistake(covey, monkeypatch):
    @python_computation("int32", returns="int32")
    def refuse(x):
        raise InputError("This client's data is of no use.")

    at_clients = federated_computation("{int32}@CLIENTS")(lambda x: federated_map(refuse, x))
    monkeypatch.setattr(describing, "stats", lambda *_, **__: at_clients(list(range(40))))
    covey("stats t.csv").refuses("of no use")


def test_a_bug_keeps_its_traceback_and_a_full_disk_does_not(covey, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device", "run")

    monkeypatch.setattr(describing, "top_words", full)
    assert covey("top-words t.csv --text a") == (3, "", "Error: run: No space left on device.\n")
    monkeypatch.setattr(
        describing, "top_words", lambda *arguments, **options: np.zeros(2) + np.zeros(3)
    )
    with pytest.raises(ValueError, match="broadcast"):
        covey("top-words t.csv --text a")


@pytest.mark.slow
def test_demo_learns_digits_and_finds_words(covey, capsys):
    result = covey("demo --json").json
    first, *_, last = result["digits"]["scores"]
    assert result["digits"]["rows"] == 1797
    assert first["loss"] == pytest.approx(np.log(10)) and last["accuracy"] > 0.93
    assert result["words"]["top"][0][0] == "the"
    demo.show(result)
    assert f"{last['accuracy']:.3f}" in capsys.readouterr().out
