"""A sweep's runs go to the cluster's workers, and their folders come back."""

import os

import optax
import pytest

import covey
from covey import learning, program


def test_a_sweep_gives_the_local_table_and_resumes(cluster, model, population, tmp_path):
    driver = os.getpid()

    def trial(seed, rate):
        if rate < 0:
            raise KeyError(f"on the driver: {os.getpid() == driver}")
        process = learning.build_fed_avg(model, optax.sgd(rate), shuffle=True, seed=seed)
        return {"process": process, "data": population, "clients_per_round": 5}

    def sweep(rates, rounds, **options):
        return program.sweep(trial, {"rate": rates}, seeds=2, rounds=rounds, **options).table().rows

    on_ray = {"runtime": covey.runtime.ray(cluster.address, timeout=300), "directory": tmp_path}
    with pytest.raises(KeyError, match="on the driver: False"):
        sweep([0.1, -1], 2, **on_ray)
    assert [len(program.open_run(folder).history) for folder in tmp_path.iterdir()] == [2, 2]
    assert sweep([0.1, 0.3], 4, **on_ray) == sweep([0.1, 0.3], 4)
