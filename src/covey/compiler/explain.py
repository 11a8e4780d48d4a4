"""Describes a computation's stages in words."""

from collections.abc import Iterable, Iterator

from covey.compiler import fusion
from covey.compiler.stages import Bindings, Stage
from covey.compiler.staging import to_stages
from covey.core import ir
from covey.core.checks import check_instance
from covey.core.computation import TYPED, Computation
from covey.core.folds import Builtin
from covey.core.kernel import Kernel
from covey.core.traversal import kernels
from covey.core.types import StructType, Type, unplaced, varies_by_client


def explain(computation: Computation) -> str:
    """The stages of a computation: what is broadcast, what a client uploads and whether real sites
    mask it, what a client retains, and what the caller gets. Also, what is off the fast path."""
    wanted = f"{TYPED} (for a process, its `next`)"
    check_instance("The argument of explain", computation, Computation, wanted)
    staged = to_stages(computation)
    lines = [f"{computation.__name__}: {computation.type_signature}"]
    for number, stage in enumerate(staged.stages, 1):
        lines.append(f"stage {number} of {len(staged.stages)}")
        lines += [f"  {label:<10} {text}" for label, text in _describe(stage)]
    if final := _server_work(staged.server):
        lines += ["finally" if staged.stages else "no stages", f"  {'server':<10} {final}"]
    leaves = computation.type_signature.result.leaves
    if gets := [unplaced(leaf) for leaf in leaves if not varies_by_client(leaf)]:
        type_ = gets[0] if len(gets) == 1 else StructType(gets)
        lines += ["the caller gets", f"  {'result':<10} {_sized(type_)}, from the server"]
    return "\n".join(lines)


def _describe(stage: Stage) -> Iterator[tuple[str, str]]:
    if work := _server_work(stage.server):
        yield "server", work
    for reference in stage.broadcast:
        type_, marks = reference.type_signature, stage.is_resident(reference)
        if not any(marks):
            yield "broadcast", _sized(type_)
            continue
        pairs = list(zip(type_.tensors, marks, strict=True))
        yield "broadcast", _sized(StructType(tensor for tensor, mark in pairs if not mark))
        held = StructType(tensor for tensor, mark in pairs if mark)
        yield "frozen", f"{_sized(held)}, which the clients hold; only their hashes travel"
    local = kernels(stage.work)
    yield "clients", _names(local) or "no work of their own"
    yield from (("engine", f"{each.name} is {each.engine}") for each in local if each.engine)
    uploads = stage.work.body.type_signature.parts[0]
    for aggregation, upload in zip(stage.aggregations, uploads.parts, strict=True):
        fixed = aggregation.state.type_signature.is_static
        growth = "" if fixed else ", whose state can grow until it holds all uploads"
        yield "upload", f"{_sized(upload)} per client, to {aggregation.operator}{growth}"
        yield "", "masked at real sites" if aggregation.masked else "in the clear at real sites"
    for kernel in local:
        if isinstance(kernel, Builtin) and kernel.part == "keys":
            yield (
                "look-up",
                f"{kernel.operator}: each client gets the whole table, and sends no key",
            )
    for reference in stage.kept:
        size = f"{_sized(reference.type_signature)} per client"
        if reference in stage.released:
            yield "released", f"{size}, to the caller; at real sites in the clear, with --by-site"
        else:
            yield "retained", f"{size}, at the client; a simulation holds them all in memory"
    if obstacle := fusion.work_obstacle(stage):
        yield "slow path", f"called from Python for each client, as {obstacle}"
        if parts := fusion.split_tail(stage):
            yield "then", f"one compiled call for {_names(kernels(parts[1].work))}"
        return
    yield "fast path", "one compiled loop over the clients"
    for kernel in local:
        if kernel.caveat:
            yield "slower if", f"{kernel.name} {kernel.caveat}"
    for aggregation in stage.aggregations:
        if obstacle := fusion.fold_obstacle(aggregation):
            yield "slow path", f"{aggregation.operator} is called for each client, as {obstacle}"


def _server_work(bindings: Bindings) -> str:
    return _names(kernels(ir.Struct(node for _, node in bindings)))


def _names(used: Iterable[Kernel]) -> str:
    """The user's functions by name, and a built-in fold over a sequence by its operator."""
    own = (k for k in used if not isinstance(k, Builtin) or k.part == "accumulate")
    return ", ".join(dict.fromkeys(k.operator if isinstance(k, Builtin) else k.name for k in own))


def _sized(type_: Type) -> str:
    text = str(type_)
    if len(text) > 400 and isinstance(type_, StructType):
        text = f"{text[:300]}...> ({len(type_.leaves)} tensors)"
    return f"{text}, " + ("size varies" if type_.nbytes is None else f"{type_.nbytes:,} bytes")
