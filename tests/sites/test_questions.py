"""`covey.analytics` at sites gives the simulation's answers, less what rests on few rows."""

import csv
import math

import numpy as np
import pytest
from sites.helpers import in_process

import covey
from covey import analytics
from covey.analytics.histograms import TreeCounts
from covey.core.errors import InputError, Refusal
from covey.frame.summaries.bloom_table import BloomTable
from covey.queries import Policy, with_policy

MARKER, OUTLIER = "zqxmarker", 987654.321
LONG = "a ward with a long name, " * 5


def write(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three files whose types, order and spelling of columns differ."""
    folder, rng = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    for name, size in {"north": 60, "south": 45, "east": 30}.items():
        columns = {
            "pulse": rng.normal(0, 30, size).round(2).tolist(),
            "grade": [row % 3 for row in range(size)],
            "ward": [["東", LONG][row % 2] for row in range(size)],
            "note": ["slept well", "pain, then slept", ""] * (size // 3),
            "stamp": (1_700_000_000_000_000_000 + rng.integers(0, 1000, size)).tolist(),
            "once": [""] * size,
        }
        if name == "north":
            columns["pulse"][0], columns["once"][0] = OUTLIER, OUTLIER
            columns["ward"][0], columns["note"][0] = MARKER, f"{MARKER} " * 9
        if name == "south":
            columns["grade"][0], columns["ward"][1] = "", "common elsewhere"
            columns = {key.upper(): columns[key] for key in reversed(columns)}
        if name == "east":
            columns["ward"][:5] = ["common elsewhere"] * 5
        write(folder / f"{name}.csv", columns)
    return folder


@pytest.fixture(scope="module")
def simulated(folder):
    return covey.data.read_table(folder)


@pytest.fixture(scope="module")
def sites(folder):
    with in_process({path.stem: path for path in folder.iterdir()}) as sites:
        yield sites


def test_the_sites_tables_are_joined_as_the_files_of_a_folder_are(sites, simulated):
    assert sites.element_type == simulated.element_type
    assert analytics.count(sites) == analytics.count(sites.datasets()) == 135


def test_a_group_needs_enough_people_at_enough_sites(sites, simulated):
    expected = analytics.count(simulated, by="ward")
    assert expected.pop(MARKER) == 1 and expected.pop("common elsewhere") == 6  # at two sites
    with pytest.warns(UserWarning, match="fewer than 5 people or fewer than 3 sites are left out"):
        assert analytics.count(sites, by="ward") == expected
        assert analytics.count(simulated, by="ward", min_rows=5) == expected
    listed = analytics.count(sites, by="grade", groups=[2, 1, None, 7])
    assert listed == {2: 45, 1: 45, None: None, 7: 0}


def test_histograms_and_quantiles_withhold_what_rests_on_few_values(sites, simulated):
    asked = {"column": "pulse", "edges": [-math.inf, 0, 500]}
    expected = analytics.histogram(simulated, **asked)
    assert expected.above == 1
    assert analytics.histogram(sites, **asked) == expected._replace(counts=[None, 68], above=None)
    asked = {"q": [0.5, 1], "column": "pulse", "bounds": (-200, 200)}
    median, largest = analytics.quantiles(sites, **asked)
    assert median == analytics.quantiles(simulated, **asked)[0] and math.isnan(largest)


def test_moments_keep_their_precision_at_any_offset(sites, simulated):
    found, expected = (analytics.moments(c, column="stamp") for c in (sites, simulated))
    assert found[:5] == pytest.approx(expected[:5], rel=1e-12)
    asked = {"column": "pulse", "bounds": (-10, 10), "by": "grade", "groups": [0, 1]}
    found, expected = (analytics.moments(c, **asked) for c in (sites, simulated))
    assert found == {grade: pytest.approx(own, rel=1e-12) for grade, own in expected.items()}


def test_a_private_answer_has_the_same_noise(sites, simulated):
    privacy = analytics.Privacy(epsilon=5.0, delta=1e-6, per_client=40, seed=1)
    asked = {"column": "pulse", "bounds": (-90, 90), "privacy": privacy}
    found, expected = (analytics.moments(c, **asked) for c in (sites, simulated))
    assert found == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("exact", [False, True])
def test_a_summary_has_exact_quartiles_and_no_rare_value(sites, simulated, exact):
    found, expected = analytics.summarize(sites, exact=exact), analytics.summarize(simulated)
    assert (found.clients, found.rows) == (3, 135)
    pulse, grade, once, ward = map(found.columns.get, ("pulse", "grade", "once", "ward"))
    method = "linear" if exact else "inverted_cdf"
    quartiles = np.quantile(simulated.pooled().columns()["pulse"], [0.25, 0.5, 0.75], method=method)
    assert pulse.quartiles == pytest.approx(quartiles, rel=1e-14)
    assert math.isnan(pulse.min) and math.isnan(pulse.max) and not pulse.histogram
    for name, value in vars(expected.columns["grade"]).items():
        assert getattr(grade, name) == pytest.approx(value)
    assert once.count is None and np.isnan([once.sum, once.mean, once.max, *once.quartiles]).all()
    assert (ward.counts, ward.uncounted, ward.withheld) == ({LONG.strip(): 64, "東": 64}, [], 7)
    assert repr(analytics.summarize(simulated, exact=exact, min_rows=5).columns["ward"]) == repr(
        ward
    )


def test_words_count_by_the_rows_that_have_them(sites, simulated):
    expected = analytics.top_k_words(simulated, column="note")
    expected.remove((MARKER, 9))
    expected.remove(("well", 44))  # it covers for the rare word
    with pytest.warns(UserWarning, match="withheld. They occur 53 times"):
        assert analytics.top_k_words(sites, column="note") == expected
    assert analytics.top_k_words(sites, column="note", vocabulary=["pain"]) == [("pain", 45)]


@pytest.mark.filterwarnings("ignore")
def test_no_total_that_the_coordinator_decodes_holds_a_rare_value(sites, monkeypatch):
    totals, call = [], sites._link.call
    monkeypatch.setattr(sites._link, "call", lambda *a: totals.append(call(*a)) or totals[-1])
    analytics.summarize(sites, exact=True)
    analytics.top_k_words(sites, column="note")
    arrays = [np.asarray(array) for total in totals for upload in total for array in upload]
    tables = [(a, 3 * (a.shape[1] - 2)) for a in arrays if a.ndim == 2 and len(a) == 3072]
    entries = b" ".join(b" ".join(BloomTable(1, width).decode(a)[0]) for a, width in tables)
    assert b"slept" in entries and MARKER.encode() not in entries
    assert not any((array == OUTLIER).any() for array in arrays)


def test_the_parts_of_a_split_have_the_simulations_rows(sites, simulated):
    found, expected = (covey.data.split_within_clients(c, seed=3)[1] for c in (sites, simulated))
    moments = (analytics.moments(part, column="grade") for part in (found, expected))
    assert next(moments) == pytest.approx(next(moments))


def test_other_questions_are_refused_and_mistakes_are_named(sites):
    own = analytics.Statistic("own", "float64", lambda c, n, v, w: np.zeros((n, 1)), sum)
    for question in (analytics.count_distinct, analytics.heavy_hitters, own):
        with pytest.raises(Refusal, match="study's program"):
            question(sites, column="note")
    with pytest.raises(InputError, match="no column 'puls'"):
        analytics.moments(sites, column="puls")


def test_arguments_cannot_take_a_sites_memory(simulated):
    query = TreeCounts([0.5], (0, 1), depth=5, noisy=False)
    with pytest.raises(Refusal, match="would have to send more"):
        query.answer(simulated, "pulse", "grade", None, None, min_rows=5)


def test_clients_that_hold_a_policy_refuse_what_sites_refuse(simulated):
    with pytest.raises(Refusal, match="study's program"):
        analytics.count_distinct(with_policy(simulated, Policy()), column="note")
