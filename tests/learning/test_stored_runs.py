import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from learning.regression import slow
from learning.stored_runs import PROCESSES, train

import covey


@pytest.mark.parametrize("name", [name if name == "fed_avg" else slow(name) for name in PROCESSES])
def test_a_run_of_the_first_release_opens_and_resumes(name, tmp_path, need, monkeypatch):
    if name.startswith("torch"):
        need("torch")  # it has dropout, which each engine draws in its own way
        native = functools.partial(covey.learning.from_torch, engine="native")
        monkeypatch.setattr(covey.learning, "from_torch", native)
    shutil.unpack_archive(Path(__file__).with_name("runs_v1.zip"), tmp_path)
    assert len(covey.program.open_run(tmp_path / name).history) == 2
    expected = json.loads((tmp_path / "weights.json").read_text())[name]
    np.testing.assert_allclose(train(name, 4, tmp_path / name), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_a_pytorch_run_of_the_first_release_resumes_with_the_compiled_engine(tmp_path, need):
    need("torch")
    shutil.unpack_archive(Path(__file__).with_name("runs_v1.zip"), tmp_path)
    before = covey.program.open_run(tmp_path / "torch_fed_per").history
    train("torch_fed_per", 4, tmp_path / "torch_fed_per")
    after = covey.program.open_run(tmp_path / "torch_fed_per").history
    assert after[:2] == before and len(after) == 4
