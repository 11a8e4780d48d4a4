"""The 30 commonest words across clients, built from `federated_map` and `federated_aggregate`.

    python examples/top_words_by_hand.py [TABLE.csv [CLIENT_COLUMN TEXT_COLUMN]]

By default the table's first column names the client and its second has the text. Without a table,
each of Python's help topics is a client. `covey.analytics.top_k_words` is the tuned form of this.
"""

import csv
import sys
from collections import Counter
from pydoc_data.topics import topics

import covey
from covey.analytics import tokenize

K = 30
TALLY = "<str[?],int32[?]>"  # words, and how often each occurs


def to_tally(counter):
    return list(counter), list(counter.values())


def to_counter(tally):
    words, counts = tally
    return Counter(dict(zip(words, counts.tolist(), strict=True)))


def commonest(counter):
    return sorted(counter.items(), key=lambda pair: (-pair[1], pair[0]))[:K]


@covey.python_computation("str*", returns=TALLY)
def count_words(lines):
    return to_tally(Counter(word for line in lines for word in tokenize(line)))


@covey.python_computation(returns=TALLY)
def zero():
    return [], []


@covey.python_computation(TALLY, TALLY, returns=TALLY)
def add(total, more):
    """A client's tally has the type of a total, so this both accumulates and merges."""
    counter = to_counter(total)
    counter.update(to_counter(more))
    return to_tally(counter)


@covey.python_computation(TALLY, returns=f"<str[{K}],int32[{K}]>")
def report(total):
    top = commonest(to_counter(total))
    return tuple(zip(*top, *[("", 0)] * (K - len(top)), strict=True))  # the type asks for K


@covey.federated_computation("{str*}@CLIENTS")
def top_words(text):
    tallies = covey.federated_map(count_words, text)
    return covey.federated_aggregate(tallies, zero(), accumulate=add, merge=add, report=report)


def read_clients(path, *names):
    if not names:
        with open(path, encoding="utf-8-sig", newline="") as file:
            names = next(csv.reader(file))[:2]
    client, text = names
    table = covey.data.read_table(path, client=client, select=[text], text=[text])
    return [dataset.columns()[text].to_pylist() for dataset in table.datasets()]


def main(arguments):
    clients = read_clients(*arguments) if arguments else [[text] for text in topics.values()]
    words, counts = top_words(clients)
    federated = [(word, count) for word, count in zip(words, counts, strict=True) if count]
    central = commonest(Counter(tokenize("\n".join(line for c in clients for line in c))))

    print(top_words.type_signature)
    for word, count in federated:
        print(f"{count:8}  {word}")
    if federated != central:
        sys.exit("The federated count differs from the central one.")
    print(f"The count across {len(clients)} clients equals the central count.")


if __name__ == "__main__":
    main(sys.argv[1:])
