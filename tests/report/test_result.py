"""A user's own result, on public names."""

import copy
import csv
import dataclasses
import json
import math
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pytest

from covey import InputError, InputTypeError, report
from covey.formats import Format, records
from covey.report import Heading, Note, Paragraph, Result, Section, Table


@dataclass(frozen=True)
class Group:
    rows: float
    mean: float
    why: str | None = None


@dataclass
class Means(Result):
    kind: Literal["means"] = field(default="means", init=False)
    column: str
    groups: dict[str, Group]
    by: str | None = None
    limits: tuple[float, float] = (-math.inf, 0)

    @property
    def title(self):
        return f"The mean of {self.column}"

    def blocks(self):
        rows = [[name, group.rows, group.mean] for name, group in self.groups.items()]
        return [
            Table(["side"], [["x"]], name="side", only="csv"),
            Table(["group", "rows", "mean"], rows),
            Paragraph("For the page.", only="page"),
            Note("For both."),
            Section("Only a figure", [report.Histogram.of("ages", [1, 2])]),
        ]


def means():
    return Means("age", {"a": Group(1200, np.float32(0.5)), "Infinity": Group(3, 1 / 3, "few")})


def test_it_is_the_dict_of_its_fields():
    expected = {
        "kind": "means",
        "column": "age",
        "groups": {
            "a": {"rows": 1200, "mean": 0.5},
            "Infinity": {"rows": 3, "mean": 1 / 3, "why": "few"},
        },
        "limits": [-math.inf, 0],
    }
    result = means()
    assert isinstance(result, dict) and result == expected and expected == result == means()
    assert json.dumps(result) == json.dumps(expected) == json.dumps(records.plain(result))
    assert pickle.loads(pickle.dumps(result)).groups == copy.deepcopy(result).groups
    assert dataclasses.replace(result, by="sex") == expected | {"by": "sex"}
    result.by = "arm"
    assert result["by"] == "arm"
    result.by = None
    assert result == expected


def test_other_ways_to_write_the_dataclass():
    @dataclass(frozen=True)
    class Frozen(Result):
        title: str
        curve: np.ndarray
        privacy: float | None = field(default=None, metadata={"keep_none": True})
        _rows: Any = None

    @dataclass
    class Derived(Means):
        total: int = field(init=False)

        def __post_init__(self):
            self.total = sum(group.rows for group in self.groups.values())
            super().__post_init__()

    frozen = Frozen("A curve", np.arange(2), _rows=[1])
    assert frozen == {"title": "A curve", "curve": [0, 1], "privacy": None}
    assert Frozen.from_json(frozen) == frozen
    assert Derived("age", means().groups)["total"] == 1203
    assert repr(Derived("age", means().groups)) == repr(means())
    with pytest.raises(InputTypeError, match="cannot have a field 'values'"):

        class Clashing(Result):
            values: list[float]


def test_it_is_rebuilt_from_its_json():
    result = Means("Infinity", {"a": Group(math.nan, math.inf), "b": Group(7, 0.25, "few")})
    text = records.to_json(result)
    rebuilt = Means.from_json(json.loads(text))
    assert records.to_json(rebuilt) == text and repr(rebuilt) == repr(result)
    assert math.isnan(rebuilt.groups["a"].rows) and rebuilt.limits == (-math.inf, 0)
    for change, why in [
        ({"column": 1}, "column: Expected `str`"),
        ({"groups": {"a": {"rows": 1}}}, "groups: it lacks 'mean'"),
        ({"groups": {"a": {"rows": "1", "mean": 1}}}, "rows: expected a number"),
        ({"groups": 3}, "groups: expected a mapping"),
    ]:
        with pytest.raises(ValueError, match=why):
            Means.from_json(json.loads(text) | change)
    with pytest.raises(TypeError, match="from_json"):
        Format("covey means", 1, Means)


def test_it_prints_as_its_blocks():
    assert [line.split() for line in str(means()).splitlines() if "─" not in line] == [
        ["The", "mean", "of", "age"],
        ["group", "rows", "mean"],
        ["a", "1,200", "0.5"],
        ["Infinity", "3", "0.3333"],
        [],
        ["For", "both."],
    ]
    assert report.text([Paragraph("\x1b[2J[bold]a"), Heading("b")]) == "\\x1b[2J[bold]a\n\nb"


def test_its_main_table_is_unrounded(tmp_path):
    assert means().to_pandas()["mean"].tolist() == [0.5, 1 / 3]
    means().to_csv(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["mean"]) for row in csv.DictReader(file)] == [0.5, 1 / 3]
    with pytest.raises(InputError, match="2 columns, and a row with 1"):
        Table(["a", "b"], [[1]])


def test_a_report_gathers_what_the_hooks_say(tmp_path):
    @dataclass
    class Told(Means):
        def methods(self):
            return ["Means were taken."]

        def included(self):
            flow = report.Flow([report.FlowStep("Adults", 8, [("Under 18", 2)])])
            return report.Inclusion(10, 8, 4, 3, ["Two were children."], flow)

        def between_sites(self):
            return [Table(["site"], [["north"]], name="by site")]

        def disclosure(self):
            return report.Disclosure(True, ["Sums of ages"], ["Each site's mean"])

    results = [Told("age", {}), Told("bmi", {}), means()]
    folders = {"csv": tmp_path / "tables", "figures": tmp_path / "figures"}
    page = report.write(*results, out=tmp_path / "a.html", **folders).read_text("utf-8")
    for once in (
        "Means were taken.",
        "Under 18: 2",
        "Sums of ages",
        "do not cover The mean of age",
    ):
        assert page.count(once) == 1
    assert page.count("3 of 4") == page.count("north") == 2 and "For the page." in page
    ends = [
        "age",
        "age-2",
        "age-by-site",
        "age-side",
        "age-side-2",
        "bmi",
        "bmi-by-site",
        "bmi-side",
    ]
    tables = {path.stem.removeprefix("the-mean-of-") for path in folders["csv"].iterdir()}
    assert tables == {"included", *ends}
    assert len(list(folders["figures"].glob("*.svg"))) == 4
    with pytest.raises(InputTypeError, match="not this dict"):
        report.write({}, out=tmp_path / "a.html")


def test_it_loads_no_more_than_it_needs():
    code = "import sys, covey.report; print({'jax', 'rich', 'docx', 'covey.data'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
