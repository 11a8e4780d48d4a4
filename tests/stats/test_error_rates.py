"""The quick form of benchmarks/error_rates.py. It is too short to tell 93% from 95%, and finds a
method whose intervals are far too narrow, or that is biased."""

import importlib.util
import sys
from pathlib import Path

import pytest
from scipy import stats

from covey import queries

_spec = importlib.util.spec_from_file_location(
    "error_rates", Path(__file__).parents[2] / "benchmarks/error_rates.py"
)
error_rates = sys.modules["error_rates"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(error_rates)

TRIALS = 40  # of each method, shared among its designs


@pytest.mark.slow
@pytest.mark.parametrize("method", error_rates.METHODS, ids=lambda method: method.__name__)
def test_intervals_cover_and_tests_keep_their_level(method):
    designs, by_figure = error_rates.METHODS[method], {}
    for design in designs:
        for figure, right in error_rates.outcomes(method, design, TRIALS // len(designs)).items():
            by_figure.setdefault(figure, []).extend(right)
    assert by_figure
    for figure, right in by_figure.items():
        assert len(right) > TRIALS / 2, figure
        assert stats.binom.cdf(sum(right), len(right), 0.94) > 0.002, figure


def test_its_quick_sums_are_those_of_the_runtime():
    fits = []

    def fit_with(run):
        def record(analysis, cohort):
            fits.append(run(analysis, cohort))
            return fits[-1]

        error_rates.trial(error_rates.cox_with_one_baseline, "heavy ties", 0, record)

    fit_with(error_rates.run)
    fit_with(lambda analysis, cohort: queries.run(analysis.run(cohort)))
    assert fits[0].params == pytest.approx(fits[1].params)
    assert fits[0].bse == pytest.approx(fits[1].bse)
