"""Applies a jaxpr's loop or branch again, with another way to run the jaxprs inside it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import lax

NAMES = ("scan", "while", "cond")


def replayed(
    name: str, params: Mapping[str, Any], operands: list[Any], run: Callable[[Any, Any], list[Any]]
) -> Sequence[Any]:
    """`run(jaxpr, arguments)` gives an inner jaxpr's results."""
    if name == "cond":
        branches = [functools.partial(run, branch) for branch in params["branches"]]
        return lax.switch(operands[0], branches, operands[1:])
    if name == "while":
        tested, held = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda state: run(params["cond_jaxpr"], operands[:tested] + state)[0],
            lambda state: run(params["body_jaxpr"], operands[tested:held] + state),
            operands[held:],
        )
    groups = params["ft_in"].unpack() if "ft_in" in params else None  # from JAX 0.12
    held, kept = map(len, groups[:2]) if groups else (params["num_consts"], params["num_carry"])

    def body(state: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        found = run(params["jaxpr"], operands[:held] + state + slices)
        return found[:kept], found[kept:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    state, stacked = lax.scan(body, operands[held:][:kept], operands[held + kept :], **options)
    return state + stacked
