"""`make rules`: switches off each rule of `Policy` in turn, and checks that some test then fails.

A rule that is off answers as it would in a simulation without limits.
"""

import contextlib
import inspect
import io
import sys
from pathlib import Path

import pytest

from covey.queries import OPEN, Policy

TESTS = Path(__file__).parents[1]


def switched_off(rule):
    if isinstance(rule, property):
        return property(lambda _: rule.fget(OPEN))
    return lambda _, *args, **keywords: rule(OPEN, *args, **keywords)


class FirstFailure:
    test = None

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.test = report.nodeid


def first_failure():
    """Of the tests of the policy, and then of the others that set a limit without real sites."""
    own = TESTS / "queries/test_policy.py"
    others = [
        path
        for path in sorted(TESTS.glob("*/test_*.py"))
        if path != own and path.parent.name != "sites" and "min_rows" in path.read_text("utf-8")
    ]
    failure = FirstFailure()
    for paths in ([own], others):
        options = ["-x", "--tb=no", "-m", "not slow", "-p", "no:cacheprovider"]
        with contextlib.redirect_stdout(io.StringIO()):
            pytest.main([*options, *map(str, paths)], plugins=[failure])
        if failure.test:
            break
    return failure.test


def main(*chosen):
    untested = []
    for name, rule in list(vars(Policy).items()):
        is_rule = isinstance(rule, property) or inspect.isfunction(rule)
        if is_rule and not name.startswith("_") and (name in chosen or not chosen):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Policy, name, switched_off(rule))
                test = first_failure()
            print(f"{name}: {test or 'NO TEST FAILS'}", flush=True)
            untested += [] if test else [name]
    return f"No test needs Policy's {', '.join(untested)}." if untested else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
