import runpy
import subprocess
import sys
from pathlib import Path

import optax
import pytest
from learning.regression import CLIENTS, COHORTS, SPEC, assert_fast, close, linear, trained, vector

from covey import learning

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_fed_avg_by_hand_equals_the_librarys():
    model = linear()

    def loss_fn(weights, batch):
        return model.loss(model.predict_on_batch(weights, batch["x"], True), batch["y"])

    build = runpy.run_path(EXAMPLES / "fed_avg_by_hand.py")["build"]
    process = build(model.initial_weights, loss_fn, 0.1, SPEC)
    weights = process.initialize()
    for ids in COHORTS:
        weights = process.next(weights, CLIENTS.datasets(ids))
    close(vector(weights), trained(learning.build_fed_avg(model, optax.sgd(0.1))))
    assert_fast(process.next)


@pytest.mark.slow
def test_fed_avg_by_hand_finds_its_line(capsys):
    runpy.run_path(str(EXAMPLES / "fed_avg_by_hand.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("y = 3.00 x + 1.00\n")


@pytest.mark.slow
def test_compare_algorithms(workload, need, tmp_path):
    need("matplotlib")
    flags = ["--rounds", "4", "--rates", "0.03", "--seeds", "1", "--out", tmp_path / "plot.png"]
    command = [sys.executable, EXAMPLES / "compare_algorithms.py", *flags]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    accuracies = [float(line[11:].split()[2]) for line in table.splitlines()[1:]]
    assert len(accuracies) == 8
    assert min(accuracies) > 0.1  # better than chance
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
