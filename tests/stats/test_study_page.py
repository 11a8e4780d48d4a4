"""Follows docs/study.md on the lung data. A shell expands its commands, and this process runs
them."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest
import statsmodels.formula.api as smf
from cli.conftest import covey  # noqa: F401
from pandas import read_csv

PAGE = (Path(__file__).parents[2] / "docs/study.md").read_text("utf-8")
NOTING = """covey() { printf '%s\\t' "$PWD" "$@"; echo; }\n"""


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


TRY, KEYS, STUDY, VISITS, REPORT, ALONE = blocks("sh")


@pytest.fixture
def follow(covey, shared, system_program, tmp_path, monkeypatch):  # noqa: F811
    """Runs a block of commands, and gives the JSON of the last."""
    monkeypatch.chdir(tmp_path)
    Path("lung.csv").write_bytes((shared / "data/lung.csv").read_bytes())
    Path("plan.toml").write_text(blocks("toml")[0])
    exec(blocks("py")[0], {})

    def run(block):
        shell = [system_program("bash", "/bin"), "-ec", NOTING + block]
        for line in subprocess.check_output(shell, text=True).splitlines():
            folder, *words = line.rstrip("\t").split("\t")
            with contextlib.chdir(folder):
                outcome = covey(*map(Path, words), "" if words[0] == "keygen" else "--json")
            assert outcome.code == 0, outcome.err
        return None if words[0] == "keygen" else outcome.json

    return run


def row_of(where, estimates):
    return f"| {where} | {' | '.join(f'{x:.6f} ({se:.6f})' for x, se in estimates)} |"


def assert_as_printed(progress):
    cohort, curves, fit = progress["analyses"].values()
    assert progress["done"] and cohort["sizes"] == [227, 137, 90]
    assert [group["events"] for group in curves["groups"].values()] == [111, 53]
    terms = map(fit["terms"].get, ("age", "sex[T.female]"))
    assert row_of("By mailbox", ((term["estimate"], term["se"]) for term in terms)) in PAGE


def test_in_simulation(follow):
    assert_as_printed(follow(TRY))
    assert "0.61 (0.43 to 0.87)" in Path(follow(ALONE)["report"]).read_text("utf-8")
    rows = read_csv("lung.csv").dropna(subset="inst")
    roles = {"status": rows.status.values - 1, "strata": rows.inst.values, "ties": "efron"}
    pooled = smf.phreg("time ~ age + sex", rows, **roles).fit()
    assert row_of("Pooled", zip(pooled.params, pooled.bse, strict=True)) in PAGE


@pytest.mark.slow
def test_by_mailbox(follow):
    follow(KEYS)
    assert_as_printed(follow(VISITS.replace("DIGEST", follow(STUDY)["digest"])))
    report = Path(follow(REPORT)["report"]).read_text("utf-8")
    assert "0.61 (0.43 to 0.87)" in report and "The rows stayed at the sites" in report
    assert len(list(Path().glob("inst*/inst*-state"))) == 18
