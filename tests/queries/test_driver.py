"""Queries, their rounds, and the journal from which an analysis is replayed."""

import os
from dataclasses import dataclass

import numpy as np
import pytest

import covey
from covey import queries
from covey.core.errors import InputTypeError, Refusal
from covey.queries import Journal, Policy, Query, rounds, run, together, with_policy

AGES = np.arange(30.0) + 40


@pytest.fixture
def clients():
    return covey.data.read_table({"site": np.arange(30) % 3, "age": AGES}, client="site")


@pytest.fixture
def sent(monkeypatch):
    """The questions that reach the clients."""
    questions, uploads_for = [], rounds.uploads_for

    def record(some):
        questions.extend(some)
        return uploads_for(some)

    monkeypatch.setattr(rounds, "uploads_for", record)
    return questions


@dataclass(frozen=True)
class Moment(Query):
    sends = "A sum of powers"
    power: int

    def measure(self, rows, centre):
        return {"sum": np.sum((rows.columns["age"] - centre) ** self.power), "rows": len(rows)}


async def central_moment(clients, power):
    first = await Moment(1).ask(clients, centre=0.0)
    second = await Moment(power).ask(clients, centre=first["sum"] / first["rows"])
    return second["sum"] / second["rows"]


def query(measure, release="total"):
    members = {"measure": lambda self, rows: measure(rows), "release": release}
    return dataclass(frozen=True)(type("Custom", (Query,), members))()


def test_analyses_share_their_rounds_however_they_are_nested(clients):
    asked = []
    inner = together(central_moment(clients, 4), Moment(0).ask(clients, centre=0.0))
    analysis = together(central_moment(clients, 2), inner, together())
    variance, (fourth, count), nothing = run(queries.recorded(analysis, asked))
    assert [variance, fourth] == pytest.approx([AGES.var(), np.mean((AGES - AGES.mean()) ** 4)])
    assert count == {"sum": 30, "rows": 30} and nothing == []
    assert list(map(len, asked)) == [3, 2]


def test_a_journal_replays_what_it_has_and_asks_the_rest(clients, sent, tmp_path):
    variance = run(central_moment(clients, 2), Journal(tmp_path / "journal"))
    assert run(central_moment(clients, 2), Journal(tmp_path / "journal")) == variance
    assert len(sent) == 2
    journal = Journal(tmp_path / "journal")
    assert run(central_moment(clients, 3), journal) == pytest.approx(0)
    assert [question.query.power for question in sent] == [1, 2, 3] and journal.rounds == 3
    if os.name == "posix":
        assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))


def test_a_journal_does_not_answer_for_other_rows_or_another_policy(clients, sent):
    journal = Journal()
    others = covey.data.read_table({"site": np.arange(30) % 3, "age": 2 * AGES}, client="site")
    young, old = (
        covey.frame.read(clients, where=text).clients for text in ("age < 50", "age > 44")
    )
    tables = (clients, others, young, old, with_policy(clients, Policy()))
    variances = [run(central_moment(each, 2), journal) for each in tables]
    expected = [AGES.var(), 4 * AGES.var(), AGES[:10].var(), AGES[5:].var(), AGES.var()]
    assert variances == pytest.approx(expected) and len(sent) == 10


def test_a_damaged_journal_names_its_file_and_the_cure(clients, tmp_path):
    run(central_moment(clients, 2), Journal(tmp_path))
    (tmp_path / "round-00002.json").write_text('{"format": "covey jour')
    with pytest.raises(covey.CoveyError, match=r"round-00002.*asked again"):
        Journal(tmp_path)


def test_a_fit_compiles_its_likelihood_once(clients, sent):
    rng = np.random.default_rng(0)
    table = {"site": np.arange(90) % 3, "x": rng.normal(size=90), "y": rng.integers(2, size=90)}
    covey.stats.glm(table, "y ~ x", family="binomial", client="site")
    steps = [question for question in sent if question.query.name == "stats.GlmStep"]
    assert len(steps) > 1
    assert len({id(rounds.round_of([step])[0].computation()) for step in steps}) == 1


def test_a_total_that_is_not_finite_at_one_client_is_nan_and_the_rest_is_kept(clients):
    both = query(lambda rows: (np.sum(1 / (rows.columns["age"] - 41)), len(rows)))
    total, count = run(both.ask(clients))
    assert np.isnan(total) and count == 30


def test_a_shape_that_depends_on_the_rows_is_an_error(clients):
    with pytest.raises(covey.CoveyError, match="same shapes"):
        run(query(lambda rows: rows.columns["age"]).ask(clients))


def test_an_answer_has_a_bounded_size(clients):
    with pytest.raises(Refusal, match="would have to send more"):
        run(query(lambda rows: np.zeros(queries.MOST_NUMBERS + 1)).ask(clients))


@pytest.mark.parametrize(
    ("release", "measure", "expected"),
    [
        ("by_site", len, {"0": 10, "1": 10, "2": 10}),
        ("by_key", lambda rows: {"all\nrows": len(rows)}, {"all\nrows": 30}),
        ("values", lambda rows: rows.columns["age"] // 10, [4, 5, 6]),
    ],
)
def test_what_cannot_be_masked_is_only_for_a_simulation_without_limits(
    clients, release, measure, expected, tmp_path
):
    for _ in ("asked", "replayed"):
        np.testing.assert_equal(
            run(query(measure, release).ask(clients), Journal(tmp_path)), expected
        )
    with pytest.raises(Refusal):
        run(query(measure, release).ask(with_policy(clients, Policy())))


def test_explain_names_each_round_and_what_is_sent(clients):
    text = queries.explain(central_moment(clients, 2))
    assert "round 2 of 2" in text and text.count("Moment: A sum of powers") == 2


def test_first_mistakes(clients):
    with pytest.raises(InputTypeError, match="Expected a question"):
        run(central_moment)
    with pytest.raises(InputTypeError, match="ClientData"):
        Moment(1).ask({"age": AGES})
    with pytest.raises(Refusal, match="do not fit"):
        Moment.from_settings({"power": "two"})
