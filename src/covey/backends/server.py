"""Runs the server's work, with each run of JAX steps as one compiled call.

A step that the program takes more than once stays a call of its own, which is compiled once for
all. The built-in reports stay in NumPy, where they can refuse an overflow, and go first.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from covey.backends.evaluate import Names, bind, prepared, trace_kernel
from covey.compiler.fusion import needs_x64
from covey.compiler.stages import Bindings, StagedProgram
from covey.core import ir
from covey.core.folds import Builtin
from covey.core.traversal import free_variables, kernels, postorder

Evaluator = Callable[[Names], object]  # adds its results to the names

MAX_RUN = 16  # steps in one call. XLA's time grows faster than their number.

_evaluators: weakref.WeakKeyDictionary[StagedProgram, dict[int, list[Evaluator]]] = (
    weakref.WeakKeyDictionary()
)


def run_server(staged: StagedProgram, bindings: Bindings, names: Names) -> None:
    """Adds the values of some of a program's `server` bindings to `names`."""
    if staged not in _evaluators:
        parts = [*(stage.server for stage in staged.stages), staged.server]
        uses = Counter(k for part in parts for _, node in part for k in kernels(node))
        once = {k for k, n in uses.items() if n == 1 and not (k.obstacle or isinstance(k, Builtin))}
        _evaluators[staged] = {
            id(part): [_evaluator(staged, run) for run in _runs(part, once.issuperset)]
            for part in parts
        }
    for step in _evaluators[staged][id(bindings)]:
        step(names)


def _runs(bindings: Bindings, may_join: Callable[..., bool]) -> Iterator[Bindings]:
    """Groups the bindings. One that cannot join a run goes before it, unless it needs it."""
    run: dict[str, ir.Node] = {}
    for name, node in bindings:
        values = (n for n in postorder(node) if not isinstance(n, ir.Local))
        joins = bool(used := kernels(node)) and may_join(used)
        joins = joins and all(value.type_signature.is_static for value in values)
        if len(run) == MAX_RUN or (not joins and run.keys() & free_variables(node)):
            yield tuple(run.items())
            run = {}
        if joins:
            run[name] = node
        else:
            yield ((name, node),)
    if run:
        yield tuple(run.items())


def _evaluator(staged: StagedProgram, run: Bindings) -> Evaluator:
    if len(run) == 1:
        (code,) = prepared(staged, run[0][1])
        return partial(_assign, run[0][0], code)
    from covey.backends.jax.values import on_cpu
    from covey.backends.jax.xla import tuned_jit

    block = ir.Block(run, ir.Struct([]))
    reads, x64 = list(free_variables(block)), needs_x64(block)

    @tuned_jit
    def server(given: Names) -> Names:
        found = bind(run, dict(given), trace_kernel)
        return {name: found[name] for name, _ in run}

    def step(names: Names) -> None:
        with on_cpu(x64):
            names.update(server({name: names[name] for name in reads}))

    return step


def _assign(name: str, code: Callable[[Names], object], names: Names) -> None:
    names[name] = code(names)
