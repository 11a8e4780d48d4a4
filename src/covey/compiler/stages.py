"""A compiled program: stages whose nodes have no placements and refer to values by name."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from covey.core import folds, ir
from covey.core.operator_table import OPERATORS
from covey.core.traversal import free_variables

Bindings = tuple[tuple[str, ir.Node], ...]

INDEX = "index"  # the clients' positions in the cohort, which the runtime supplies


@dataclass(frozen=True, eq=False)
class Aggregation:
    """Folds one upload of every client. The server gets the final state under the name `state`."""

    operator: str
    state: ir.Reference
    zero: ir.Node
    accumulate: ir.Node
    merge: ir.Node
    report: ir.Node

    @property
    def masked(self) -> folds.Parts | None:
        """Its arithmetic if it is a sum, of which the server needs no more than the total."""
        kernel = getattr(self.accumulate, "kernel", None)
        parts = kernel.parts if isinstance(kernel, folds.Builtin) else None
        return parts if parts and all(fold.adds for fold in parts.folds) else None

    @property
    def is_commutative(self) -> bool:
        return OPERATORS[self.operator].fold is not None  # the user's own folds need not be


@dataclass(frozen=True, eq=False)
class Stage:
    """One round trip from the server to the clients and back.

    The server computes `server`. Each client applies `work` to a struct of its `data` and gets
    `<uploads, kept>`: an upload for each aggregation, and the values named in `kept`. The caller
    gets those of them that are `released`, and the client retains the others, for a later stage or
    as its state. `work` and the aggregations may refer to the server's values in `broadcast`.
    """

    server: Bindings
    broadcast: tuple[ir.Reference, ...]
    data: tuple[ir.Reference, ...]
    work: ir.Lambda
    aggregations: tuple[Aggregation, ...]
    kept: tuple[ir.Reference, ...]
    released: tuple[ir.Reference, ...] = ()
    among: int = 1  # the number of stages in the program
    # For some of the server's values, which of their tensors every party holds already.
    resident: dict[str, list[bool]] = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)  # a runtime's compiled code

    @cached_property
    def sent(self) -> tuple[str, ...]:
        """The names of the server's values that a worker needs: the broadcast, and those that
        the aggregations' zeros refer to."""
        zeros = free_variables(ir.Struct(each.zero for each in self.aggregations))
        return (*(reference.name for reference in self.broadcast), *zeros)

    def is_resident(self, reference: ir.Reference) -> list[bool]:
        """For each of a broadcast value's tensors."""
        return self.resident.get(reference.name) or [False] * len(reference.type_signature.tensors)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cache": {}}


@dataclass(frozen=True, eq=False)
class StagedProgram:
    """`inputs` name the leaves of the argument, and `outputs` give the leaves of the result.

    `reads` name the parts of each client's inputs that some stage uses. `server` is computed after
    the last stage. An output that differs by client is a reference to a value that clients kept.
    """

    inputs: tuple[ir.Reference, ...]
    reads: Bindings
    stages: tuple[Stage, ...]
    server: Bindings
    outputs: tuple[ir.Node, ...]

    @staticmethod
    def is_kept(output: ir.Node) -> bool:
        """Whether an output differs by client."""
        return isinstance(output, ir.Reference) and output.name.startswith("output")
