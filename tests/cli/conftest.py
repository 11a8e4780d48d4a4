import contextlib
import csv
import io
import json
from typing import NamedTuple

import numpy as np
import pytest

from covey.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def rows(self):
        assert self.code == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out)))

    def refuses(self, *words):
        assert (self.code, self.out) == (2, ""), self.err
        assert all(word in self.err for word in words), self.err


@pytest.fixture(scope="session")
def covey():
    """Runs the command in this process. Text is cut at spaces, and paths are not."""

    def run(*arguments):
        words = [word for a in arguments for word in (a.split() if type(a) is str else [str(a)])]
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as ended,
        ):
            main(words)
        return Outcome(ended.value.code, *(s.buffer.getvalue().decode() for s in (out, err)))

    return run


@pytest.fixture(scope="session")
def write():
    def write_csv(path, columns):
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
        return path

    return write_csv


@pytest.fixture(scope="session")
def visits():
    """Three sites with awkward names, in turn. The outcome follows from the age and the ward."""
    rng, count = np.random.default_rng(0), 300
    age, ward = rng.normal(60, 10, count).round(1), rng.choice(["east", "west", "=SUM(A1)"], count)
    outcome = np.where(age + 12 * (ward == "east") > 64, "=1+1", "well")
    return {
        "site": ["[red]north[/red]", "<script>", "\x1b[2Jsouth"] * (count // 3),
        "patient_id": list(range(count)),
        "age": ["?" if row % 50 == 7 else value for row, value in enumerate(age.tolist())],
        "ward": ward.tolist(),
        "note": [f"seen on day {row}" for row in range(count)],
        "outcome": [
            "n/a" if row % 60 == 1 else value for row, value in enumerate(outcome.tolist())
        ],
    }
