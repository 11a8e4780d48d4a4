"""The commands, the stored results, the report and its tables."""

import csv
import html
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cli.conftest import covey  # noqa: F401

from covey import InputError, stats, tabular

SURVIVAL = "--time time --event died"
NASTY = "=<script>alert(1)</script>"


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def body_of(path):
    return ElementTree.fromstring(re.search("<main>.*</main>", path.read_text("utf-8"), re.S)[0])


def test_each_command_gives_what_its_function_gives(covey, folder):  # noqa: F811
    roles = {"time": "time", "event": "died"}
    for words, expected in {
        "glm visits~age --family poisson --offset log(years) --cluster": stats.glm(
            folder, "visits~age", family="poisson", offset="log(years)", robust="client"
        ),
        f"cox age {SURVIVAL} --no-stratify --grid 10 --ties breslow --robust": stats.cox(
            folder, "age", stratify=False, grid=10.0, ties="breslow", robust=True, **roles
        ),
        f"kaplan-meier {SURVIVAL} --grid 9,20,50": stats.kaplan_meier(
            folder, grid=[9.0, 20.0, 50.0], **roles
        ),
        "table-one --by rx --select age": stats.table_one(folder, by="rx", select=["age"]),
    }.items():
        command, rest = words.split(" ", 1)
        assert covey(command, folder, rest).out.strip() == str(expected)
        assert covey(command, folder, rest, "--json").json["name"] == expected["name"]
    covey("cox", folder, "age --grid monthly", SURVIVAL).refuses("--grid is a step")
    covey("glm", folder, "cost~age --ignore age").refuses("'age'")


def test_from_files_to_the_report_and_its_tables(covey, folder, trial, tmp_path):  # noqa: F811
    results, run, tables = (tmp_path / name for name in ("results", "run", "tables"))
    fit = covey("cox", folder, "bmi+rx", SURVIVAL, "--by-site --json --out", results).json
    curves = covey("kaplan-meier", folder, SURVIVAL, "--by rx --json --out", results).json
    covey("table-one", folder, "--select age,rx --out", results, "--csv", tmp_path / "one.csv")
    model = tabular.train(folder, label="ill", select=["age", "rx"], rounds=3, out=run)
    assert covey("report", results, run, "--csv", tables).code == 0
    body = body_of(results / "report.html")
    assert [each.text for each in body.iter("h2")] == [
        "Who was included",
        "The cohort",
        "Survival by rx",
        "Cox regression, stratified by site",
        "Prediction of ill (linear)",
        "Differences between sites",
        "What left the sites",
        "Methods",
    ]
    text = " ".join(body.itertext())
    assert f"Left out for a missing value: {trial.bmi.isna().sum()} (bmi" in text
    assert " ".join(map(str, curves["groups"]["drug"]["marked"])) in text
    assert "{:.2f} ({:.2f} to {:.2f})".format(*model.results["intervals"]["auc"]) in text
    for words in ("ROC curve", "Calibration", "rx: placebo vs drug", "Efron's", "a simulation"):
        assert words in text
    rows = read(tables / f"{fit['name']}.csv")
    assert [float(row["se"]) for row in rows] == [term["se"] for term in fit["terms"].values()]
    assert len(read(tables / "prediction-roc.csv")) == len(model.results["roc"]["sensitivity"])
    assert read(tmp_path / "one.csv")[0] == {"variable": "rows", "all": str(len(trial))}
    assert "ROC curve" in model.report().read_text("utf-8")


def test_a_forest_plot_puts_each_interval_where_its_axis_says(trial, tmp_path):
    fit = stats.glm(trial, "ill ~ C(grade) + rx", family="binomial", client="site")
    body = body_of(stats.report(fit, out=tmp_path / "a.html"))
    (plot,) = body.findall(".//table[@class='forest']")
    ticks = {float(each.text): float(each.get("x")[:-1]) for each in plot.iter("text")}
    top, spans = max(ticks), plot.findall(".//line[@class='span']")
    for line, (_, ends) in zip(spans, list(fit.conf_int().items())[1:], strict=True):
        shares = [
            (float(line.get(x)[:-1]) - ticks[1]) / (ticks[top] - ticks[1]) for x in ("x1", "x2")
        ]
        assert [top**share for share in shares] == pytest.approx([2.71828**x for x in ends], 0.01)


def test_users_text_stays_text(trial, tmp_path):
    rows = trial[["site", "time", "died"]].assign(**{NASTY: trial.rx.replace("drug", NASTY)})
    rows["site"] = rows.site.replace("east", NASTY)
    roles = {"time": "time", "event": "died", "client": "site"}
    found = [stats.cox(rows, f"`{NASTY}`", by_site=True, **roles)]
    found.append(stats.kaplan_meier(rows, by=NASTY, **roles))
    found.append(stats.table_one(rows, by=NASTY, client="site"))
    page = stats.report(*found, out=tmp_path / "a.html", title=NASTY, csv=tmp_path).read_text(
        "utf-8"
    )
    assert "<script" not in page and html.escape(NASTY) in page
    rows = [row for path in tmp_path.glob("*.csv") for row in read(path)]
    cells = [cell.strip() for row in rows for cell in (*row, *row.values())]
    assert f"'{NASTY}" in cells and not any(cell.startswith("=") for cell in cells)


def test_asking_again_replaces_the_stored_result(trial, tmp_path):
    for formula in ("cost ~ age", "cost ~ rx", "cost ~ age"):
        stats.glm(trial, formula, client="site", out=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_results_of_version_1_open_and_others_are_refused(tmp_path):
    shutil.copytree(Path(__file__).with_name("results_v1"), folder := tmp_path / "results")
    assert len(body_of(stats.report(folder)).findall("section")) == 8
    path = next(folder.glob("cox*"))
    stored = json.loads(path.read_text())
    for change, message in [({"version": 3}, "Upgrade"), ({"terms": 3}, "damaged")]:
        path.write_text(json.dumps(stored | change))
        with pytest.raises(InputError, match=message):
            stats.report(folder)
    with pytest.raises(InputError, match="holds no analysis"):
        stats.report(tmp_path)
