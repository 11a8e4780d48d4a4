"""Processes and data for the tests. As a script, it trains in a process that a test can kill."""

import functools
import hashlib
import sys
from types import SimpleNamespace

import numpy as np
import optax

import covey
from covey import learning, program
from covey.core.representation import structs
from covey.learning.process import LearningProcess


def rows(count=8, shift=0.0):
    rng = np.random.default_rng(0)
    inputs = {f"c{i}": rng.normal(size=(5 + i, 3)).astype(np.float32) for i in range(count)}
    columns = {name: {"x": x, "y": x.sum(axis=1) + shift} for name, x in inputs.items()}
    return covey.data.FromTensorSlicesClientData(columns)


def batched(count=8, shift=0.0, size=4):
    return rows(count, shift).preprocess(lambda dataset: dataset.batch(size))


def linear():
    return learning.FunctionalModel(
        initial_weights={"w": np.zeros(3, np.float32), "b": np.float32(0)},
        predict_on_batch=lambda weights, x, training: x @ weights["w"] + weights["b"],
        loss=lambda output, label: (output - label) ** 2,
        input_spec="<x=float32[?,3],y=float32[?]>",
    )


@functools.cache
def fed_adam():
    """With Adam at the server, a schedule and shuffling."""
    return learning.build_fed_avg(
        linear(), lambda number: optax.sgd(0.05 * 0.99**number), optax.adam(0.1), shuffle=True
    )


@functools.cache
def evaluation():
    return learning.build_federated_evaluation(linear())


def train_fed_adam(rounds, **options):
    data = batched()
    usual = {"clients_per_round": 3, "dropout": 0.3, "evaluate": evaluation(), "eval_data": data}
    stopping = program.EarlyStopping(patience=10_000)
    usual |= {"evaluate_every": 3, "early_stopping": stopping}
    return program.train(fed_adam(), data, rounds=rounds, **usual | options)


def chain(metrics=lambda number: {}, **attributes):
    """A process in plain Python whose state depends on every cohort so far, and on their order."""

    def next_(state, cohort):
        names = " ".join(cohort.client_ids)
        digest = hashlib.sha256(state["hash"].tobytes() + names.encode()).digest()
        after = {"round": state["round"] + 1, "hash": np.frombuffer(digest, np.uint8)}
        return after, {"names": names, **metrics(int(after["round"]))}

    start = {"round": np.int32(0), "hash": np.zeros(32, np.uint8)}
    return SimpleNamespace(initialize=lambda: start, next=next_, **attributes)


def own_round(step, aggregator=None, start=0.0):
    """A process whose round is `step(state, each client's sum)`, on the data of `letters`."""
    initialize = covey.federated_computation(lambda: covey.federated_value(start, covey.SERVER))

    @covey.federated_computation(initialize.type_signature.result, "{int32*}@CLIENTS")
    def round_(state, data):
        sums = covey.federated_map(lambda rows: rows.reduce(0, lambda a, b: a + b) * 1.0, data)
        return step(state, sums)

    return LearningProcess(initialize, round_, aggregator=aggregator)


@functools.cache
def private(mechanism):
    """It counts the rounds, and uses an aggregator that claims `mechanism`."""
    aggregator = covey.aggregators.Aggregator(
        None, lambda state, value, weight: (state, covey.federated_sum(value), {}), "x", mechanism
    )

    def step(state, sums):
        after, total, _ = aggregator.update(state["noise"], sums, sums)
        number = covey.federated_map(lambda number: number + 1, state["round"])
        return covey.federated_zip({"round": number, "noise": after, "total": total}), {}

    return own_round(step, aggregator, {"round": 0, "noise": 0, "total": 0.0})


@functools.cache
def counting():
    """Each client counts its rounds, and the server adds up those counts. All is in integers."""
    initialize = covey.federated_computation(lambda: covey.federated_value(0, covey.SERVER))

    @covey.federated_computation("int32@SERVER", "{int32*}@CLIENTS", "{<seen=int32>}@CLIENTS")
    def count(total, data, kept):
        kept = covey.federated_map(lambda own: {"seen": own["seen"] + 1}, kept)
        added = covey.federated_sum(kept["seen"])
        total = covey.federated_map(lambda a, b: a + b, (total, added))
        return total, covey.federated_zip({"added": added}), kept

    return LearningProcess(
        initialize,
        count,
        weights_of=lambda total: {"total": total},
        with_weights=lambda total, weights: weights["total"],
        client_state={"seen": np.int32(0)},
    )


def letters(names="abcde"):
    columns = {name: np.arange(3, dtype=np.int32) for name in names}
    return covey.data.FromTensorSlicesClientData(columns)


def train_version_1(rounds, directory=None):
    """The call that wrote the folder run_v1, with 4 rounds."""
    return program.train(
        counting(),
        letters(),
        rounds=rounds,
        sampling_rate=0.6,
        dropout=0.2,
        seed=7,
        evaluate=lambda weights: {"loss": abs(weights["total"] - 5)},
        early_stopping=program.EarlyStopping(patience=100),
        settings={"note": "version 1"},
        directory=directory,
        checkpoint_every=2,
    )


def bits(value):
    """What is equal only for the same containers, dtypes, shapes and bytes."""
    outline = structs.outline(value)
    arrays = map(np.asarray, structs.leaves_of(value, outline))
    return outline.key, [
        (x.dtype, x.shape, x.tolist() if x.dtype == object else x.tobytes()) for x in arrays
    ]


def assert_same(run, other):
    assert run.history == other.history
    assert bits(run.state) == bits(other.state)
    assert bits(run.weights) == bits(other.weights)
    assert (run.weights_round, run.stopped) == (other.weights_round, other.stopped)


if __name__ == "__main__":
    folder, last_round, every = sys.argv[1:]
    train_fed_adam(
        int(last_round),
        directory=folder,
        checkpoint_every=int(every),
        log=f"{folder}.csv",
        callback=lambda record: print(record["round"], flush=True),
    )
