"""Runs docs/study.md on the lung data. The 18 sites are threads on loopback."""

import re
import shlex
from pathlib import Path

import pytest
from cli.conftest import covey  # noqa: F401
from sites.conftest import loopback_only  # noqa: F401
from sites.helpers import make_study, threads

PAGE = (Path(__file__).parents[2] / "docs/study.md").read_text("utf-8")
POOLED = {
    "Stratified by site": "0.019205 (0.009873) | -0.492352 (0.181563)",
    "Not stratified": "0.017033 (0.009233) | -0.511668 (0.167679)",
}


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def follow(covey, shared, tmp_path, monkeypatch):  # noqa: F811
    """Runs a block of commands, and checks the page's table of results against them."""
    monkeypatch.chdir(tmp_path)
    Path("lung.csv").write_bytes((shared / "data/lung.csv").read_bytes())
    Path("lung.toml").write_text(blocks("toml")[0])
    exec(blocks("py")[0], {})

    def run(block, where):
        lines = (shlex.split(line)[1:] for line in block.splitlines())
        cohort, curves, *fits, report = (covey(*map(Path, words), "--json").json for words in lines)
        assert cohort["sizes"] == [227, 137, 90]
        assert [own["events"] for own in curves["groups"].values()] == [111, 53]
        for (model, pooled), fit in zip(POOLED.items(), fits, strict=True):
            terms = map(fit["terms"].get, ("age", "sex[T.female]"))
            found = " | ".join(f"{term['estimate']:.6f} ({term['se']:.6f})" for term in terms)
            assert f"| {model} | {where} | {found} |" in PAGE
            assert fit["nobs"] == 227 and (found == pooled) is ("grid" not in fit)
        return fits[0], Path(report["report"]).read_text("utf-8")

    return run


def test_in_simulation(follow):
    _, report = follow(blocks("sh")[0], "in simulation")
    assert "0.61 (0.43 to 0.87)" in report and "Age (years)" in report


@pytest.mark.slow
def test_at_sites(follow, tmp_path):
    paths = {path.stem: path for path in sorted(tmp_path.glob("lung/*.csv"))}
    study = make_study(tmp_path, list(paths), by_site=True, schema="lung.toml")
    with threads(study, paths):
        fit, report = follow(blocks("sh")[2], "at sites")
    assert fit["flow"]["contributing"] == len(paths) == 18
    assert fit["sites"]["inst33"] == {"terms": {}, "reason": "too few rows for the terms"}
    assert "0.61 (0.43 to 0.87)" in report and "The rows stayed at the sites" in report
