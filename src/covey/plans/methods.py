"""The methods that a plan can name."""

import importlib
import json
import re
from collections.abc import Mapping
from typing import Any

from covey import stats
from covey.frame import Analysis

STATISTICS = [name for name in stats.__all__ if name != "report"]
MODELS = ["inspect", "stats", "top_words", "train"]  # of covey.tabular, which loads JAX
METHODS = [*STATISTICS, *MODELS]


def analysis_class(method: str) -> type[Analysis[Any]]:
    if method in MODELS:
        return importlib.import_module("covey.tabular.analyses").ANALYSES[method]
    module = importlib.import_module(f"covey.stats.methods.{method}")
    return getattr(module, method.title().replace("_", ""))


def lines_for(method: str, keywords: Mapping[str, Any]) -> str:
    """The lines of a plan that ask for this call.

    >>> print(lines_for("glm", {"formula": "y ~ x", "robust": True}))
    [analyses.glm]
    method = "glm"
    formula = "y ~ x"
    robust = true
    """
    given = {"method": method, **keywords}
    return "\n".join(
        [f"[analyses.{method}]", *(f"{key} = {toml(value)}" for key, value in given.items())]
    )


def toml(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = (
            key if re.fullmatch(r"[\w-]+", key, re.ASCII) else toml(key) for key in map(str, value)
        )
        return (
            "{ "
            + ", ".join(f"{k} = {toml(v)}" for k, v in zip(keys, value.values(), strict=True))
            + " }"
        )
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
