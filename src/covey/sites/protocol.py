"""What each stage of a computation sends to a site, and what leaves it, masked or clear.

The coordinator and each site work this out for themselves, and so both enforce the study's rules.
"""

import dataclasses
import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from covey.compiler.stages import Stage, StagedProgram
from covey.compiler.staging import to_stages
from covey.core import folds, ir
from covey.core.errors import Refusal
from covey.core.representation import codec, resident, structs
from covey.core.representation.tensors import kind_of
from covey.core.representation.values import RuntimeValue
from covey.core.traversal import free_variables, kernels
from covey.core.types import (
    SequenceType,
    StructType,
    TensorType,
    Type,
    map_leaves,
    unplaced,
    varies_by_client,
)
from covey.data.remote import Rules
from covey.privacy import flow
from covey.sites.catalog import Entry
from covey.sites.fixed_point import Layout, largest
from covey.sites.keys import sha256
from covey.sites.messages import Natural, checked, parse

MOST_BYTES = 4 << 30  # of a broadcast or an upload
MOST_OF_UNKNOWN_SIZE = 64 << 20
UPLOADS = "<uploads>"


class RowsAsked(TypedDict):
    part: str | None
    steps: list[str]


class Broadcast(TypedDict):
    size: Natural
    hash: str


class Describe(TypedDict):
    nonce: str
    describe: RowsAsked


class Compute(TypedDict):
    nonce: str
    call: str
    name: str
    plan: str  # the digest of the stages
    stage: Natural
    sites: list[str]
    rows: list[RowsAsked]
    broadcast: Broadcast


class Own(TypedDict):
    """What each site gets beside an order to compute."""

    marks: list[str | None]
    values: str
    state: str | None
    forget: list[str]


def parse_order(text: str) -> dict[str, Any]:
    """A `Describe` or a `Compute`. An order is the same for all sites, and its hash names the
    request."""
    order = parse(text, dict)
    return checked(order, Describe if "describe" in order else Compute)


class SiteStage:
    """One stage. A site gets `sent`, and uploads the terms of the `sums` and a value of the type
    `clear`, which has the other aggregations' uploads and the results by site."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.sums = {i: each.masked for i, each in enumerate(stage.aggregations) if each.masked}
        self.folds = [i for i in range(len(stage.aggregations)) if i not in self.sums]
        # A site checks its own input to a secure sum against the bound.
        self.bounded = [i for i, parts in self.sums.items() if isinstance(parts, folds.SecureParts)]
        reports = (stage.aggregations[index].report for index in self.bounded)
        self.sent = tuple(free_variables(ir.Struct([stage.work, *reports])).values())
        self._resident = [mark for each in self.sent for mark in stage.is_resident(each)]
        self.broadcast: Type = StructType(unplaced(each.type_signature) for each in self.sent)
        if any(self._resident):
            marks, hashed = iter(self._resident), TensorType(np.uint8, (resident.DIGEST_BYTES,))
            self.broadcast = map_leaves(lambda t: hashed if next(marks) else t, self.broadcast)
        uploads = stage.work.body.type_signature.parts[0].parts
        released = (each.type_signature for each in stage.released)
        self.clear = StructType([StructType(uploads[i] for i in self.folds), StructType(released)])
        self.layout = Layout(
            [leaf for parts in self.sums.values() for leaf in parts.member.tensors]
        )
        self.has_clear = bool(self.folds or stage.released)

    def with_hashes(self, sent: RuntimeValue) -> RuntimeValue:
        """The broadcast of the `sent` values, with a hash for each tensor that sites hold."""
        return self._replaced(sent, lambda x: np.frombuffer(resident.digest(x), np.uint8))

    def without_hashes(self, broadcast: RuntimeValue) -> RuntimeValue:
        """At a site, the inverse."""
        held = resident.by_digest() if any(self._resident) else {}
        try:
            return self._replaced(broadcast, lambda digest: held[digest.tobytes()])
        except KeyError:
            raise Refusal(
                "The site's frozen weights are not the coordinator's. They never travel, so the "
                "program must make the same ones everywhere: load one revision of a pretrained "
                "model, or set the seed before building it."
            ) from None

    def _replaced(self, value: RuntimeValue, replace: Callable[[Any], Any]) -> RuntimeValue:
        marks = iter(self._resident)
        return structs.apply(lambda leaf: replace(leaf) if next(marks) else leaf, value)

    @cached_property
    def at_site(self) -> Stage:
        """The stage without aggregations: a site keeps its uploads, to mask them."""
        work, body = self.stage.work, self.stage.work.body
        before, last = (body.bindings, body.result) if isinstance(body, ir.Block) else ((), body)
        both = ir.Reference("<both>", last.type_signature)
        uploads, kept = ir.select(both, 0), ir.select(both, 1)
        results = [uploads, *(ir.select(kept, index) for index in range(len(self.stage.kept)))]
        body = ir.Block(
            [*before, (both.name, last)], ir.Struct([ir.Struct([]), ir.Struct(results)])
        )
        return dataclasses.replace(
            self.stage,
            broadcast=self.sent,
            work=ir.Lambda(work.parameter, body),
            aggregations=(),
            kept=(ir.Reference(UPLOADS, uploads.type_signature), *self.stage.kept),
            cache={},
        )


class Protocol:
    """A computation's stages, if the rules allow them. A site's inputs are its `rows`, the `values`
    that the caller gives for it, and perhaps its `state`; these are positions among the inputs.
    `costs` has each stage's private steps, or is None if the rows are also used without noise."""

    def __init__(self, entry: Entry, rules: Rules) -> None:
        self.entry, self.staged = entry, to_stages(entry.computation)
        self.stages = [SiteStage(stage) for stage in self.staged.stages]
        types = [each.type_signature for each in self.staged.inputs]
        own = {i: type_.member for i, type_ in enumerate(types) if varies_by_client(type_)}
        self.types = own
        self.keeps = entry.computation._client_state
        self.state = len(types) - 1 if self.keeps else None
        self.rows = [i for i in own if isinstance(own[i], SequenceType) and i != self.state]
        self.values = [i for i in own if i not in self.rows and i != self.state]
        self.given = StructType(own[index] for index in self.values)
        self.digest = _digest(self.staged, self.stages)
        self.costs = flow.row_costs(self.staged)
        self._check(rules)

    def _check(self, rules: Rules) -> None:
        title, clear = self.entry.title, self.entry.clear
        travelling: list[Type] = [
            self.given,
            *(t for site_stage in self.stages for t in (site_stage.broadcast, site_stage.clear)),
        ]
        if self.state is not None:
            travelling.append(self.types[self.state])
        if any(type_.contains(SequenceType) for type_ in travelling):
            raise Refusal(
                f"{title} would move or store a dataset, and at sites rows never travel. Reduce "
                "them to tensors at the clients."
            )
        if any(noise.seed is not None for noise in flow.row_noises(self.staged)):
            raise Refusal(
                f"The noise of {title} follows from a seed, so whoever knows that could take it "
                "off. Leave the seed out, and each site draws its own."
            )
        for site_stage in self.stages:
            sizes = site_stage.broadcast.nbytes, site_stage.clear.nbytes, site_stage.layout.nbytes
            if max(size or 0 for size in sizes) > MOST_BYTES:
                raise Refusal(f"A stage of {title} would send more than 4 GiB, which is the limit.")
            if site_stage.stage.released and not rules.by_site:
                raise Refusal(
                    f"{title} gives a result for each site, in the clear. Aggregate it, or make "
                    "the study with --by-site."
                )
            if site_stage.folds and clear not in rules.clear:
                used = sorted(
                    {site_stage.stage.aggregations[index].operator for index in site_stage.folds}
                )
                cure = f"Make the study with --clear {clear}" if clear else "Use a simulation"
                raise Refusal(
                    f"{title} needs uploads in the clear, for {' and '.join(used)}, since only "
                    f"sums can be masked. The study does not allow that. {cure}."
                )


def limit_of(type_: Type) -> int:
    """The most bytes that a message of this type may have."""
    size = codec.most_bytes(type_)
    fixed = sum(codec.most_bytes(tensor) or 0 for tensor in type_.tensors)
    return fixed + MOST_OF_UNKNOWN_SIZE if size is None else size


def check_finite(what: str, value: RuntimeValue, *, infinities: bool = False) -> None:
    for tensor in map(np.asarray, structs.flatten(value)):
        if kind_of(tensor.dtype) in "fc":
            size = largest(tensor)
            if np.isnan(size) or (np.isinf(size) and not infinities):
                raise Refusal(f"{what} is not finite.")


def _digest(staged: StagedProgram, stages: list[SiteStage]) -> str:
    """It differs where two versions of covey compile other stages. It does not cover the code."""

    def outline(site_stage: SiteStage) -> list[object]:
        stage = site_stage.stage
        types = (
            site_stage.broadcast,
            site_stage.clear,
            stage.work.type_signature,
            *site_stage.layout.types,
        )
        names = [kernel.name for kernel in kernels(stage.work)]
        return [[*map(str, types)], [each.operator for each in stage.aggregations], names]

    inputs = [str(each.type_signature) for each in staged.inputs]
    return sha256(json.dumps([inputs, *map(outline, stages)]).encode())
