import pytest


@pytest.fixture(autouse=True, scope="package")
def loopback_only(need):
    """The sites need their extra, and must not dial through the machine's own proxy."""
    need("uvicorn")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, "127.0.0.1")
        yield
