import json
import warnings

import pytest

import covey


@pytest.fixture(scope="session")
def shakespeare(shared):
    with warnings.catch_warnings(action="ignore"):  # two speakers differ only in case
        return covey.data.read_table(shared / "data/shakespeare.csv", client="speaker")


@pytest.fixture(scope="session")
def top_30(shared):
    reference = json.loads((shared / "reference/tff_top_words.json").read_bytes())
    return [tuple(pair) for pair in reference["top_30"]]
