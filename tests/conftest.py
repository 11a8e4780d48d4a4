import glob
import importlib
import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest

os.environ["KERAS_BACKEND"] = "jax"  # before anything, TensorFlow included, imports Keras
if jax.__version_info__ < (0, 11):  # for the tests' own JAX code; later releases lack the flag
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure(config):
    """One cache of compiled code for the session: workers and subprocesses inherit its name."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="covey-compiled-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["COVEY_COMPILATION_CACHE"] = folder.name
        os.environ["XDG_STATE_HOME"] = os.path.join(folder.name, "state")  # for sites' ledgers


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Tests of tiny programs spend their time compiling, so they do without most optimisations.
    Those of the runtimes, of XLA's settings and on real data keep them."""
    tuned = (
        request.path.parent.name in ("runtime", "ray", "inside")
        or request.path.name == "test_xla.py"
    )
    quick = not tuned and "shared" not in request.fixturenames
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(quick)))
    jax.config.update("jax_disable_most_optimizations", quick)


def lacking(what):
    """Skips a test for want of something optional. CI has everything, so there it fails."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference results and real data beside the checkout."""
    if not (SHARED / "reference").is_dir():
        lacking("../shared")
    return SHARED


@pytest.fixture(scope="session")
def workload(shared):
    """The benchmark's inputs: Fashion-MNIST split among 1,000 clients."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(shared / "bench")
        patch.setattr("sys.dont_write_bytecode", True)  # the folder is not ours
        module = importlib.import_module("workload")
    if not module.FASHION_MNIST.is_dir():
        lacking("Debian's dataset-fashion-mnist")
    return module


@pytest.fixture(scope="session")
def need():
    """`need("torch")` imports an optional package."""

    def load(name):
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            lacking(name)
        return importlib.import_module(name)

    return load


@pytest.fixture(scope="session")
def system_program():
    """`system_program(name, folders)` is its path: in folders of that pattern, or on the PATH."""

    def find(name, folders):
        path = os.pathsep.join([*glob.glob(folders), os.environ["PATH"]])
        return Path(shutil.which(name, path=path) or lacking(name))

    return find
