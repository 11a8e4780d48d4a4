"""Runs that die: by Ctrl-C, a kill, or a full disk."""

import errno
import itertools
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from program import runs
from program.runs import assert_same, chain, letters

from covey.formats import files
from covey.program import EarlyStopping, RunError, open_run, train


def go(directory, process=None):
    return train(
        process or chain(),
        letters(),
        rounds=5,
        clients_per_round=2,
        evaluate=lambda state: {"loss": abs(state["round"] - 3)},
        early_stopping=EarlyStopping(),
        directory=directory,
        checkpoint_every=2,
        log=directory.with_suffix(".csv"),
    )


def assert_same_logs(directory, other):
    assert (directory / "metrics.jsonl").read_bytes() == (other / "metrics.jsonl").read_bytes()
    assert directory.with_suffix(".csv").read_bytes() == other.with_suffix(".csv").read_bytes()
    assert not list(directory.rglob("*.partial"))


@pytest.mark.filterwarnings("error")  # the code is the same, so nothing is said of an edit
def test_ctrl_c_loses_no_finished_round(tmp_path):
    seen = []

    def interrupt(number):
        seen.append(number)
        if seen == [1, 2, 3, 4]:
            signal.raise_signal(signal.SIGINT)
        return {}

    with pytest.raises(KeyboardInterrupt, match="Repeat the call to resume"):
        go(tmp_path / "run", chain(interrupt))
    assert open_run(tmp_path / "run").stopped is None
    assert_same(go(tmp_path / "run", chain(interrupt)), go(tmp_path / "whole"))
    assert seen == [1, 2, 3, 4, 4, 5]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lasting", [True, False], ids=["full disk", "Ctrl-C"])
def test_a_fault_in_any_one_write(tmp_path, monkeypatch, lasting):
    """The write gets half done. A full disk stays full, and Ctrl-C comes once."""
    whole = go(tmp_path / "whole")
    for failing in itertools.count():
        writes, directory = itertools.count(), tmp_path / str(failing)

        def faulty(write, writes=writes, failing=failing):
            def attempt(path, content):
                if (number := next(writes)) < failing or (number > failing and not lasting):
                    return write(path, content)
                write(path, content[: len(content) // 2])
                raise OSError(errno.ENOSPC, "No space left") if lasting else KeyboardInterrupt

            return attempt

        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", faulty(Path.write_bytes))
            patch.setattr(files, "append", faulty(files.append))
            try:
                go(directory)
                break
            except (OSError, KeyboardInterrupt):
                pass
        assert_same(go(directory), whole)
        assert_same_logs(directory, tmp_path / "whole")
    assert failing > 25


def command(directory, rounds, every):
    return [sys.executable, runs.__file__, str(directory), str(rounds), str(every)]


@pytest.mark.slow
def test_real_kills(tmp_path):
    rng, directory, rounds = random.Random(0), tmp_path / "run", 250
    for attempt in range(5):
        # With a checkpoint in every round, most kills land in one.
        arguments = command(directory, rounds, every=7 if attempt % 3 == 2 else 1)
        with subprocess.Popen(arguments, stdout=subprocess.PIPE) as child:
            try:
                for _ in range(rng.randint(4, 15)):
                    assert child.stdout.readline()
                time.sleep(rng.uniform(0, 0.02))
                if attempt == 4:
                    with pytest.raises(RunError, match="Another run"):
                        train(chain(), letters(), rounds=1, directory=directory)
            finally:
                child.kill()
        assert open_run(directory).stopped is None
    resumed = runs.train_fed_adam(rounds, directory=directory, log=tmp_path / "run.csv")
    whole = runs.train_fed_adam(rounds, directory=tmp_path / "whole", log=tmp_path / "whole.csv")
    assert_same(resumed, whole)
    assert_same_logs(directory, tmp_path / "whole")


@pytest.mark.slow
def test_a_real_full_disk(tmp_path):
    """The disk is a small tmpfs, which only the child process can see."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    disk, rescued = tmp_path / "disk", tmp_path / "rescued"
    disk.mkdir()
    mount = 'mount -t tmpfs -o nr_blocks=18 tmpfs "$0"'
    if not shutil.which("unshare") or subprocess.run([*private, mount, disk]).returncode:
        pytest.skip("this system lets no process mount a file system of its own")
    script = f'{mount} && "$@"; cp -r "$0" "$0/../rescued"'
    arguments = [*private, script, disk, *command(disk / "run", 200, every=5)]
    child = subprocess.run(arguments, capture_output=True, text=True)
    assert f"No space left on device: '{disk}" in child.stderr
    assert 5 < len(open_run(rescued / "run").history) < 200
    resumed = runs.train_fed_adam(200, directory=rescued / "run", log=rescued / "run.csv")
    whole = runs.train_fed_adam(200, directory=tmp_path / "whole", log=tmp_path / "whole.csv")
    assert_same(resumed, whole)
    assert_same_logs(rescued / "run", tmp_path / "whole")
