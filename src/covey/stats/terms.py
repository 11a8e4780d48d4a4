"""From a formula to the model's columns, in the order and with the contrasts of statsmodels."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from covey.core.errors import Refusal
from covey.stats.syntax import Node

Term = tuple[Node, ...]  # factors that are multiplied. The intercept has none
Block = dict[Node, bool]  # factors, and for each whether its reference level has a column too

MOST_TERMS, _MOST_FACTORS = 500, 6


def expand(right: Node) -> list[Term]:
    """The terms of a formula's right side, with the intercept unless it is taken out."""
    terms: list[Term] = [()]
    for sign, part in _signed(right):
        if part.kind == "number" and part.value in (0, 1):
            terms = _added(terms, "+" if (sign == "+") == (part.value == 1) else "-", [()])
        else:
            terms = _added(terms, sign, _terms(part))
    return terms


def blocks(terms: list[Term], is_category: Callable[[Node], bool]) -> Iterator[Block]:
    """Codes each term so that it spans just what those before it do not."""
    groups: dict[frozenset[Node], list[Term]] = {frozenset(): []}
    for term in terms:
        groups.setdefault(frozenset(itertools.filterfalse(is_category, term)), []).append(term)
    for numbers, group in groups.items():
        spanned: set[frozenset[Node]] = set()
        for term in sorted(group, key=len):
            categories = list(filter(is_category, term))
            sizes = range(len(categories) + 1)
            every = [frozenset(s) for n in sizes for s in itertools.combinations(categories, n)]
            lacking = [dict.fromkeys(some, False) for some in every if some not in spanned]
            spanned.update(every)
            while _merge(lacking):
                pass
            for block in lacking:
                yield {f: block.get(f, False) for f in term if f in block or f in numbers}


def _merge(lacking: list[Block]) -> bool:
    """A block, and the same times a factor's contrasts, are that block times all its levels."""
    for (at, short), (_, long) in itertools.combinations(enumerate(lacking), 2):
        if len(long) == len(short) + 1 and short.items() <= long.items():
            (factor,) = long.keys() - short.keys()
            long[factor] = True
            del lacking[at]
            return True
    return False


def _terms(node: Node) -> list[Term]:
    if node.kind in ("name", "call"):
        return [(node,)]
    if node.kind == "()":
        return _terms(node.parts[0])
    if node.kind == "sum":
        terms: list[Term] = []
        for sign, part in _signed(node):
            terms = _added(terms, sign, _terms(part))
        return terms
    if node.kind in (":", "*", "/") and node.parts[1].kind != "number":
        left, right = map(_terms, node.parts)
        if node.kind == "/":
            return _distinct([*left, *_crossed([sum(left, ())], right)])
        return _distinct([*(left + right) * (node.kind == "*"), *_crossed(left, right)])
    if node.kind == "**" and node.parts[1].value in range(1, _MOST_FACTORS + 1):
        terms = base = _terms(node.parts[0])
        for _ in range(int(node.parts[1].value) - 1):
            terms = _distinct([*terms, *_crossed(base, terms)])
        if len(base) > 1:  # R and statsmodels would silently take `x ** 2` for `x`
            return terms
    raise Refusal(
        f"{node.label!r} is no term of a model. Arithmetic and comparisons go inside I(), as in "
        "I(age ** 2) or I(age > 65), and a column's odd name goes inside Q() or backticks."
    )


def _signed(node: Node) -> Iterator[tuple[str, Node]]:
    if node.kind != "sum":
        yield "+", node
        return
    for sign, part in zip(node.value, node.parts, strict=True):
        yield from _signed(part) if sign == "+" else [(sign, part)]


def _added(terms: list[Term], sign: str, more: list[Term]) -> list[Term]:
    if sign == "+":
        return _distinct(terms + more)
    gone = set(map(_identity, more))
    return [term for term in terms if _identity(term) not in gone]


def _crossed(left: list[Term], right: list[Term]) -> list[Term]:
    return _distinct(tuple(dict.fromkeys(a + b)) for a in left for b in right)


def _identity(term: Term) -> frozenset[str]:
    return frozenset(factor.label for factor in term)


def _distinct(terms: Iterable[Term]) -> list[Term]:
    found: dict[frozenset[str], Term] = {}
    for term in terms:
        found.setdefault(_identity(term), term)
        if len(found) > MOST_TERMS or len(term) > _MOST_FACTORS:
            raise Refusal(
                f"A model has at most {MOST_TERMS} terms, of at most {_MOST_FACTORS} factors each."
            )
    return list(found.values())
