"""From a formula's right side to blocks of columns, in the order and with the contrasts of
statsmodels."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from covey.core.errors import Refusal
from covey.frame.formulas.syntax import Node

Product = tuple[Node, ...]  # factors that are multiplied. The intercept has none
Block = dict[Node, bool]  # factors, and for each whether its reference level has a column too

MOST_COLUMNS, _MOST_FACTORS = 500, 6


def expand(right: Node) -> list[Product]:
    """The products that a right side stands for, with the intercept unless it is taken out."""
    products: list[Product] = [()]
    for sign, part in _signed(right):
        if part.kind == "number" and part.value in (0, 1):
            keeps_intercept = (sign == "+") == (part.value == 1)
            products = _added(products, "+" if keeps_intercept else "-", [()])
        else:
            products = _added(products, sign, _products(part))
    return products


def blocks(products: list[Product], is_category: Callable[[Node], bool]) -> Iterator[Block]:
    """Codes each product so that it spans just what those before it do not."""
    by_numbers: dict[frozenset[Node], list[Product]] = {frozenset(): []}
    for product in products:
        numbers = frozenset(itertools.filterfalse(is_category, product))
        by_numbers.setdefault(numbers, []).append(product)
    for numbers, group in by_numbers.items():
        spanned: set[frozenset[Node]] = set()
        for product in sorted(group, key=len):
            subsets = _subsets(list(filter(is_category, product)))
            lacking = [dict.fromkeys(some, False) for some in subsets if some not in spanned]
            spanned.update(subsets)
            while _merge(lacking):
                pass
            for block in lacking:
                yield {f: block.get(f, False) for f in product if f in block or f in numbers}


def _subsets(factors: list[Node]) -> list[frozenset[Node]]:
    sizes = range(len(factors) + 1)
    return [frozenset(some) for size in sizes for some in itertools.combinations(factors, size)]


def _merge(lacking: list[Block]) -> bool:
    """A block, and the same times a factor's contrasts, are that block times all its levels."""
    for (position, short), (_, long) in itertools.combinations(enumerate(lacking), 2):
        if len(long) == len(short) + 1 and short.items() <= long.items():
            (factor,) = long.keys() - short.keys()
            long[factor] = True
            del lacking[position]
            return True
    return False


def _products(node: Node) -> list[Product]:
    if node.kind in ("name", "call"):
        return [(node,)]
    if node.kind == "()":
        return _products(node.parts[0])
    if node.kind == "sum":
        products: list[Product] = []
        for sign, part in _signed(node):
            products = _added(products, sign, _products(part))
        return products
    if node.kind in (":", "*", "/") and node.parts[1].kind != "number":
        left, right = map(_products, node.parts)
        if node.kind == "/":
            return _distinct([*left, *_crossed([sum(left, ())], right)])
        main_effects = left + right if node.kind == "*" else []
        return _distinct([*main_effects, *_crossed(left, right)])
    if node.kind == "**" and node.parts[1].value in range(1, _MOST_FACTORS + 1):
        products = base = _products(node.parts[0])
        for _ in range(int(node.parts[1].value) - 1):
            products = _distinct([*products, *_crossed(base, products)])
        if len(base) > 1:  # R and statsmodels would silently take `x ** 2` for `x`
            return products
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


def _added(products: list[Product], sign: str, more: list[Product]) -> list[Product]:
    if sign == "+":
        return _distinct(products + more)
    removed = set(map(_identity, more))
    return [product for product in products if _identity(product) not in removed]


def _crossed(left: list[Product], right: list[Product]) -> list[Product]:
    return _distinct(tuple(dict.fromkeys(a + b)) for a in left for b in right)


def _identity(product: Product) -> frozenset[str]:
    return frozenset(factor.label for factor in product)


def _distinct(products: Iterable[Product]) -> list[Product]:
    by_identity: dict[frozenset[str], Product] = {}
    for product in products:
        by_identity.setdefault(_identity(product), product)
        if len(by_identity) > MOST_COLUMNS or len(product) > _MOST_FACTORS:
            raise Refusal(
                f"A model has at most {MOST_COLUMNS} terms, of at most {_MOST_FACTORS} factors "
                "each."
            )
    return list(by_identity.values())
