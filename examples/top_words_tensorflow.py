"""The commonest words across clients, written in TensorFlow ops.

    python examples/top_words_tensorflow.py lines.csv --client speaker --text snippets

Each client counts its own words, the counts are merged, and the server reports the top 30.
A word here is a run of letters, which suits scripts that put spaces between words.
"""

import argparse

import tensorflow as tf

import covey

COUNTS = "<str[?],int32[?]>"


def totals(words, counts):
    distinct, index = tf.unique(words)
    return distinct, tf.math.unsorted_segment_sum(counts, index, tf.size(distinct))


@covey.tf_computation("str*")
def count_words(lines):
    def words_of(batch):
        lowered = tf.strings.lower(batch, encoding="utf-8")
        return tf.strings.split(tf.strings.regex_replace(lowered, r"[^\pL\pM]+", " ")).flat_values

    def add(total, words):
        ones = tf.ones_like(words, tf.int32)
        return totals(tf.concat([total[0], words], 0), tf.concat([total[1], ones], 0))

    nothing = tf.zeros([0], tf.string), tf.zeros([0], tf.int32)
    return lines.batch(1024).map(words_of).reduce(nothing, add)


@covey.tf_computation(COUNTS, COUNTS)
def merge(a, b):
    return totals(tf.concat([a[0], b[0]], 0), tf.concat([a[1], b[1]], 0))


@covey.tf_computation(COUNTS)
def top_30(words, counts):
    counts, index = tf.math.top_k(counts, tf.minimum(30, tf.size(counts)))
    return tf.gather(words, index), counts


@covey.federated_computation("{str*}@CLIENTS")
def top_words(lines):
    counts = covey.federated_map(count_words, lines)
    return covey.federated_aggregate(counts, ([], []), merge, merge, top_30)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="a CSV file with a row for each line of text")
    parser.add_argument("--client", default="client", help="the column that names the client")
    parser.add_argument("--text", default="text", help="the column that holds the text")
    options = parser.parse_args(arguments)
    clients = covey.data.read_table(options.path, client=options.client)
    if options.text not in clients.element_type.names:
        parser.error(f"no column {options.text!r} in {clients.element_type}; name one with --text")
    lines = clients.preprocess(
        lambda rows: covey.Dataset.from_tensor_slices(rows.columns()[options.text])
    )
    for word, count in zip(*top_words(lines.datasets()), strict=True):
        print(word, count)


if __name__ == "__main__":
    main()
