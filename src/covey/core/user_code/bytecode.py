"""What a function's code does with the names that it uses: which it reads and which it changes."""

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

CHANGING_METHODS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "subtract"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "move_to_end", "rotate"}
    | {"sort", "reverse", "fill", "put", "__setitem__", "__delitem__"}
)
_CHANGING_FUNCTIONS = frozenset({"setattr", "heappush", "heappop", "insort", "copyto"})
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


@dataclass
class Usage:
    """The names in some code and in the functions that it defines."""

    names: set[str] = field(default_factory=set)  # globals and attributes
    globals: set[str] = field(default_factory=set)
    assigned_globals: set[str] = field(default_factory=set)
    assigned_cells: set[str] = field(default_factory=set)
    assigned_attributes: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)  # `x[i] = 0`; and ".y" for `x.y.append(0)`
    passed: set[str] = field(default_factory=set)  # called, or given whole to a call
    changes_arguments: bool = False


@functools.lru_cache(maxsize=4096)
def usage(code: types.CodeType) -> Usage:
    use, aliases = Usage(), list[tuple[str, str]]()
    for each in nested(code):
        use.names.update(each.co_names)
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                use.globals.add(step.argval)
            elif step.opname == "STORE_GLOBAL":
                use.assigned_globals.add(step.argval)
            elif step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
                use.assigned_cells.add(step.argval)
            elif step.opname == "STORE_ATTR":
                use.assigned_attributes.add(step.argval)
            if step.opname.startswith(_VARIABLES) or "_LOAD_FAST" in step.opname:
                loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                for above, name in enumerate(reversed(loaded)):  # a step may load two
                    aliases += _follow(name, steps, index + 1, above, use)
    for local, name in reversed(aliases):
        if local in use.changed:
            use.changed.add(name)
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}
    use.changes_arguments = bool(parameters & use.changed)
    if use.names & _CHANGING_FUNCTIONS:
        use.changed |= use.passed
    return use


def _follow(
    name: str, steps: Sequence[dis.Instruction], start: int, above: int, use: Usage
) -> Iterator[tuple[str, str]]:
    """Follows a value, with `above` others on it on the stack, through attributes and items to
    the step that uses it up. Yields the local variable that it is stored in, with its name."""
    whole = True
    for index in range(start, len(steps)):
        step = steps[index]
        if not above and step.opname in _ATTRIBUTES:
            if step.argval in CHANGING_METHODS:
                use.changed.add(name)
            name, whole = f".{step.argval}", True
            continue
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        if above > 0 or step.opname == "KW_NAMES":
            continue
        if not above and (step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"):
            whole = False
            continue
        in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=") and not above
        if in_place or (step.opname in _ITEM_STORES and above >= -2):
            use.changed.add(name)
        elif step.opname.startswith("STORE_FAST") and isinstance(step.argval, str):
            yield step.argval, name
        elif whole and "CALL" in step.opname:
            use.passed.add(name)
        return


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)
