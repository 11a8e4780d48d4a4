import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from program.runs import chain, letters, private

from covey.privacy.mechanisms import Gaussian
from covey.program import RunError, open_run, report, train
from covey.program.report import curves
from covey.report import Histogram, charts, svg

SCRIPT = '"><script>alert(1)</script>'


class Page(HTMLParser):
    """`text` lists the pieces of text by the tag that they follow."""

    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.text, self.all_text = source, [], {}, []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.setdefault(self.tags[-1][0], []).append(data)
        self.all_text.append(data)

    def after(self, text, count=1):
        start = self.all_text.index(text) + 1
        return self.all_text[start : start + count]


def page_of(directory):
    return Page(report(directory).read_text(encoding="utf-8"))


def learning(number):
    return {"train": {"loss": 1 / number}, "aggregator": {"bytes_uploaded": 5000}}


def test_sections_without_data_are_left_out(tmp_path):
    train(chain(), letters(), rounds=1, directory=tmp_path)
    assert page_of(tmp_path).text["h2"] == ["Participation", "Settings"]


def test_the_numbers_of_a_small_run(tmp_path):
    run = train(chain(learning), letters(), rounds=4, directory=tmp_path)
    accuracies = {"a": 0.9, "b": 0.25, "c": math.nan}
    by_client = {name: {"accuracy": x, "num_examples": 4} for name, x in accuracies.items()}
    run.attach_evaluation({"accuracy": np.float32(0.5)}, {**by_client, "d": {"num_examples": 0}})
    run.attach_data_summary({"a": 6, "b": 2}, {"a": {0: 6}, "b": {0: 0, 1: np.int64(2)}})
    page = page_of(tmp_path)
    assert page.after("accuracy") == ["0.5000"]
    assert page.text["bdi"][1:4] == ["c", "b", "a"]
    assert "Left out for want of examples: 1 client." in page.all_text
    assert page.after("uploaded in all", 5)[::2] == ["20 kB", "5 kB", "1 kB"]
    assert page.after("mean label skew") == ["0.50"]  # of 1/4 and 3/4
    assert "round 4: 0.2500" in page.text["title"]

    train(chain(learning), letters(), rounds=5, directory=tmp_path)
    later = page_of(tmp_path)
    assert "Results by client" not in later.text["h2"]
    assert later.after("loss") == ["0.2000"]


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    process = chain(lambda number: {SCRIPT: number})
    run = train(process, letters(), rounds=2, directory=tmp_path, settings={SCRIPT: SCRIPT * 9})
    names = [SCRIPT, "=1+1", "a&amp;b", "\ud800"]
    run.attach_evaluation({SCRIPT: 1}, {name: {SCRIPT: 0.5} for name in names})
    run.attach_data_summary(dict.fromkeys(names, 1), {name: {SCRIPT: 1} for name in names})
    page = Page(report(tmp_path, tmp_path / "out/a.html", title=SCRIPT).read_text(encoding="utf-8"))
    assert set(names[:3]) < set(page.text["bdi"])
    assert page.text["h1"] == [SCRIPT]
    assert not re.search(r"<script|src=|href=|url\(|@import|https?:", page.source)


def test_a_large_run_makes_a_small_page(tmp_path):
    run = train(chain(learning), letters(), rounds=2000, directory=tmp_path)
    sizes = {f"u{i}": i for i in range(5001)}
    run.attach_evaluation({}, {name: {"loss": float(i)} for name, i in sizes.items()})
    run.attach_data_summary(sizes, {name: {i % 300: i} for name, i in sizes.items()})
    page = page_of(tmp_path)
    assert len(page.source) < 60_000
    assert page.text["bdi"][2:12] == [f"u{5000 - place}" for place in range(10)]
    assert page.after("highest", 7) == ["loss", "5,001", "0", "500.0", "2,500", "4,500", "5,000"]
    assert "290 others" in page.text["bdi"]


@pytest.mark.parametrize("noise", [2.0, 0.0])
def test_it_shows_the_budget_and_what_that_leaves_out(tmp_path, need, noise):
    need("dp_accounting")
    process = private(Gaussian(noise))
    budget = 5 if noise else math.inf
    run = train(process, letters(), rounds=9, epsilon=budget, directory=tmp_path)
    page = page_of(tmp_path)
    assert page.after("epsilon spent", 3) == [f"{run.privacy.epsilon:.4g}", "budget", str(budget)]
    assert set(run.privacy.unprotected) < set(page.text["li"])


def test_a_run_that_failed_at_once_has_a_report(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(chain(lambda number: 1 / 0), letters(), rounds=1, directory=tmp_path)
    assert open_run(tmp_path).weights is None
    assert "Not finished: 0 rounds so far." in page_of(tmp_path).all_text
    with pytest.raises(ValueError, match=r"\.html"):
        report(tmp_path, tmp_path / "run.json")
    with pytest.raises(RunError, match="not the folder of a run"):
        report(tmp_path / "checkpoints")


@pytest.mark.filterwarnings("error")
def test_any_values_are_drawn_inside_the_frame():
    rng = np.random.default_rng(0)
    for _ in range(200):
        centre, spread = rng.choice([0, 1, -1]) * 10.0 ** rng.integers(-40, 40), rng.choice(4)
        values = centre + rng.normal(size=rng.integers(1, 40)) * [0, 1e-9, 1, 1e30][spread]
        values = [values, values.round(), np.exp(values.clip(-90, 90))][rng.choice(3)].tolist()
        drawn = curves.by_round("", {"": list(enumerate([*values, math.nan, math.inf], 1))})
        bars = Page(svg.draw(Histogram.of("", [*values, math.nan], unit="client")).content)
        counts = (re.search(r": (\d+) client", tip)[1] for tip in bars.text["title"])
        assert sum(map(int, counts)) == len(values)
        page = Page(svg.draw(drawn).content)
        for tag, attributes in page.tags + bars.tags:
            if tag == "polyline":
                heights = [float(point.split(",")[1]) for point in attributes["points"].split()]
                assert charts.TOP <= min(heights) <= max(heights) <= charts.BOTTOM
            if tag == "rect":
                assert charts.LEFT <= float(attributes["x"]) < charts.RIGHT
        assert len(page.text["text"]) <= 18
