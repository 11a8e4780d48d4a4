import random
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import covey
from covey import Dataset
from covey.analytics import tokenize, top_k_words
from covey.queries import keyed as sparse

EXAMPLE = Path(__file__).parents[2] / "examples/top_words_by_hand.py"


def central(clients, k):
    counter = Counter(word for lines in clients for line in lines for word in tokenize(line))
    return sorted(counter.items(), key=lambda pair: (-pair[1], pair[0]))[:k]


def random_clients(rng, count):
    words = ["".join(rng.choices("abcDEé1'語", k=rng.randint(1, 5))) for _ in range(3000)]
    sizes = [0, 1, 5, 40, 1500]
    return [
        [" ".join(rng.choices(words, k=rng.choice(sizes))) for _ in range(rng.randrange(3))]
        for _ in range(count)
    ]


def test_shakespeare(shakespeare, top_30):
    found = top_k_words(shakespeare, column="snippets")
    assert found == top_30
    assert {(type(word), type(count)) for word, count in found} == {(str, int)}


@pytest.mark.parametrize("runtime", [covey.runtime.local, covey.runtime.reference])
def test_equals_a_central_count(runtime, monkeypatch):
    monkeypatch.setattr(sparse, "_SLACK", 50)  # so that the state is combined on the way
    clients = random_clients(random.Random(0), 40)
    with runtime():
        for k in (1, 50, 10**6):
            assert top_k_words(clients, k) == central(clients, k)


def test_every_form_of_clients():
    columns = {"a": {"n": [1, 2, 3], "t": ["b a", "", "C b"]}, "b": {"n": [4], "t": ["c"]}}
    clients = covey.data.FromTensorSlicesClientData(columns)
    batched = clients.preprocess(lambda ds: ds.batch(2))
    ragged = [Dataset.from_elements([["b a"], ["c", "b"]], "str[?]"), [["c"]]]
    square = [Dataset.from_tensor_slices([["b", "a"], ["c", "b c"]])]
    forms = [clients, batched, clients.datasets(), list(batched.datasets()), ragged, square]
    for form in [*forms, iter([[], [b"b a c"], ["b", "c"]])]:
        assert top_k_words(form) == [("b", 2), ("c", 2), ("a", 1)]
    assert top_k_words(clients.datasets(["b"]), column="t") == [("c", 1)]
    for nothing in ([], [[]], [["", "..."]], clients.datasets([])):
        assert top_k_words(nothing) == []


def test_a_vocabulary():
    clients = [["to be or not to be"], [], ["Be not"]]
    vocabulary = ["not", "To", "be", "be", "absent"]
    assert top_k_words(clients, vocabulary=vocabulary) == [("be", 3), ("not", 2), ("to", 2)]
    assert top_k_words(clients, vocabulary=[]) == []


@pytest.mark.parametrize(
    ("clients", "options", "message"),
    [
        ([["a"]], {"k": 0}, "at least 1"),
        ([["a"]], {"k": 2.5}, "must be an integer"),
        ([["a"]], {"vocabulary": "a b"}, "list of words"),
        ([["a"]], {"vocabulary": ["don't"]}, "can never be counted"),
        ([[{"a": "x", "b": "y"}]], {}, r"column=. There are 'a' \(text\), 'b'"),
        ([[{"a": "x"}]], {"column": "b"}, "no column 'b'"),
        ([[{"a": 1}]], {"column": "a"}, "holds numbers, not text"),
        ([[b"\xff"]], {}, "not UTF-8"),
        ("plays.csv", {}, "read_table"),
        (["one text", "another"], {}, "list of elements"),
    ],
)
def test_refusals(clients, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        top_k_words(clients, **options)


def test_large_counts_do_not_wrap_and_the_state_stays_small(monkeypatch):
    monkeypatch.setattr(sparse, "_SLACK", 10)
    longest = []

    def add(codes, size, rows):
        longest.append(len(rows))
        return sparse.add(codes, size, rows)

    @covey.federated_computation(f"{{{sparse.COUNTS}}}@CLIENTS")
    def total(counts):
        return sparse.aggregate_by_key(counts, add)

    keys, counts = total([("a\nb\n", np.array([2**40 + 1, 1]))] * 300)
    assert (keys, counts.tolist()) == ("a\nb\n", [300 * (2**40 + 1), 300])
    assert max(longest) < 30


@pytest.mark.parametrize("vocabulary", [None, ["a", "b", "é", "1", "語"]])
def test_map_reduce_parts_reproduce_it_with_any_merge_tree(vocabulary, monkeypatch):
    monkeypatch.setattr(sparse, "_SLACK", 50)

    @covey.federated_computation("<>@SERVER", "{str*}@CLIENTS")
    def one_round(state, text):
        return state, top_k_words(text, 20, vocabulary=vocabulary)

    assert "count_words" in str(covey.explain(one_round))
    form = covey.compiler.to_map_reduce_form(one_round)
    rng = random.Random(1)
    clients = random_clients(rng, 12)
    expected = top_k_words(clients, 20, vocabulary=vocabulary)
    for _ in range(4):
        totals = [form.zero() for _ in range(rng.randint(1, 8))]
        for data in clients:
            at = rng.randrange(len(totals))
            totals[at] = form.accumulate(totals[at], form.work(data, form.prepare(())))
        while len(totals) > 1:
            rng.shuffle(totals)
            totals.append(form.merge(totals.pop(), totals.pop()))
        _, top = form.update((), form.report(totals[0]))
        assert list(zip(top["words"], top["counts"], strict=True)) == expected


def test_the_example(capsys, tmp_path):
    table = tmp_path / "few.csv"
    table.write_text('who,said\na,"Yes, yes"\nb,no yes\n')
    main = runpy.run_path(str(EXAMPLE))["main"]
    for arguments in ([], [str(table)], [str(table), "who", "said"]):
        main(arguments)
        signature, first, *_, last = capsys.readouterr().out.splitlines()
        assert signature == "({str*}@CLIENTS -> <str[30],int32[30]>@SERVER)"
        assert first.split() == ["3", "yes"] if arguments else first.endswith(" the")
        assert last.endswith("equals the central count.")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The ids")
def test_the_example_on_shakespeare(capsys, shared, top_30):
    runpy.run_path(str(EXAMPLE))["main"]([str(shared / "data/shakespeare.csv")])
    rows = map(str.split, capsys.readouterr().out.splitlines()[1:-1])
    assert [(word, int(count)) for count, word in rows] == top_30
