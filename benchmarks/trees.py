"""Boosted trees on split rows, against scikit-learn's on the pooled rows. Both have their defaults.

python benchmarks/trees.py ../shared/data/covid.csv [--rows 1000000]

Each fifth of the rows is tested in turn. A time is the median of those five, from a table in memory
to a model; covey's includes its own results on the training rows. With `--rows`, it also times both
on so many synthetic rows of 20 columns.
"""

import argparse
import time

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import covey


def by_covey(train):
    model = covey.tabular.train(train, client="site", label="y", model="trees", test_fraction=0)
    return model.predict_proba


def by_scikit_learn(train):
    model = HistGradientBoostingClassifier().fit(train.drop(columns=["site", "y"]), train["y"])
    return model.predict_proba


def compare(title, table, folds):
    print(f"{title}: {len(table):,} rows at {table['site'].nunique()} sites")
    for fit in (by_covey, by_scikit_learn):
        fit(table.sample(2000, random_state=0))  # loads what it needs
        seconds, aucs = [], []
        for fold in range(folds):
            held = np.arange(len(table)) % 5 == fold
            train, test, start = table[~held], table[held], time.perf_counter()
            predict = fit(train)
            seconds.append(time.perf_counter() - start)
            aucs.append(roc_auc_score(test["y"], predict(test.drop(columns=["site", "y"]))[:, 1]))
        each = ", ".join(f"{auc:.3f}" for auc in aucs)
        print(f"  {fit.__name__:16}{np.median(seconds):7.2f} s   AUC {np.mean(aucs):.3f} ({each})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("covid")
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    table = pd.read_csv(given.covid).rename(columns={"clinic_name": "site", "result": "y"})
    compare("covid", table.astype({"gender": "category"}), 5)
    if given.rows:
        x, y = make_classification(given.rows, 20, n_informative=10, flip_y=0.1, random_state=0)
        table = pd.DataFrame(x).add_prefix("x").assign(y=y, site=np.arange(given.rows) % 4)
        compare("synthetic", table, 1)


if __name__ == "__main__":
    main()
