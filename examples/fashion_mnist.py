"""Reads Fashion-MNIST (Zalando Research, MIT licence) for the examples.

Install Debian's `dataset-fashion-mnist`, or set FASHION_MNIST to a folder with its four files.
"""

import gzip
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(split="train"):
    """Returns {"x": float32[n,784] in [0, 1], "y": int32[n]} for "train" or "test"."""
    prefix = {"train": "train", "test": "t10k"}[split]
    if not FOLDER.is_dir():
        raise SystemExit(f"{FOLDER} is missing. {__doc__.splitlines()[-1]}")

    def read(name, header):
        packed = (FOLDER / f"{prefix}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    pixels = read("images-idx3", 16).reshape(-1, 784)
    return {"x": pixels / np.float32(255), "y": read("labels-idx1", 8).astype(np.int32)}
