import pytest
from runtime import conformance
from runtime.runtimes import RUNTIMES


@pytest.mark.parametrize(
    "runtime", ["reference", "local", pytest.param("lanes", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("case", conformance.CASES, ids=lambda case: case.__name__)
def test_conformance(case, runtime):
    case(RUNTIMES[runtime])
