"""Walks over the IR. None of them uses Python's stack, so a tree may have any depth."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from covey.core.ir import Block, Lambda, Local, Node, Reference
from covey.core.kernel import Kernel

T = TypeVar("T")

# A recursive function written as a generator: `result = yield self_call(...)`.
Recursion = Generator[Any, Any, T]


def recurse(call: Recursion[T]) -> T:
    """Runs a recursive generator, with a list in place of Python's stack."""
    stack, result = [call], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as finished:
            stack.pop()
            result = finished.value
    return result  # type: ignore[return-value]


def gather(calls: Iterable[Recursion[T]]) -> Recursion[list[T]]:
    """The results of several recursive calls, made one after another."""
    results = []
    for call in calls:
        results.append((yield call))
    return results


def postorder(root: Node) -> Iterator[Node]:
    """Yields each distinct node once, after its children."""
    seen, stack = {id(root)}, [(root, iter(root.children))]
    while stack:
        child = next(stack[-1][1], None)
        if child is None:
            yield stack.pop()[0]
        elif id(child) not in seen:
            seen.add(id(child))
            stack.append((child, iter(child.children)))


def fold(root: Node, combine: Callable[[Node, list[T]], T]) -> T:
    """Computes `combine(node, results for its children)` from the leaves up."""
    results: dict[int, T] = {}
    for node in postorder(root):
        results[id(node)] = combine(node, [results[id(child)] for child in node.children])
    return results[id(root)]


def rebuild(node: Node, children: list[Node]) -> Node:
    same = all(new is old for new, old in zip(children, node.children, strict=True))
    return node if same else node.with_children(children)


def transform(root: Node, rule: Callable[[Node], Node | None]) -> Node:
    """Rewrites a tree from the leaves up.

    `rule` gets each node with its children already rewritten, and returns a replacement, or None
    to keep it. Every rebuilt node checks its types. If nothing changes, `root` itself is returned.
    """

    def visit(node: Node, children: list[Node]) -> Node:
        node = rebuild(node, children)
        return rule(node) or node

    return fold(root, visit)


def free_variables(root: Node) -> Mapping[str, Reference]:
    """The references that nothing inside `root` binds, by name."""
    done: dict[int, dict[str, Reference]] = {}

    def visit(node: Node) -> Recursion[dict[str, Reference]]:
        if isinstance(node, Reference):
            return {node.name: node}
        if (known := vars(node).get("_free", done.get(id(node)))) is not None:
            return known
        free = done[id(node)] = {}
        bound = {node.parameter.name} if isinstance(node, Lambda) and node.parameter else set()
        for index, child in enumerate(node.children):
            found = yield visit(child)
            free.update((name, found[name]) for name in found if name not in bound)
            if isinstance(node, Block) and index < len(node.bindings):
                bound.add(node.bindings[index][0])
        if isinstance(node, Lambda):  # or each of many nested functions would search all inside it
            vars(node)["_free"] = free
        return free

    return recurse(visit(root))


def kernels(root: Node) -> list[Kernel]:
    return [node.kernel for node in postorder(root) if isinstance(node, Local)]
