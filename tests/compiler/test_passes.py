"""The IR, and the passes that rewrite it."""

import pytest
from runtime.random_programs import ONE_PLACE, assert_close, draw, seeds

import covey
from covey import CLIENTS, SERVER, Computation, FederatedType
from covey.compiler import (
    Block,
    Call,
    Data,
    Lambda,
    Literal,
    Operation,
    Reference,
    Selection,
    Struct,
    strip_placement,
    transform,
)
from covey.compiler.simplify import simplify
from covey.core.traversal import free_variables, postorder
from covey.core.types import is_at, unplaced

X = Reference("x", "int32")


@covey.jax_computation("int32")
def double(x):
    return 2 * x


@pytest.mark.parametrize("seed", seeds(quick=2, total=20))
def test_simplify_preserves_results(seed):
    program, argument_for = draw(100 + seed)
    once = simplify(program.node)
    argument = argument_for(2)
    assert once.type_signature == program.type_signature
    assert len(getattr(simplify(once).body, "bindings", ())) <= len(once.body.children)
    with covey.runtime.reference():
        assert_close(Computation(once)(argument), program(argument))


@pytest.mark.parametrize("seed", seeds(quick=2, total=20))
def test_a_stripped_program_is_what_one_place_computes(seed):
    program, argument_for = draw(seed, ONE_PLACE, [CLIENTS if seed % 2 else SERVER])
    stripped, type_ = strip_placement(program), program.type_signature
    assert stripped.type_signature == unplaced(type_)
    for node in postorder(stripped.node):
        assert not node.type_signature.contains(FederatedType)
        assert not (isinstance(node, Call) and isinstance(node.function, Lambda))

    def only_client(value, type_):
        if isinstance(type_, covey.StructType):
            parts = value.values() if isinstance(value, dict) else value
            return type_.container.build(list(map(only_client, parts, type_)))
        return value[0] if is_at(type_, CLIENTS) and not type_.all_equal else value

    argument = argument_for(1)
    with covey.runtime.reference():
        expected = only_client(program(argument), type_.result)
        assert_close(stripped(only_client(argument, type_.parameter)), expected)


def test_repeated_work_is_shared_and_dead_work_is_dropped():
    @covey.federated_computation("{int32}@CLIENTS")
    def program(x):
        covey.federated_max(x)
        return [covey.federated_sum(covey.federated_map(double, x)) for _ in range(2)]

    assert str(simplify(program.node)) == (
        "(x0 -> (let v2=federated_map(double,x0),v3=federated_sum(v2) in <v3,v3>))"
    )


def test_shadowed_names_keep_their_meaning():
    first = Lambda(None, X)
    call = Call(Reference("first", first.type_signature))
    body = Block([("first", first), ("x", Call(double.node, X))], Struct([call, X]))
    for node in (Lambda(X, body), simplify(Lambda(X, body))):
        for runtime in (covey.runtime.reference, covey.runtime.local):
            with runtime():
                assert Computation(node)(3) == (3, 6)


def test_a_free_variable_is_not_captured():
    free = Reference("x0", "int32")
    assert free_variables(simplify(Lambda(X, Struct([X, free])))) == {"x0": free}


def test_strip_placement_takes_bare_nodes():
    placed = Reference("x", "<a=int32@SERVER,b=<bool@SERVER>>")
    assert strip_placement(placed) == Reference("x", "<a=int32,b=<bool>>")
    assert str(strip_placement(Operation("federated_zip", [placed]))) == "x"
    assert strip_placement(Data("table", "int32")) == Data("table", "int32")
    function = Reference("f", "(int32@SERVER -> int32@SERVER)")
    assert str(strip_placement(Lambda(function, function)).type_signature) == (
        "((int32 -> int32) -> (int32 -> int32))"
    )


@pytest.mark.parametrize(
    ("node", "shown"),
    [
        (Operation("federated_sum", [Reference("x", "{int32}@CLIENTS")]), r"federated_sum\(x\)"),
        (Struct([Data("table", "int32@SERVER")]), "table has the type int32@SERVER"),
        (
            Struct([Reference("a", "int32@SERVER"), Reference("b", "{int32}@CLIENTS")]),
            "SERVER in a .* CLIENTS in b",
        ),
    ],
)
def test_strip_placement_shows_what_it_refuses(node, shown):
    with pytest.raises(ValueError, match=shown):
        strip_placement(node)


@pytest.mark.parametrize("junk", [None, "x", len, covey.jax_computation(lambda x: x)])
def test_strip_placement_refuses_what_is_no_computation(junk):
    with pytest.raises(TypeError, match="must be a computation"):
        strip_placement(junk)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Call(X, X),
        lambda: Call(double.node),
        lambda: Call(double.node, Literal(1.5)),
        lambda: Selection(X, 0),
        lambda: Operation("federated_sum", [X]),
        lambda: Lambda(X, X, covey.to_type("bool")),
        lambda: transform(Call(double.node, X), lambda n: Literal("a") if n is X else None),
    ],
)
def test_an_ill_typed_node_cannot_be_built(build):
    with pytest.raises(covey.FederatedTypeError):
        build()


def test_transform_goes_from_the_leaves_up():
    root, seen = Lambda(X, Struct([Call(double.node, Data("d", "int32")), X])), []
    assert transform(root, lambda node: seen.append(str(node))) is root
    assert seen == ["double", "d", "double(d)", "x", "<double(d),x>", "(x -> <double(d),x>)"]
    with pytest.raises(ValueError, match="Nothing gives d a value"):
        Computation(root)(1)
    filled = transform(root, lambda node: Literal(21) if isinstance(node, Data) else None)
    assert Computation(filled)(1) == (42, 1)


def test_constants_print_as_they_are():
    assert str(Struct([Literal(["a, b"], "str[1]"), Literal(2)], ["x y", None])) == (
        """<"x y"=['a, b'],2>"""
    )
