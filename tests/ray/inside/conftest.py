"""No file here imports Ray at its top: it must first be told to stay on this machine."""

import dataclasses
import os
import time
from collections.abc import Mapping

import numpy as np
import optax
import pytest

import covey


@pytest.fixture(scope="session", autouse=True)
def quiet_ray(loopback):
    with loopback.quiet_ray(any_network=os.environ.get("COVEY_RAY_ON_ANY_NETWORK") == "1"):
        yield


@pytest.fixture(scope="module")
def cluster(quiet_ray, loopback):
    """A head, and two nodes of one core each."""
    with loopback.cluster(2) as started:
        yield started


@pytest.fixture(scope="session")
def bits():
    """Turns a result into something that is equal only to a result with the same bits."""

    def bits(value):
        if dataclasses.is_dataclass(value):
            return bits(vars(value))
        if isinstance(value, Mapping):
            return {key: bits(child) for key, child in value.items()}
        if isinstance(value, list | tuple | covey.Dataset):
            return list(map(bits, value))
        array = np.asarray(value)
        raw = array.tolist() if array.dtype == object else array.tobytes()
        return array.dtype.name, array.shape, raw

    return bits


@pytest.fixture(scope="session")
def pids():
    """Finds the ids of the current runtime's processes, once `count` of them take clients."""

    def pids(count):
        @covey.federated_computation("{int32}@CLIENTS")
        def ask(x):
            own = covey.python_computation(returns="int32", pure=False)(lambda _: os.getpid())
            return covey.federated_map(own, x)

        deadline = time.monotonic() + 300
        while len(found := set(map(int, ask([0] * 16)))) < count:
            assert time.monotonic() < deadline, f"only {found} took clients"
            time.sleep(0.2)
        return found

    return pids


@pytest.fixture(scope="session")
def population():
    """40 clients of different sizes, with four features and three classes."""
    rng = np.random.default_rng(0)
    x = {f"c{n}": rng.normal(size=(3 + n % 11, 4)).astype("f4") for n in range(40)}
    data = {name: {"x": own, "y": own[:, :3].argmax(1).astype("i4")} for name, own in x.items()}
    return covey.data.FromTensorSlicesClientData(data).preprocess(lambda ds: ds.batch(4))


@pytest.fixture(scope="session")
def model():
    return covey.learning.FunctionalModel(
        initial_weights={"w": np.full((4, 3), 0.1, "f4"), "b": np.zeros(3, "f4")},
        predict_on_batch=lambda weights, x, training: x @ weights["w"] + weights["b"],
        loss=optax.softmax_cross_entropy_with_integer_labels,
        metrics={"accuracy": lambda output, label: output.argmax(-1) == label},
        input_spec="<x=float32[?,4],y=int32[?]>",
    )
