"""Replaces operations in a jaxpr, however deeply they are nested.

This runs after differentiation and batching, so a rule sees gradients as ordinary operations
and needs no derivative of its own.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

# A rule is called like its primitive: with the operands, then the parameters by keyword.
# It returns the same result computed another way, or None to leave the operation alone.
Rule = Callable[..., jax.Array | None]
Rules = Mapping[core.Primitive, Rule]


def rewritten(fn: Callable[..., Any], rules: Rules) -> Callable[..., Any]:
    """Returns `fn` with the rules applied. It traces on every call, so jit it."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
        leaves = core.jaxpr_as_fun(_rewrite(jaxpr, rules))(*jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    return call


def _rewrite(root: core.ClosedJaxpr, rules: Rules) -> core.ClosedJaxpr:
    # What is shared stays shared and what is untouched stays the same object, because JAX
    # lowers each jaxpr object once.
    @functools.cache
    def visit_jaxpr(jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns = [visit_eqn(eqn) for eqn in jaxpr.eqns]
        return jaxpr if all(map(operator.is_, eqns, jaxpr.eqns)) else jaxpr.replace(eqns=eqns)

    def visit_eqn(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive in rules:
            return _apply(rules[eqn.primitive], eqn)
        params = {name: visit(value) for name, value in eqn.params.items()}
        same = all(map(operator.is_, params.values(), eqn.params.values()))
        return eqn if same else eqn.replace(params=params)

    def visit(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return visit_jaxpr(value)
        if isinstance(value, core.ClosedJaxpr):
            jaxpr = visit_jaxpr(value.jaxpr)
            return value if jaxpr is value.jaxpr else core.ClosedJaxpr(jaxpr, value.consts)
        if type(value) is tuple:  # the branches of a cond
            items = tuple(map(visit, value))
            return value if all(map(operator.is_, items, value)) else items
        return value

    return visit(root)


def _apply(rule: Rule, eqn: core.JaxprEqn) -> core.JaxprEqn:
    """Returns one call of the rule's code, on the operation's own variables."""
    operands: list[Any] = [v.aval for v in eqn.invars]
    if any(aval.size == 0 for aval in operands + [v.aval for v in eqn.outvars]):
        return eqn

    def replacement(*operands: jax.Array) -> jax.Array | None:
        return rule(*operands, **eqn.params)

    traced = jax.make_jaxpr(jax.jit(replacement))(*operands)
    if not traced.out_avals:
        return eqn
    (call,) = traced.eqns
    return eqn.replace(primitive=call.primitive, params=call.params)
