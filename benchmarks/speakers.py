"""The recurrent workload: predict each next character of the Shakespeare speakers. NumPy only.

The model is an embedding, one LSTM layer (gates in the order i, f, g, o) and a dense layer.
"""

import csv
from collections import defaultdict

import numpy as np

LENGTH = 80
CHARACTERS = 128
EMBEDDING = 8
HIDDEN = 128
BATCH_SIZE = 10
COHORT_SIZE = 20
LEARNING_RATE = 1.0


def speeches(shared):
    """Returns {speaker: [speech, ...]}."""
    found = defaultdict(list)
    with open(shared / "data" / "shakespeare.csv", newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            found[row["speaker"]].append(row["snippets"])
    return found


def clients(shared):
    """Returns {speaker: {"x": int32[n,80], "y": int32[n,80]}} for those who fill a row."""
    found = {}
    for speaker, lines in speeches(shared).items():
        text = np.frombuffer("\n".join(lines).encode("ascii"), np.uint8).astype(np.int32)
        rows = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
        if len(rows):
            found[speaker] = {"x": rows[:, :-1].copy(), "y": rows[:, 1:].copy()}
    return found


def cohort(names, round_number):
    rng = np.random.default_rng([3, round_number])
    return [names[index] for index in rng.choice(len(names), COHORT_SIZE, replace=False)]


def initial_weights():
    rng = np.random.default_rng(4)
    shapes = {
        "embedding": (CHARACTERS, EMBEDDING),
        "input": (EMBEDDING, 4 * HIDDEN),
        "recurrent": (HIDDEN, 4 * HIDDEN),
        "bias": (4 * HIDDEN,),
        "output": (HIDDEN, CHARACTERS),
        "output_bias": (CHARACTERS,),
    }
    return {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def test_rows(data):
    """The first row of every speaker: enough to tell whether two runs reached the same model."""
    return {key: np.stack([own[key][0] for own in data.values()]) for key in ("x", "y")}
