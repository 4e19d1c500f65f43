"""Recognises a loop over stacked layers, or two nested ones over rounds and layers.

while i < 8:                                  a counter
    w = dynamic_slice(weights, i)             a read of a stack
    x = layer(x, w)                           a carry
    saved = dynamic_update_slice(saved, x, i) a write of a stack
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.walk import all_ops, is_unused

from ...analysis.trips import trip_count, yielded
from ...emit.local import along, shape_of
from ..read.unshard import is_constraint
from .counters import Counter, Counters
from .source import FlatFunction

_MAX_TRIPS = 1 << 20
_BUILT_IN_PLACE = ("stablehlo.broadcast_in_dim", "stablehlo.iota", "stablehlo.constant")


class Stack(NamedTuple):
    """`whole` has one `layer` for each trip. It is the tensor that is read, or the result that is written."""

    whole: ir.Value
    layer: ir.Value
    """It has size 1 along the layers, and no dimension for the rounds."""
    layer_dim: int
    round_dim: int | None = None

    def dim_of(self, dim: int) -> int:
        """Where `whole` has this dimension of `layer`."""
        return dim + 1 if self.round_dim is not None and dim >= self.round_dim else dim


class Carried(NamedTuple):
    """A value that each layer hands to the next."""

    initial: ir.Value
    argument: ir.Value
    returned: ir.Value
    result: ir.Value


class Sweep(NamedTuple):
    """The trips of one loop."""

    trips: int
    backward: bool
    counters: list[Counter]


@dataclass(frozen=True, eq=False)
class LayerLoop:
    op: ir.Operation
    """The outer one, if there are two."""
    layers: Sweep
    rounds: Sweep
    reads: list[Stack]
    writes: list[Stack]
    carried: list[Carried]
    blocks: list[ir.Block]
    """The bodies of the loops, the outer one first."""
    ops: list[ir.Operation] = field(default_factory=list)
    """What one layer computes, without the reads and writes. It starts with the broadcasts and constants from before
    the loop that it uses, since those are cheaper to build for one micro-batch than to cut from the whole batch."""
    inputs: list[ir.Value] = field(default_factory=list)
    """The other values from before the loop that `ops` use."""


def layer_loops(function: FlatFunction, op: ir.Operation) -> list[LayerLoop]:
    """The ways to see a `while` as a loop over layers: as rounds around an inner loop first, then by itself."""
    outer = _recognise(function, op)
    if outer is None:
        return []
    inner = [view.operation for view in outer.blocks[0] if view.operation.name == "stablehlo.while"]
    layers = _recognise(function, inner[0]) if len(inner) == 1 else None
    forms = [_nested(outer, layers) if layers else None, outer]
    return [found for form in forms if form and (found := _with_body(form))]


def _recognise(function: FlatFunction, op: ir.Operation) -> LayerLoop | None:
    trips = trip_count(op)
    if trips is None or not 0 < trips <= _MAX_TRIPS or not all(map(_is_tensor, op.operands)):
        return None
    block, counters = op.regions[1].blocks[0], Counters(function, op, trips)
    directions: list[bool] = []

    def layer_dim(whole: ir.Value, layer: ir.Value, starts: list[ir.Value]) -> int | None:
        """The first slice that visits each layer once sets the direction."""
        for d, size in enumerate(shape := shape_of(whole)):
            is_layer = size == trips and list(shape_of(layer)) == along(d, 1, shape)
            if is_layer and (backward := counters.runs_backward(starts[d])) is not None:
                directions.append(backward)
                return d if backward == directions[0] else None
        return None

    def read(user: ir.Operation, whole: ir.Value) -> Stack | None:
        if user.name != "stablehlo.dynamic_slice" or user.block != block:
            return None
        dim = layer_dim(whole, user.result, list(user.operands)[1:])
        return None if dim is None else Stack(whole, user.result, dim)

    inside = set(defined_in(op))
    slices = [view.operation for view in block if view.operation.name == "stablehlo.dynamic_slice"]
    reads = [found for one in slices if one.operands[0] not in inside and (found := read(one, one.operands[0]))]
    writes, carried, counted = [], [], {counter.argument for counter in counters.found}
    for state in map(Carried, op.operands, block.arguments, yielded(op.regions[1]).operands, op.results):
        if state.argument in counted or state.returned == state.argument:
            continue
        update, dim, earlier = _producer(state.returned), None, []
        if update and update.name == "stablehlo.dynamic_update_slice" and update.operands[0] == state.argument:
            # A trip that reads its layer before it writes it sees the initial value.
            earlier = [read(user, state.initial) for user in users_of(state.argument) if user != update]
            dim = layer_dim(state.argument, update.operands[1], list(update.operands)[2:])
        only_own_layer = all(stack and stack.layer_dim == dim for stack in earlier)
        if update and dim is not None and only_own_layer and len(users_of(state.returned)) == 1:
            reads += filter(None, earlier)
            writes.append(Stack(state.result, update.operands[1], dim))
        else:
            carried.append(state)
    if not reads:
        return None
    return LayerLoop(
        op, Sweep(trips, directions[0], counters.found), Sweep(1, False, []), reads, writes, carried, [block]
    )


def _nested(outer: LayerLoop, inner: LayerLoop) -> LayerLoop | None:
    """The two loops as one, if the outer one only deals out the stacks and hands the carries from round to round."""

    def whole(stack: Stack, part: Stack) -> Stack | None:
        shape = shape_of(stack.whole)
        if shape[: stack.layer_dim] + shape[stack.layer_dim + 1 :] != shape_of(part.whole):
            return None
        joined = Stack(stack.whole, part.layer, part.layer_dim, stack.layer_dim)
        return joined._replace(layer_dim=joined.dim_of(part.layer_dim))

    by_round, written = {stack.layer: stack for stack in outer.reads}, {stack.whole: stack for stack in inner.writes}
    inside, reads, writes = set(defined_in(outer.op)), list[Stack | None](), list[Stack | None]()
    for part in inner.reads:
        stack = by_round.get(_before_reshapes(part.whole))
        reads.append(whole(stack, part) if stack else part if part.whole not in inside else None)
    for stack in outer.writes:
        source = written.get(_before_reshapes(stack.layer))
        writes.append(whole(stack, source) if source else None)
    around = {state.argument: state for state in outer.carried}
    carried = [
        Carried(state.initial, part.argument, part.returned, state.result)
        for part in inner.carried
        if (state := around.pop(part.initial, None)) and state.returned == part.result
    ]
    if not all(reads + writes) or around or len(carried) != len(inner.carried):
        return None
    stacks = list(filter(None, reads)), list(filter(None, writes))
    return LayerLoop(outer.op, inner.layers, outer.layers, *stacks, carried, outer.blocks + inner.blocks)


def _with_body(loop: LayerLoop) -> LayerLoop | None:
    """Finds the ops that a layer needs. None if they use a part of the state that the pipeline does not keep."""
    inside, in_order = set(defined_in(loop.op)), [view.operation for block in loop.blocks for view in block]
    seen = {stack.layer for stack in loop.reads} | {state.argument for state in loop.carried}
    seen |= {counter.argument for counter in loop.layers.counters + loop.rounds.counters}
    pending = [stack.layer for stack in loop.writes] + [state.returned for state in loop.carried]
    own, needed, inputs = set(in_order) - {loop.blocks[-1].owner.operation}, set(), []
    early: dict[ir.Operation, None] = {}

    def use_from_outside(value: ir.Value) -> None:
        op = _producer(value)
        if op is None or op.name not in _BUILT_IN_PLACE or _is_annotated(op):
            inputs.append(value)
        elif op not in early:
            for operand in op.operands:
                use_from_outside(operand)
            early[op] = None

    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value not in inside:
            use_from_outside(value)
        elif (op := _producer(value)) is None or op not in own:
            return None
        elif op not in needed:
            needed.add(op)
            local = set(defined_in(op)) if len(op.regions) else ()
            pending += [x for inner in all_ops(op) for x in inner.operands if x not in local]
    return replace(loop, ops=[*early, *(op for op in in_order if op in needed)], inputs=list(dict.fromkeys(inputs)))


def _is_annotated(op: ir.Operation) -> bool:
    return any(name.endswith(".sharding") for name in op.attributes)


def _before_reshapes(value: ir.Value) -> ir.Value:
    """The earliest value that has the same elements in the same order."""
    while (op := _producer(value)) and (only_reshapes(op) or is_constraint(op)):
        value = op.operands[0]
    return value


def only_reshapes(op: ir.Operation) -> bool:
    """Whether it is a reshape, or a broadcast that only adds dimensions of size 1."""
    if op.name != "stablehlo.broadcast_in_dim":
        return bool(op.name == "stablehlo.reshape")
    dims = list(op.attributes["broadcast_dimensions"])
    return dims == sorted(dims) and math.prod(shape_of(op.result)) == math.prod(shape_of(op.operands[0]))


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _producer(value: ir.Value) -> ir.Operation | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def users_of(value: ir.Value) -> list[ir.Operation]:
    """An op is listed once for each of its operands that is the value."""
    return [] if is_unused(value) else [use.owner.operation for use in value.uses]


def defined_in(op: ir.Operation) -> Iterator[ir.Value]:
    """The values in the op's regions."""
    for inner in all_ops(op):
        if inner != op:
            yield from inner.results
        for region in inner.regions:
            for block in region.blocks:
                yield from block.arguments
