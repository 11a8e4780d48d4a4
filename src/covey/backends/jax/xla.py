"""Compiles JAX functions with the options and rewrites that suit the platform."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.extend import core

from covey.backends.jax import cpu_rules, gpu_rules
from covey.backends.jax.cpu_rules import sparse_steps
from covey.backends.jax.disk_cache import disk_cache
from covey.backends.jax.sharing import is_sharing, shared

Rule = Callable[..., jax.Array | None]
Rules = Mapping[core.Primitive, Rule]

_CPU_OPTIONS = {
    # The runtime's workers already fill the cores: more threads only add hand-overs.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Ignored on processors with narrower vectors.
    "xla_cpu_prefer_vector_width": 512,
    # YNNPACK for products and sums, but not for convolutions, where Eigen is faster.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
    "xla_cpu_use_fusion_emitters": True,
    # Or else each step copies the weights that its backward pass reads, before it updates them.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}
# These compile three times as fast, for code that may run slowly.
_QUICK_OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_GPU_OPTIONS: dict[str, Any] = {}


def tuned_jit(fn: Callable[..., Any], *, platform: str = "cpu") -> Callable[..., Any]:
    """Like `jax.jit`, tuned for loops of small steps that run on several threads at once.

    Results differ from `jax.jit`'s only by the order of floating-point sums. Use it on outermost
    functions: JAX refuses compiler options inside another `jit`. The code is cached on disk.
    """
    rules, options = gpu_rules.PRECISION, _GPU_OPTIONS
    if platform == "cpu":
        quick = jax.config.values.get("jax_disable_most_optimizations", False)
        rules, options = cpu_rules.RULES, _cpu_options(quick)

    def jit(fn: Callable[..., Any]) -> Callable[..., Any]:
        return disk_cache()(jax.jit(rewritten(fn, rules), compiler_options=options))

    return shared(fn, jit) if is_sharing() else jit(fn)


def trial_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Like `tuned_jit`, for code that runs only once or twice."""
    return disk_cache()(jax.jit(fn, compiler_options=_cpu_options(quick=True)))


@functools.cache
def _cpu_options(quick: bool) -> dict[str, Any]:
    """XLA's options come and go between releases, and only compiling tells which it knows."""
    wanted = _CPU_OPTIONS | _QUICK_OPTIONS if quick else _CPU_OPTIONS
    if _accepted(wanted):
        return wanted
    return {name: value for name, value in wanted.items() if _accepted({name: value})}


@disk_cache()
def _accepted(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def rewritten(fn: Callable[..., Any], rules: Rules) -> Callable[..., Any]:
    """Returns `fn` with the rules applied at any depth. It traces on every call, so jit it.

    This comes after differentiation and batching, so a rule sees gradients as ordinary operations
    and needs no derivative of its own.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
        leaves = core.jaxpr_as_fun(_rewrite(jaxpr, rules))(*jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    return call


def _rewrite(root: core.ClosedJaxpr, rules: Rules) -> core.ClosedJaxpr:
    # What is shared stays shared and what is untouched stays the same object, because JAX
    # lowers each jaxpr object once.
    replacement = functools.cache(_replacement)

    @functools.cache
    def visit_jaxpr(jaxpr: core.Jaxpr) -> core.Jaxpr:
        makers = {variable: eqn for eqn in jaxpr.eqns for variable in eqn.outvars}
        eqns = [visit_eqn(eqn, makers) for eqn in jaxpr.eqns]
        return jaxpr if all(map(operator.is_, eqns, jaxpr.eqns)) else jaxpr.replace(eqns=eqns)

    def visit_eqn(eqn: core.JaxprEqn, makers: sparse_steps.Makers) -> core.JaxprEqn:
        if eqn.primitive in rules:
            return _apply(rules[eqn.primitive], eqn, replacement)
        if rules is cpu_rules.RULES and (found := sparse_steps.match(eqn, makers)):
            step, operands = found
            call = _replacement(step, *(each.aval for each in operands))
            if call:
                return eqn.replace(primitive=call.primitive, params=call.params, invars=operands)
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


def _apply(rule: Rule, eqn: core.JaxprEqn, replacement: Callable[..., Any]) -> core.JaxprEqn:
    """Returns one call of the rule's code, on the operation's own variables."""
    operands: list[Any] = [v.aval for v in eqn.invars]
    if any(aval.size == 0 for aval in operands + [v.aval for v in eqn.outvars]):
        return eqn
    if (call := replacement(rule, *operands, **eqn.params)) is None:
        return eqn
    return eqn.replace(primitive=call.primitive, params=call.params)


def _replacement(rule: Rule, /, *operands: Any, **params: Any) -> core.JaxprEqn | None:
    def replacement(*operands: jax.Array) -> jax.Array | None:
        return rule(*operands, **params)

    traced = jax.make_jaxpr(jax.jit(replacement))(*operands)
    return traced.eqns[0] if traced.out_avals else None


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every operation in a jaxpr, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)
