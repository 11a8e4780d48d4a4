"""The table of operators is complete, and a row is all that the compiler needs."""

import numpy as np
import pytest

import covey
from covey.compiler import Operation, transform
from covey.compiler.staging import to_stages
from covey.core import folds
from covey.core.operator_table import OPERATORS, Kind, Operator
from covey.core.traversal import postorder


def add(a, b):
    return a + b


def select(operator):
    return lambda x, y, items: operator(x.keys, 1, y, lambda table, key: table[key])


# Each operator's use, on the clients' values `x`, the server's `y` and a sequence without a place.
USES = {
    "federated_aggregate": lambda x, y, s: covey.federated_aggregate(x.n, 0, add, add, lambda t: t),
    "federated_broadcast": lambda x, y, s: covey.federated_broadcast(y),
    "federated_eval_at_clients": lambda x, y, s: covey.federated_eval(lambda: 1, covey.CLIENTS),
    "federated_eval_at_server": lambda x, y, s: covey.federated_eval(lambda: 1, covey.SERVER),
    "federated_index": lambda x, y, s: covey.federated_index(),
    "federated_map": lambda x, y, s: covey.federated_map(lambda n: n + 1, x.n),
    "federated_max": lambda x, y, s: covey.federated_max(x.n),
    "federated_mean": lambda x, y, s: covey.federated_mean(x.real, x.n),
    "federated_min": lambda x, y, s: covey.federated_min(x.n),
    "federated_secure_select": select(covey.federated_secure_select),
    "federated_secure_sum": lambda x, y, s: covey.federated_secure_sum(x.n, 3),
    "federated_secure_sum_bitwidth": lambda x, y, s: covey.federated_secure_sum_bitwidth(x.n, 2),
    "federated_select": select(covey.federated_select),
    "federated_sum": lambda x, y, s: covey.federated_sum(x.n),
    "federated_value_at_clients": lambda x, y, s: covey.federated_value(1, covey.CLIENTS),
    "federated_value_at_server": lambda x, y, s: covey.federated_value(1, covey.SERVER),
    "federated_zip": lambda x, y, s: covey.federated_zip((x.n, x.real)),
    "sequence_map": lambda x, y, s: covey.sequence_map(lambda n: n + 1, s),
    "sequence_reduce": lambda x, y, s: covey.sequence_reduce(s, 0, add),
    "sequence_sum": lambda x, y, s: covey.sequence_sum(s),
}
TYPES = "{<n=int32,real=float32,keys=int32[1]>}@CLIENTS", "int32[2]@SERVER", "int32*"
ARGUMENTS = [(1, 2.0, [1]), (3, 6.0, [0])], [10, 20], [4, 5]


def plain(value):
    if isinstance(value, list | tuple | covey.Dataset):
        return [plain(each) for each in value]
    return np.asarray(value).tolist()


def test_the_public_operators_are_those_of_the_table():
    public = {name for name in covey.__all__ if name.startswith(("federated_", "sequence_"))}
    assert {name.partition("_at_")[0] for name in OPERATORS} == public - {"federated_computation"}
    assert USES.keys() == OPERATORS.keys()


@pytest.mark.parametrize("name", OPERATORS)
def test_a_row_describes_its_operator(name):
    program = covey.federated_computation(USES[name], *TYPES)
    assert name in {node.name for node in postorder(program.node) if isinstance(node, Operation)}
    uploads = [each.operator for stage in to_stages(program).stages for each in stage.aggregations]
    assert uploads == [name] * (OPERATORS[name].kind is Kind.AGGREGATE)
    if OPERATORS[name].kind in (Kind.AGGREGATE, Kind.SELECT):
        assert name in covey.explain(program)
    with covey.runtime.reference():
        expected = program(*ARGUMENTS)
    assert plain(program(*ARGUMENTS)) == plain(expected)


def test_a_new_row_is_enough_to_compile_explain_and_run_an_aggregation(monkeypatch):
    class Product(folds.Fold):
        def zero(self):
            return (np.ones(self.type.dims, self.dtype),)

        def lift(self, xp, value):
            return (value,)

        def merge(self, xp, a, b):
            return (a[0] * b[0],)

    row = Operator(Kind.AGGREGATE, OPERATORS["federated_sum"].rule, Product)
    monkeypatch.setitem(OPERATORS, "federated_product", row)

    def multiply(node):
        return Operation("federated_product", node.operands) if type(node) is Operation else None

    total = covey.federated_computation(covey.federated_sum, "{float32}@CLIENTS")
    product = covey.Computation(transform(total.node, multiply))
    assert product([2.0, 3.0, 4.0]) == 24
    assert "to federated_product" in covey.explain(product)
    with pytest.raises(ValueError, match="involves both the server and the clients"):
        covey.compiler.strip_placement(product)
