import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from learning.regression import slow
from learning.stored_runs import PROCESSES, train

import covey


@pytest.mark.parametrize("name", [name if name == "fed_avg" else slow(name) for name in PROCESSES])
def test_a_run_of_the_first_release_opens_and_resumes(name, tmp_path, need):
    if name.startswith("torch"):
        need("torch")
    shutil.unpack_archive(Path(__file__).with_name("runs_v1.zip"), tmp_path)
    assert len(covey.program.open_run(tmp_path / name).history) == 2
    expected = json.loads((tmp_path / "weights.json").read_text())[name]
    np.testing.assert_allclose(train(name, 4, tmp_path / name), expected, rtol=1e-5, atol=1e-6)
