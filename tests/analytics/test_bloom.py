import hashlib
import random

import numpy as np
import pytest

import covey
from covey import analytics
from covey.frame.summaries.bloom_table import PRIME, BloomTable


def random_counts(seed, size):
    rng = random.Random(seed)
    return {b"%x" % n: rng.randint(1, 1000) for n in rng.sample(range(16**9), size)}


def encoded(table, counts):
    return table.encode(list(counts), np.array(list(counts.values())))


def test_the_shakespeare_top_30_comes_out_exactly(shakespeare, top_30):
    assert analytics.heavy_hitters(shakespeare, capacity=12_000, max_bytes=18) == (top_30, 0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_ten_thousand_words_decode_from_1_35_cells_each(seed):
    table, counts = BloomTable(10_000, 9), random_counts(seed, 10_000)
    assert table.shape[0] == 13_500
    assert table.decode(encoded(table, counts)) == (counts, 0)


@pytest.mark.parametrize("size", [2700, 4000, 20_000])
def test_an_overloaded_table_says_how_much_is_left_and_invents_nothing(size):
    table, counts = BloomTable(2000, 9), random_counts(0, size)
    found, left = table.decode(encoded(table, counts))
    assert found.items() < counts.items()
    assert left == sum(counts.values()) - sum(found.values())


def test_overload_reaches_the_user(shakespeare):
    cohort = shakespeare.datasets(shakespeare.client_ids[:40])
    exact = analytics.top_k_words(cohort, 10**6)
    found = analytics.heavy_hitters(cohort, 10**6, capacity=100, max_bytes=9)
    assert found.words and found.undecoded and set(found.words) < set(exact)
    assert found.too_long == sum(count for word, count in exact if len(word) > 9)
    told = sum(count for _, count in found.words) + found.undecoded + found.too_long
    assert told == sum(count for _, count in exact)


def test_counts_beyond_the_prime_do_not_wrap():
    table = BloomTable(10, 3)
    one = encoded(table, {b"a": PRIME - 1, b"b": 1})
    assert table.decode(5 * one) == ({b"a": 5 * (PRIME - 1), b"b": 5}, 0)
    assert table.decode(one + encoded(table, {b"a": 1})) == ({b"b": 1}, PRIME)


def test_words_are_never_cut():
    clients = [["naïve 東京 東京都 abcdefg"], [], ["naïve"]]
    found = analytics.heavy_hitters(clients, capacity=10, max_bytes=7)
    assert found == ([("naïve", 2), ("abcdefg", 1), ("東京", 1)], 0, 1)
    assert analytics.heavy_hitters([], capacity=10) == ([], 0, 0)


def test_cells_come_from_blake2_and_so_are_the_same_in_every_process():
    digest = hashlib.blake2b(b"word", digest_size=16).digest()
    cells = [
        int.from_bytes(digest[4 * i : 4 * i + 4], "little") % 1024 + 1024 * i for i in range(3)
    ]
    assert np.flatnonzero(encoded(BloomTable(10, 6), {b"word": 1})[:, 0]).tolist() == cells


def test_only_a_secure_sum_leaves_the_clients():
    job = covey.federated_computation(lambda text: analytics.heavy_hitters(text), "{str*}@CLIENTS")
    uploads = [line for line in str(covey.explain(job)).splitlines() if "upload" in line]
    assert uploads and all("federated_secure_sum" in line for line in uploads)
