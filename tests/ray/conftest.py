import importlib
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def loopback():
    """The module that starts Ray where it cannot reach beyond this machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
        return importlib.import_module("loopback")
