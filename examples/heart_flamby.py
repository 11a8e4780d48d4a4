"""FLamby's heart disease benchmark: four hospitals train a logistic regression together.

    python examples/heart_flamby.py FOLDER

FOLDER holds the four `processed.*.data` files of Janosi, Steinbrunn, Pfisterer and Detrano (1989),
Heart Disease, UCI Machine Learning Repository, doi:10.24432/C52P4X, CC BY 4.0. The recipe and the
published figures are those of Ogier du Terrail et al. (2022), FLamby.
"""

import argparse
from pathlib import Path

import numpy as np
import optax

import covey
from covey import analytics, data, learning, program

COLUMNS = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]
LEVELS = {"cp": (2, 3, 4), "restecg": (1, 2)}  # one-hot, without the first level
INPUTS, SEEDS = 13, range(5)
PUBLISHED = {"FedAvg": 0.748, "FedAdam": 0.779}


def complete_examples(rows):
    columns = rows.columns()
    complete = ~np.isnan(np.column_stack(list(columns.values()))).any(axis=1)
    label = columns.pop("num") != 0
    indicators = [columns.pop(name)[:, None] == levels for name, levels in LEVELS.items()]
    x = np.column_stack([*columns.values(), *indicators]).astype(np.float32)
    return covey.Dataset.from_tensor_slices({"x": x[complete], "y": np.float32(label[complete])})


def standardised(rows, mean, deviation):
    x, y = rows.columns().values()
    x = np.float32((x - mean) / (deviation + 1e-9))
    return covey.Dataset.from_tensor_slices({"x": x, "y": y}).batch(4)


def by_own_statistics(rows):
    x = rows.columns()["x"].astype(np.float64)
    return standardised(rows, x.mean(axis=0), x.std(axis=0))


def shared_statistics(clients):
    """The mean and deviation of each input over all hospitals, none of which sends a row."""
    inputs = clients.preprocess(
        lambda rows: covey.Dataset.from_tensor_slices(
            {f"x{index}": column for index, column in enumerate(rows.columns()["x"].T)}
        )
    )
    found = analytics.summarize(inputs).columns.values()
    return np.array([each.mean for each in found]), np.sqrt([each.variance for each in found])


def logistic_regression(seed):
    start = np.random.default_rng(seed).uniform(-1, 1, INPUTS + 1) / np.sqrt(INPUTS)
    return learning.FunctionalModel(
        initial_weights={"w": np.float32(start[1:]), "b": np.float32(start[0])},
        predict_on_batch=lambda weights, x, training: x @ weights["w"] + weights["b"],
        loss=optax.sigmoid_binary_cross_entropy,
        metrics={"accuracy": lambda logit, y: (logit > 0) == y},
        input_spec=f"<x=float32[?,{INPUTS}],y=float32[?]>",
    )


def accuracies(hospitals, seed):
    train, test = data.split_within_clients(hospitals, 0.34, seed=seed)
    mean, deviation = shared_statistics(train)
    test = test.preprocess(lambda rows: standardised(rows, mean, deviation))
    model = logistic_regression(seed)
    evaluate = learning.build_federated_evaluation(model)
    optimizers = {
        "FedAvg": (optax.sgd(0.001), optax.sgd(1.0)),
        "FedAdam": (optax.sgd(0.01), learning.fed_adam(0.01, b2=0.999, tau=1e-8)),
    }
    for name, (client, server) in optimizers.items():
        process = learning.build_fed_avg(model, client, server, steps=100, shuffle=True, seed=seed)
        run = program.train(process, train.preprocess(by_own_statistics), rounds=15, progress=False)
        yield name, evaluate(run.weights, test.datasets())["eval"]["accuracy"]


def main(folder):
    table = data.read_table(
        folder, columns=[*COLUMNS, "slope", "ca", "thal", "num"], select=[*COLUMNS, "num"]
    )
    hospitals = table.preprocess(complete_examples)
    print("Complete rows:", *(len(rows) for rows in hospitals.datasets()))
    runs = [dict(accuracies(hospitals, seed)) for seed in SEEDS]
    means = {name: float(np.mean([run[name] for run in runs])) for name in PUBLISHED}
    for name, mean in means.items():
        each = " ".join(f"{run[name]:.3f}" for run in runs)
        print(f"{name:8} {mean:.3f} (seeds: {each}); FLamby has {PUBLISHED[name]}")
    return means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the four hospitals' files")
    main(parser.parse_args().folder)
